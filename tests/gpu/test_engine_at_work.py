"""A transfer and the engine leave each other alone: graph captures, and a GIL that is held."""

import ctypes

import pytest

import kvferry as kf
from tests.backends.support import needs_nixl, needs_ucx
from tests.gpu.test_transfers import SECOND, assert_filled, open_rank, other_process, pool_of, whole

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

BLOCKS = 64
NATIVE = [
    pytest.param({"backend": "cuda_ipc"}, id="cuda_ipc"),
    pytest.param({"backend": "shm"}, id="shm"),
    pytest.param({"backend": "tcp"}, id="tcp"),
    pytest.param({"backend": "nixl"}, id="nixl", marks=needs_nixl),
    pytest.param({"backend": "nixl", "direct": True}, id="nixl-direct", marks=needs_nixl),
]


def counts_on_replay(graph, counter):
    before = counter.item()
    graph.replay()
    return counter.item() == before + 2


@pytest.mark.parametrize("config", [*NATIVE, pytest.param({"backend": "ucx"}, id="ucx", marks=needs_ucx)])
def test_requests_arrive_during_a_graph_capture_and_the_graph_is_whole(config):
    target, counter, idle = pool_of(BLOCKS), torch.zeros(1, device="cuda"), torch.cuda.Stream()
    counter += 1
    with other_process(BLOCKS, **config) as (_, address), open_rank(target, **config) as receiver:
        for request in "ab":  # the first also makes the link
            target.zero_()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                counter += 1
                got = receiver.receive(request, source=address, stream=idle, **whole(BLOCKS))
                got.wait(60)
                counter += 1
            assert got.status is kf.Status.DONE, got
            assert_filled(target)
            assert counts_on_replay(graph, counter)


@pytest.mark.parametrize("config", NATIVE)
def test_a_request_leaves_during_a_graph_capture_behind_work_on_another_stream(config):
    source, target = pool_of(BLOCKS, 1), pool_of(BLOCKS)
    counter, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    counter += 1
    with open_rank(source, **config) as sender, open_rank(target, **config) as receiver:
        sender.send("warm", **whole(1))
        assert receiver.receive("warm", source=sender.address, **whole(1)).wait(60) is kf.Status.DONE
        got, graph = receiver.receive("r", source=sender.address, **whole(BLOCKS)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter += 1
            with torch.cuda.stream(side):
                torch.cuda._sleep(SECOND // 10)
                source.fill_(9)
                sender.send("r", **whole(BLOCKS))
            got.wait(60)
            counter += 1
        assert got.status is kf.Status.DONE, got
        assert (target == 9).all()
        assert counts_on_replay(graph, counter)


def test_a_call_on_the_stream_that_is_being_captured_raises_and_spoils_nothing():
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    counter += 1
    with open_rank(pool_of(1)) as sender:
        with torch.cuda.graph(graph):
            counter += 1
            with pytest.raises(kf.UsageError, match="being captured"):
                sender.send("r", **whole(1))
            counter += 1
        assert counts_on_replay(graph, counter)
        assert sender.send("r", **whole(1)).status is kf.Status.PENDING


@pytest.mark.parametrize("config", NATIVE)
def test_a_receive_behind_queued_work_ends_while_the_gil_is_held(config):
    target, hold_s = pool_of(BLOCKS), 1.5
    with other_process(BLOCKS, **config) as (_, address), open_rank(target, **config) as receiver:
        assert receiver.receive("a", source=address, **whole(BLOCKS)).wait(60) is kf.Status.DONE
        target.zero_()
        torch.cuda._sleep(SECOND // 10)
        target.zero_()
        got = receiver.receive("b", source=address, **whole(BLOCKS))
        ctypes.PyDLL(None).usleep(int(hold_s * 1e6))
        assert got.status is kf.Status.DONE
        assert got.stats.total_s < hold_s
        assert_filled(target)
