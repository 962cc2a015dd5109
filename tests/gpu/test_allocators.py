"""Pools from each of CUDA's allocators, read from another process."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import kvferry as kf
from tests.backends.support import receiver_link
from tests.gpu.test_transfers import assert_filled
from tests.transfer.rig import done, resources

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
allocators = pytest.importorskip("tests.gpu.allocators", exc_type=kf.BackendError)

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
SLACK_BYTES = 200 << 20  # half a layer
PROMPT_S = 4


@contextmanager
def sender(allocator, env):
    command = [sys.executable, "-m", "tests.gpu.allocators", allocator]
    with subprocess.Popen(command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            address = child.stdout.readline().decode().strip()
            assert address, "the sender did not start"
            yield child, address
        finally:
            child.kill()


@pytest.fixture
def layers():
    layers = torch.zeros((allocators.NUM_LAYERS, *allocators.SHAPE), dtype=torch.uint8, device="cuda")
    layers += (torch.arange(allocators.NUM_BLOCKS, device="cuda") % 251).to(torch.uint8)[:, None, None]
    assert_filled(layers[0])  # loads its kernels, which take memory
    layers.fill_(255)
    torch.cuda.synchronize()
    return layers


def receive_whole(receiver, address, layers):
    done(got := receiver.receive("a", source=address, **allocators.REQUEST))
    for layer in layers:
        assert_filled(layer)
    return got.stats.transport


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def mapped_addresses(receiver):
    return [local for _, local in receiver_link(SimpleNamespace(ferry=receiver)).inlet.windows]


def is_mapped(address):
    with allocators.driver.device(0):
        return not allocators.cu.cuMemGetAddressRange(address)[0]


def soon(condition):
    deadline = time.monotonic() + PROMPT_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize(
    ("allocator", "env"),
    [("one handle", {}), ("many handles", {}), ("memory pool", {}), ("mixed", {}), ("torch", EXPANDABLE)],
)
def test_an_exportable_pool_is_read_in_one_copy_and_outlives_a_sender_killed_in_mid_kernel(
    layers, caplog, allocator, env
):
    """It measures the whole GPU's free memory, so nothing else may run there."""
    with allocators.open_rank(layers, max_sms=1) as receiver:  # one SM makes a kernel last some 30 ms
        free = free_bytes()
        with sender(allocator, env) as (child, address):
            assert receive_whole(receiver, address, layers) == "CUDA IPC", caplog.text
            mapped = mapped_addresses(receiver)
            assert all(map(is_mapped, mapped))
            doomed = [receiver.receive(request, source=address, **allocators.REQUEST) for request in "bcdefgh"]
            assert doomed[-1].wait(0.01) is kf.Status.PENDING
            child.kill()
            assert doomed[-1].wait(PROMPT_S) is kf.Status.FAILED
            assert isinstance(doomed[-1].error, kf.PeerLostError)
        assert soon(lambda: not any(map(is_mapped, mapped))), caplog.text
        assert soon(lambda: free_bytes() > free - SLACK_BYTES), f"{free - free_bytes() >> 20} MiB did not come back"
        torch.cuda.synchronize()  # raises if a kernel has read unmapped memory
    assert "cleaning up" not in caplog.text


def test_a_closed_receiver_keeps_no_descriptor_and_the_next_one_maps_the_pool_again(layers, caplog):
    with sender("mixed", {}) as (child, address):
        counts = []
        for request in "abc":
            with allocators.open_rank(layers) as receiver:
                done(got := receiver.receive(request, source=address, **allocators.REQUEST))
            assert got.stats.transport == "CUDA IPC", caplog.text
            counts.append(resources()["fds"] + resources(child.pid)["fds"])
        assert counts[-1] <= counts[0] + 2, counts  # the sender may not yet have seen the last connection close
        child.stdin.close()
        assert child.wait(30) == 0


@pytest.mark.parametrize(
    ("allocator", "env", "cause", "cure"),
    [
        ("no handle type", {}, "cuMemCreate", "requestedHandleTypes"),
        ("torch", EXPANDABLE | {"TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0"}, "cuMemCreate", "SEGMENTS_IPC=1"),
        ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "cudaMallocAsync", "PYTORCH_CUDA_ALLOC_CONF"),
    ],
)
def test_any_other_pool_is_staged_with_its_cause_and_cure(layers, caplog, allocator, env, cause, cure):
    with allocators.open_rank(layers) as receiver, sender(allocator, env) as (_, address):
        assert receive_whole(receiver, address, layers) == "CUDA IPC, staged", caplog.text
    assert f"is from {cause}, and was not made exportable" in caplog.text
    assert cure in caplog.text


def test_two_receivers_of_one_process_map_a_pool_and_one_reads_on_when_the_other_has_closed(layers, caplog):
    with sender("mixed", {}) as (_, address), allocators.open_rank(layers) as staying:
        with allocators.open_rank(layers) as leaving:
            done(leaving.receive("b", source=address, **allocators.REQUEST))
            done(staying.receive("c", source=address, **allocators.REQUEST))
        layers.fill_(255)
        assert receive_whole(staying, address, layers) == "CUDA IPC", caplog.text
    assert "cleaning up" not in caplog.text


def test_a_ring_from_the_virtual_memory_api_is_usable_and_is_freed(monkeypatch):
    """As where the driver offers fabric handles, but with the handle type that every driver has."""
    from kvferry.native.cuda import driver, memory, virtual

    monkeypatch.setattr(virtual, "offers_fabric", lambda _: True)
    monkeypatch.setattr(virtual, "FABRIC", virtual.DESCRIPTOR)
    gpu, nbytes = driver.device(0), allocators.LAYER_BYTES + 1
    address, release = memory.allocate(gpu, nbytes)
    with gpu:
        driver.call(driver.cu.cuMemsetD8, address, 1, nbytes)
        driver.call(driver.cu.cuCtxSynchronize)
    release()
    assert not is_mapped(address)
