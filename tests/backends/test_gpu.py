"""nixl and ucx with GPU pools."""

import pytest

import kvferry as kf
from tests import world
from tests.backends.support import fabrics, needs_nixl
from tests.gpu.test_transfers import KV, assert_filled, open_rank, other_process, pool_of, whole

pytestmark = pytest.mark.gpu


def moved_by(model, sending, receiving, request, source, target, **config):
    with (
        world.instance(model, sending, source, **config) as senders,
        world.instance(model, receiving, target, **config) as receivers,
    ):
        return {t.stats.transport for t in world.transfer(senders, receivers, request) if t.stats.nbytes}


@fabrics
@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_every_placement_moves_within_one_process(backend, source, target):
    sides = world.Side(kf.Topology(tp=2), seed=5), world.Side(block=4, seed=6)
    (transport,) = moved_by(KV, *sides, world.Request(99), source, target, backend=backend)
    assert "tcp" not in transport


@fabrics
def test_a_fabric_that_cannot_reach_the_gpu_stages_through_the_host_and_says_so(backend, monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp,cma,cuda_copy")
    sides = world.Side(), world.Side()
    assert moved_by(KV, *sides, world.Request(50), "cuda", "cuda", backend=backend) == {"cma/memory"}
    assert "UCX cannot read the sender's GPU memory" in caplog.text


@needs_nixl
def test_direct_between_gpu_and_host_is_staged_and_says_so(caplog):
    sides = world.Side(), world.Side()
    assert moved_by(KV, *sides, world.Request(50), "cuda", "cpu", backend="nixl", direct=True) == {"cma/memory"}
    assert "direct needs both pools" in caplog.text


@fabrics
def test_expandable_segments_in_another_process_that_is_then_killed(backend):
    target, env = pool_of(2048), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with open_rank(target, backend=backend) as receiver, other_process(2048, env, backend=backend) as (child, address):
        got = receiver.receive("a", source=address, **whole(2048))
        assert (got.wait(60), got.stats.transport) == (kf.Status.DONE, "cuda_ipc/cuda")
        assert_filled(target)
        doomed = [receiver.receive(name, source=address, **whole(2048)) for name in "bcdefgh"]
        assert doomed[-1].wait(0.005) is kf.Status.PENDING
        child.kill()
        assert doomed[-1].wait(30) is kf.Status.FAILED
        assert isinstance(doomed[-1].error, kf.PeerLostError)
        target.zero_()
        with open_rank(pool_of(4, 7), backend=backend) as other:
            other.send("r", **whole(4))
            assert receiver.receive("r", source=other.address, **whole(4)).wait(30) is kf.Status.DONE
        assert (target[:4] == 7).all()
