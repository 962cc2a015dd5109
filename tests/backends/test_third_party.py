"""The backend of docs/backends.md, installed through an entry point."""

import json
import os
import re
from pathlib import Path

import pytest

import kvferry as kf
from tests.backends.support import LARGE
from tests.cli import kvferry
from tests.transfer.rig import move

GUIDE = Path(__file__).parents[2] / "docs/backends.md"


@pytest.fixture
def site(tmp_path, monkeypatch):
    (source,) = re.findall(r"```python\n(# procmem\.py\n.*?)```", GUIDE.read_text(), re.DOTALL)
    (tmp_path / "procmem.py").write_text(source)
    (record := tmp_path / "procmem-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: procmem\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(
        "[kvferry.backends]\nprocmem = procmem:ProcMemBackend\nbroken = procmem:Absent\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_it_moves_a_request_larger_than_the_ring(site, rank):
    stats = move(rank("procmem", **LARGE), rank("auto", **LARGE)).stats
    assert (stats.backend, stats.transport) == ("procmem", "/proc/PID/mem")


def test_an_unknown_or_broken_one_is_named(site, rank):
    with pytest.raises(kf.UsageError, match=r"unknown backend 'other'.*procmem"):
        rank("other")
    with pytest.raises(kf.BackendError, match=r"'broken' cannot be loaded.*Absent"):
        rank("broken")
    with (site / "procmem-1.0.dist-info/entry_points.txt").open("a") as entries:
        entries.write("inlet = procmem:ProcMemInlet\n")
    with pytest.raises(kf.BackendError, match="not a subclass"):
        rank("inlet")


def test_doctor_tries_every_backend_and_fails_for_the_one_that_does_not_work(site):
    ended = kvferry("doctor", "--json", PYTHONPATH=f"{site}:{os.environ.get('PYTHONPATH', '')}")
    report = json.loads(ended.stdout)
    trials = {trial["backend"]: trial for trial in report["backends"] if trial["memory"] == "host"}
    assert (ended.returncode, report["ok"]) == (1, False)
    assert "broken on host memory" in ended.stderr
    assert [name for name, trial in trials.items() if trial["status"] == "failed"] == ["broken"]
    assert {trials[name]["bytes_verified"] for name in ("shm", "tcp", "procmem")} == {16 << 20}
    assert report["libraries"]["numpy"]
    assert report["gpus"]
    assert report["rdma"]
    assert report["limits"]
