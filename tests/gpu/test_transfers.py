"""Transfers with GPU pools: placements, stream order, and peers that die."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import kvferry as kf
from tests import world

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

SECOND = 2_000_000_000  # about as many GPU cycles
KV = [world.Kind("full", {role: (2, {"head": 4, "dim": 16}) for role in ("key", "value")}, [0, 1])]


def open_rank(pool, **config):
    table = kf.PageTable([kf.LayerGroup("g", [kf.Buffer(pool, "block token dim", 0, "latent")])])
    return kf.Transceiver(table, model="m", config=kf.TransceiverConfig(**config))


def pool_of(blocks, value=0):
    pool = torch.full((blocks, 16, 1 << 16), value, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return pool


def whole(blocks):
    return {"blocks": {"g": list(range(blocks))}, "tokens": 16 * blocks}


@pytest.mark.parametrize("seed", range(2000, 2024))
def test_random_deployments_move_in_every_placement(seed):
    model, sending, receiving, request = world.random_world(seed)
    source, target, backend, used = [
        ("cuda", "cuda", "auto", "cuda_ipc"),
        ("cuda", "cuda", "cuda_ipc", "cuda_ipc"),
        ("cuda", "cuda", "tcp", "tcp"),
        ("cuda", "cpu", "auto", "shm"),
        ("cpu", "cuda", "auto", "shm"),
        ("cpu", "cuda", "tcp", "tcp"),
    ][seed % 6]
    rng = random.Random(seed)
    steps = rng.choice([[], [{"tokens": request.tokens // 2}, {"layers": 1}, {"layers": 5}]])
    with (
        world.instance(model, sending, source, backend=backend) as senders,
        world.instance(model, receiving, target, backend=backend, checksums=rng.random() < 0.3) as receivers,
    ):
        assert {t.stats.backend for t in world.transfer(senders, receivers, request, steps) if t.stats.nbytes} <= {used}


def test_gpus_without_peer_access_stage_through_the_host_and_say_so(monkeypatch, caplog):
    monkeypatch.setattr("kvferry.native.cuda.memory.can_access", lambda *_: False)
    with (
        world.instance(KV, world.Side(), "cuda", backend="cuda_ipc") as senders,
        world.instance(KV, world.Side(), "cuda", backend="cuda_ipc") as receivers,
    ):
        (got,) = world.transfer(senders, receivers, world.Request(50))
    assert (got.stats.backend, got.stats.transport) == ("cuda_ipc", "shared memory, staged")
    assert "no peer access" in caplog.text


@pytest.mark.parametrize("how", ["argument", "current", "handle", "advance"])
def test_a_send_follows_its_stream_without_blocking(how):
    source, target, side = pool_of(4), pool_of(4), torch.cuda.Stream()
    with open_rank(source) as sender, open_rank(target) as receiver:
        got = receiver.receive("r", source=sender.address, **whole(4))
        with torch.cuda.stream(side):
            source.fill_(1)  # loads the kernel now; a lazy load would wait for the sleep
            torch.cuda._sleep(SECOND // 2)
            source.fill_(9)
            if how == "current":
                sender.send("r", **whole(4))
        if how == "advance":
            sender.send("r", streaming=True, **whole(4)).advance(layers=1, stream=side)
        elif how != "current":
            sender.send("r", stream=side if how == "argument" else side.cuda_stream, **whole(4))
        assert not side.query()
        assert got.wait(30) is kf.Status.DONE
        with torch.cuda.stream(torch.cuda.Stream()):  # DONE means visible to every stream
            assert (target == 9).all()


def test_a_receive_follows_a_queued_zero_fill_while_others_pass_it():
    source, target, side = pool_of(8, 9), pool_of(8, 1), torch.cuda.Stream()
    with open_rank(source) as sender, open_rank(target) as receiver:
        last = {"blocks": {"g": [7]}, "tokens": 16}
        for name, request in (("warm", last), ("late", whole(4)), ("other", last)):
            sender.send(name, **request)
        assert receiver.receive("warm", source=sender.address, **last).wait(30) is kf.Status.DONE
        with torch.cuda.stream(side):
            target[:4].zero_()
            torch.cuda._sleep(SECOND)
            target[:4].zero_()
            late = receiver.receive("late", source=sender.address, **whole(4))
        assert receiver.receive("other", source=sender.address, **last).wait(30) is kf.Status.DONE
        assert late.status is kf.Status.PENDING
        assert not side.query()
        assert late.wait(30) is kf.Status.DONE
        torch.cuda.synchronize()
        assert (target[:4] == 9).all()


def test_a_pool_may_be_a_dlpack_tensor_on_the_gpu():
    class Foreign:
        def __dlpack__(self):
            return source.__dlpack__()

    source, target = pool_of(2, 5), pool_of(2)
    with open_rank(Foreign()) as sender, open_rank(target) as receiver:
        sender.send("r", **whole(2))
        assert receiver.receive("r", source=sender.address, **whole(2)).wait(30) is kf.Status.DONE
    assert (target == 5).all()


def serve(blocks, config):
    """A sender whose pool is a view into a larger allocation, with block n full of n % 251."""
    pool = pool_of(blocks + 1)[1:]
    pool += (torch.arange(blocks, device="cuda") % 251).to(torch.uint8)[:, None, None]
    with open_rank(pool, **json.loads(config)) as ferry:
        for name in "abcdefgh":
            ferry.send(name, **whole(blocks))
        print(ferry.address, flush=True)
        sys.stdin.read()


@contextmanager
def other_process(blocks, env=None, **config):
    script = f"from tests.gpu.test_transfers import serve; serve({blocks}, {json.dumps(config)!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | (env or {}), **pipes) as child:
        try:
            yield child, child.stdout.readline().strip()
        finally:
            child.kill()


def assert_filled(target):
    expected = (torch.arange(len(target), device="cuda") % 251).to(torch.uint8)
    assert torch.equal(target.amin((1, 2)), expected)
    assert torch.equal(target.amax((1, 2)), expected)


@pytest.mark.parametrize(
    ("env", "transport"),
    [
        (lambda: {"CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(0).uuid}"}, "CUDA IPC"),
        (lambda: {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "CUDA IPC"),
        (lambda: {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "CUDA IPC, staged"),
    ],
)
def test_another_process_is_read_past_4_gib(env, transport):
    target = pool_of(5000)
    with other_process(5000, env()) as (child, address), open_rank(target) as receiver:
        got = receiver.receive("a", source=address, **whole(5000))
        assert (got.wait(60), got.stats.backend, got.stats.transport) == (kf.Status.DONE, "cuda_ipc", transport)
        assert_filled(target)
        receiver.receive("b", source=address, **whole(5000)).wait(0.002)
        child.stdin.close()  # it closes, and frees its ring, while a read is under way
        assert child.wait(30) == 0
        torch.cuda.synchronize()


def test_a_sender_killed_in_mid_kernel_costs_only_its_own_requests():
    target = pool_of(4096)
    free = torch.cuda.mem_get_info()[0]
    with open_rank(target, max_sms=1) as receiver:  # one SM makes the kernel last some 100 ms
        with other_process(4096) as (child, address):
            assert receiver.receive("a", source=address, **whole(4096)).wait(60) is kf.Status.DONE
            doomed = [receiver.receive(name, source=address, **whole(4096)) for name in "bcdefgh"]
            assert doomed[0].wait(0.02) is kf.Status.PENDING
            child.kill()
            assert all(t.wait(30) is kf.Status.FAILED for t in doomed)
            assert all(isinstance(t.error, kf.PeerLostError) for t in doomed)
        deadline = time.monotonic() + 20
        while torch.cuda.mem_get_info()[0] < free - (1 << 30):  # the dead sender's pool goes with the mapping
            assert time.monotonic() < deadline
            time.sleep(0.05)
        target.zero_()
        with other_process(4096) as (_, address):
            assert receiver.receive("a", source=address, **whole(4096)).wait(60) is kf.Status.DONE
        assert_filled(target)
