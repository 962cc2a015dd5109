import json
import os
from importlib.util import find_spec

import numpy as np
import pytest

from kvferry import KVFerryError
from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.compare.course import Course, race
from kvferry.tools.bench.compare.namespace import isolate
from kvferry.tools.bench.rig import Rig, Settings
from kvferry.tools.synthetic.rank_host import Instance
from tests.backends.support import needs_nixl
from tests.cli import kvferry


@pytest.fixture
def rig():
    rig = Rig(Settings(repeats=1))
    yield rig
    rig.kill()


def test_the_peers_fragments_move_exactly_the_request():
    case = CASES["tp2-tp1-hnd"]
    request = case.request(8 << 20)
    senders = [Instance(case.geometry, case.sender, request.tokens).pool(rank) for rank in case.sender.ranks]
    receiver = Instance(case.geometry, case.receiver, request.tokens, salt=1).pool(0)
    for sender in senders:
        sender.fill(request)
    fragments = Course(case, request, "cpu").fragments()
    for rank, source, target, size in fragments:
        receiver.storage[target : target + size] = senders[rank].storage[source : source + size]
    assert (receiver.verify(request), receiver.strays(request)) == (None, None)
    assert np.unique(fragments[:, -1]).tolist() == [16 << 10]


def test_a_contender_that_moves_nothing_is_caught(rig):
    course = Course(CASES["same"], CASES["same"].request(1), "cpu")
    rig.open(course.case, course.request)
    rig.transfer(course.request)
    with pytest.raises(KVFerryError, match="wrong bytes"):
        race(rig, course, lambda: 1.0)


@pytest.mark.slow
def test_isolated_processes_reach_each_other_and_nothing_else(rig):
    try:
        isolate(rig)
    except KVFerryError as error:
        pytest.skip(str(error))
    request = CASES["same"].request(1)
    rig.open(CASES["same"], request, backend="tcp")
    rig.transfer(request)
    rig.verify(request)
    ours, sender, receiver = (
        os.readlink(f"/proc/{pid}/ns/net") for pid in ("self", rig.sender.process.pid, rig.receiver.process.pid)
    )
    assert ours != sender == receiver


@pytest.mark.slow
@needs_nixl
def test_every_contender_runs_and_a_small_size_has_no_targets():
    ended = kvferry("bench", "--compare", "--case", "same", "--size-mb", 8, "--repeats", 1, "--json")
    assert ended.returncode == 0, ended.stderr
    results = {result["name"].removeprefix("same, "): result for result in json.loads(ended.stdout)["results"]}
    expected = {"shm / NIXL direct", "nixl / NIXL direct", "nixl with direct / nixl", "tcp / NIXL over TCP"}
    expected |= {"nixl / gather + NIXL + scatter"} if find_spec("torch") else set()
    expected |= set() if "Mooncake is left out" in ended.stderr else {"tcp / Mooncake"}
    assert results.keys() == expected
    assert all(result["value"] > 0 and result["met"] is None for result in results.values())
