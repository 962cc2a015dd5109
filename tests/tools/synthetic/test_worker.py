import io
import os
import signal

import pytest

from kvferry.errors import KVFerryError, UsageError
from kvferry.models.geometry import plain_geometry
from kvferry.tools.synthetic import remote
from kvferry.tools.synthetic.rank_host import Instance, RankHost
from kvferry.tools.synthetic.remote import CallResult, Inbox, frame
from kvferry.tools.synthetic.sharding import ShardingSpec
from kvferry.tools.synthetic.worker import Worker


@pytest.fixture(scope="module")
def worker():
    with Worker("test") as worker:
        yield worker


@pytest.mark.parametrize("nbytes", [0, *range(555, 570), 100_000])
def test_a_message_crosses_in_lines_that_srun_does_not_split(nbytes):
    answer = CallResult(b"\n" * nbytes)
    lines = frame(answer).splitlines(keepends=True)
    assert max(map(len, lines)) < 1024
    noisy = io.BytesIO(b"".join(b"a line of a log.\n" + line for line in lines))
    assert Inbox(CallResult).read(noisy) == answer


def test_a_message_that_is_cut_short_is_not_read():
    with pytest.raises(EOFError):
        Inbox(CallResult).read(io.BytesIO(frame(CallResult(bytes(2000)))[:-2]))


def test_a_usage_error_stays_one_and_the_worker_goes_on(worker):
    instance = Instance(plain_geometry("small", 2, 2, 8), ShardingSpec(pp=3), 16)
    with pytest.raises(UsageError, match="test: 2 layers cannot fill 3 pipeline stages"):
        worker.call(RankHost.open, instance, [0])
    assert worker.call(RankHost.clear) is None


def test_a_call_of_another_version_is_refused(worker, monkeypatch):
    monkeypatch.setattr(remote, "VERSION", remote.VERSION + 1)
    with pytest.raises(KVFerryError, match="different versions of kvferry"):
        worker.call(RankHost.clear)


def test_a_stuck_worker_times_out_and_is_killed_on_close():
    with Worker("test", timeout_s=0.1) as worker:
        os.kill(worker.process.pid, signal.SIGSTOP)
        with pytest.raises(KVFerryError, match=r"did not finish RankHost\.clear in 0\.1 s"):
            worker.call(RankHost.clear)
    assert worker.process.returncode == -signal.SIGKILL
