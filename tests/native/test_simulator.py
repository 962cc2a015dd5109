"""The simulator finds nothing wrong with the core, and does find each fault that is planted in it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.native.planted import FAULTS

pytestmark = pytest.mark.timeout(600)  # the first test compiles

ROOT = Path(__file__).parents[2]
PLAIN = Path("build/native/plain")


def run(*command, status=0):
    done = subprocess.run([str(word) for word in command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def simulate():
    run("make", "--jobs=2", PLAIN / "simulate")
    return ROOT / PLAIN / "simulate"


def counts(simulate, schedules, first=0):
    lines = run(simulate, schedules, first).splitlines()[1:]
    return {name: int(count) for count, name in (line.split(maxsplit=1) for line in lines)}


def test_the_promises_hold_under_every_kind_of_fault(simulate):
    faults = ["stall", "drop", "duplicate", "cancel", "expiry", "cut", "crash", "freeze", "broken data path"]
    errors = ["OfferTaken", "PeerCancelled", "PeerLost", "TransferTimeout", "Busy", "Protocol", "PeerIncompatible"]
    expected = {f"fault: {name}" for name in faults} | {f"outcome: {name}Error" for name in errors}
    expected |= {"outcome: DONE", "chunk: revoked", "chunk: asked for again", "backlog: longer than a timeout"}
    expected |= {"call: append", "outcome: DONE on a whole group", "fault: drain", "ask: turned away"}
    assert {name for name, count in counts(simulate, 20_000).items() if count > 100} >= expected


def test_a_seed_repeats_its_schedule(simulate):
    assert counts(simulate, 100) == counts(simulate, 100) != counts(simulate, 100, first=100)


@pytest.mark.slow
def test_leases_and_outcomes_last_as_long_as_they_should():
    run("make", PLAIN / "leases")
    run(ROOT / PLAIN / "leases")


@pytest.mark.slow
def test_windows_fit_their_links_and_rings_are_shared_fairly():
    run("make", PLAIN / "staging")
    run(ROOT / PLAIN / "staging")


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_still_fits_its_file(name):
    FAULTS[name].mutate(ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(simulate, name, tmp_path):
    source, program = tmp_path / "planted.cpp", tmp_path / "simulate"
    source.write_text(FAULTS[name].mutate(ROOT))
    # The linker takes the first definition of each function, which is the planted file's.
    flags = ["-std=c++17", "-Icsrc", "-Wl,--allow-multiple-definition"]
    run(os.environ.get("CXX", "g++"), *flags, source, PLAIN / "simulate.o", PLAIN / "core.o", "-o", program)
    assert re.match(rf"seed \d+: .*({FAULTS[name].symptom})", run(program, 50_000, status=1))
