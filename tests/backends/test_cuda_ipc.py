"""`cuda_ipc` between whole Transceivers, over a fake of the CUDA driver. tests/gpu has the real one."""

import copy
import gc
import itertools
import os
import resource
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import kvferry as kf
from kvferry.backends import cuda_ipc, descriptors, shm
from kvferry.backends.context import Context
from kvferry.native.cuda import driver, exporting, importing, memory, virtual
from tests.backends.fake_cuda import DESCRIPTOR, FABRIC, NONE, PAGE, FakeDriver
from tests.transfer.rig import done, resources, until

BLOCK_BYTES = 512


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """Ranks of one process take each other for other processes."""
    fake = FakeDriver(tmp_path)
    fake.install(monkeypatch)
    monkeypatch.setattr(cuda_ipc, "_process", lambda: os.urandom(8).hex())
    monkeypatch.setitem(sys.modules, "kvferry.backends.nixl", None)
    for engine in ("vllm", "tensorrt_llm"):
        monkeypatch.delitem(sys.modules, engine, raising=False)
    driver.device.cache_clear()
    yield fake
    gc.collect()
    driver.device.cache_clear()


@pytest.fixture
def gpu_rank(cuda, stack, monkeypatch):
    """Makes a Transceiver whose backends take its pool for GPU memory, while its core copies on the host."""
    make_context = Context.__init__

    def make(layers, device):
        def on_gpu(context, config, table, copier, doorway):
            table = copy.copy(table)
            table.device = copier.device = device
            make_context(context, config, table, copier, doorway)

        monkeypatch.setattr(Context, "__init__", on_gpu)
        views = [layer.reshape(-1, 1, BLOCK_BYTES) for layer in layers]
        buffers = [kf.Buffer(view, "block token dim", number, "latent") for number, view in enumerate(views)]
        table, config = kf.PageTable([kf.LayerGroup("g", buffers)]), kf.TransceiverConfig(staging_mb=1)
        return stack.enter_context(kf.Transceiver(table, model="m", config=config))

    return make


@pytest.fixture
def move(gpu_rank):
    """Moves the first `num_blocks` of a pool, or all, from GPU 0 to a new receiver. It checks the bytes."""

    def move(*layers, num_blocks=None, device=1):
        num_blocks = num_blocks or len(layers[0]) // BLOCK_BYTES
        sent = [layer[: num_blocks * BLOCK_BYTES] for layer in layers]
        for number, layer in enumerate(sent):
            layer[:] = np.random.default_rng(number).integers(0, 256, len(layer))
        received = [np.zeros_like(layer) for layer in sent]
        sender, receiver = gpu_rank(layers, 0), gpu_rank(received, device)
        request = {"blocks": {"g": list(range(num_blocks))}, "tokens": num_blocks}
        got = receiver.receive("r", source=sender.address, **request)
        done(got, sender.send("r", **request))
        assert np.array_equal(received, sent)
        rings = {key for key in sender._runtime._backends.context._rings if key[0] == "send"}
        return SimpleNamespace(transport=got.stats.transport, sender=sender, receiver=receiver, rings=rings)

    return move


@pytest.fixture
def two_machines(monkeypatch):
    for module in (cuda_ipc, shm):
        monkeypatch.setattr(module, "machine", lambda: os.urandom(8))


@pytest.fixture
def two_namespaces(monkeypatch):
    monkeypatch.setattr(descriptors, "_socket_name", lambda _: b"\0kvferry-test-" + os.urandom(8).hex().encode())


@pytest.fixture
def only_gpu_1_is_visible(monkeypatch):
    monkeypatch.setattr(memory, "find", lambda _: None)


GPU_RING, HOST_RING = ("send", True), ("send", False)
POOLS = {
    "plain": lambda cuda: [cuda.allocate([(4, NONE)], "plain")],
    "one handle": lambda cuda: [cuda.allocate([(4, DESCRIPTOR)])],
    "begins and ends inside handles": lambda cuda: [cuda.allocate([(2, DESCRIPTOR)] * 5)[PAGE + 512 : 7 * PAGE]],
    "layers share a handle": lambda cuda: np.split(cuda.allocate([(2, DESCRIPTOR)] * 3), 2),
    "holes between layers": lambda cuda: np.split(cuda.allocate([(1, DESCRIPTOR), (1, None)] * 3), 6)[::2],
    "memory pools": lambda cuda: [cuda.allocate([(1, DESCRIPTOR)], "pooled", pool) for pool in (900, 901, 900)],
    "mixed": lambda cuda: [
        cuda.allocate([(1, DESCRIPTOR)] * 2),
        cuda.allocate([(2, NONE)], "plain"),
        cuda.allocate([(2, DESCRIPTOR)], "pooled", 900),
    ],
}


@pytest.mark.parametrize("kind", POOLS)
def test_an_exportable_pool_is_read_in_one_copy_and_let_go_at_close(cuda, move, kind):
    layers = POOLS[kind](cuda)
    before, num_fds = cuda.holdings(), resources()["fds"]
    moved = move(*layers)
    assert (moved.transport, moved.rings) == ("CUDA IPC", set())
    moved.receiver.close()
    moved.sender.close()
    until(lambda: gc.collect() is not None and cuda.holdings() == before)
    assert resources()["fds"] <= num_fds


def test_a_pool_is_mapped_read_only_until_its_sender_has_gone(cuda, move):
    moved = move(cuda.allocate([(1, DESCRIPTOR)] * 2))
    ((address, writable),) = cuda.writable.items()
    assert not writable
    moved.sender.close()
    until(lambda: address not in cuda.reserved)


def test_a_memory_pool_that_two_links_have_mapped_stays_until_both_have_closed(cuda):
    layer, gpu = cuda.allocate([(1, FABRIC)], "pooled", 900), driver.device(0)
    allocations = exporting.export(gpu, [(layer.ctypes.data, PAGE)], exporting.Importer(True, True, True))
    before, mappings = cuda.holdings(), [importing.Mapping(gpu, "sender", iter(())) for _ in range(2)]
    mappings[0].add(allocations)
    ((_, _, address),) = mappings[1].add(allocations)
    mappings[0].close()
    assert address in cuda.mapped
    mappings[1].close()
    assert cuda.holdings() == before


def test_a_pool_may_have_more_handles_than_a_process_may_have_descriptors(cuda, move, stack):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    num_allowed = max(map(int, os.listdir("/proc/self/fd"))) + 120
    resource.setrlimit(resource.RLIMIT_NOFILE, (num_allowed, limits[1]))
    assert move(cuda.allocate([(1, DESCRIPTOR)] * 600)).transport == "CUDA IPC"


@pytest.mark.parametrize(
    ("kind", "setting", "text"),
    [
        ("virtual", None, "cuMemCreate, and was not made exportable: put CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR in"),
        ("virtual", "vllm", "--no-enable-extensible-kv-cache"),
        ("virtual", "tensorrt_llm", "use_kv_cache_manager_v2"),
        ("virtual", "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=0", "set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"),
        ("pooled", None, "cudaMallocAsync, and was not made exportable: use cudaMalloc"),
        ("pooled", "PYTORCH_ALLOC_CONF=backend:cudaMallocAsync", "cudaMallocAsync out of PYTORCH_ALLOC_CONF"),
        ("managed", None, "managed memory"),
    ],
)
def test_any_other_pool_is_staged_with_its_cause_and_cure(cuda, move, monkeypatch, caplog, kind, setting, text):
    if setting and "=" in setting:
        monkeypatch.setenv(*setting.split("="))
    elif setting:
        monkeypatch.setitem(sys.modules, setting, SimpleNamespace())
    layer = cuda.allocate([(2, NONE)], kind, 900 if kind == "pooled" else 0)
    assert move(cuda.allocate([(2, DESCRIPTOR)]), layer).transport == "CUDA IPC, staged"
    assert text in caplog.text


def test_a_pool_that_has_slept_is_refused_while_a_receiver_has_its_old_memory(cuda, move):
    (layer,) = POOLS["one handle"](cuda)
    moved, request = move(layer), {"blocks": {"g": [0]}, "tokens": 1}
    moved.sender.send("before", **request)
    cuda.sleep_and_wake(layer.ctypes.data)
    with pytest.raises(kf.UsageError, match="unmapped, as in sleep mode"):
        moved.sender.send("after", **request)
    moved.receiver.close()
    until(lambda: not moved.sender._send_checks)
    assert moved.sender.send("after", **request).status is kf.Status.PENDING


def test_a_pool_that_has_yet_to_grow_is_staged(cuda, move, caplog):
    layer = cuda.allocate([(2, DESCRIPTOR), (2, None)])
    assert move(layer, num_blocks=4).transport == "CUDA IPC, staged"
    assert "part of the sender's pool has no GPU memory behind it" in caplog.text


@pytest.mark.parametrize(
    ("function", "num_calls"),
    [
        *itertools.product(["cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemMap"], [0, 40]),
        ("cuMemSetAccess", 0),
    ],
)
def test_a_failure_half_way_is_named_and_leaves_nothing_mapped(cuda, move, caplog, function, num_calls):
    layer = cuda.allocate([(1, DESCRIPTOR)] * 100)
    before, cuda.failing[function] = cuda.holdings(), num_calls
    moved = move(layer)
    assert moved.transport == "CUDA IPC, staged"
    assert f"{function} failed with CUDA_ERROR_NOT_PERMITTED" in caplog.text
    moved.receiver.close()
    moved.sender.close()
    until(lambda: gc.collect() is not None and cuda.holdings() == before)


def test_legacy_handles_need_no_common_network_namespace(cuda, move, two_namespaces):
    assert move(*POOLS["plain"](cuda)).transport == "CUDA IPC"


def test_descriptors_do_and_the_warning_says_so(cuda, move, two_namespaces, caplog):
    assert move(*POOLS["one handle"](cuda)).transport == "CUDA IPC, staged"
    assert "needs both sides in one network namespace" in caplog.text


@pytest.mark.parametrize("handle_types", [NONE, DESCRIPTOR])
def test_no_gpu_ring_is_made_for_a_receiver_without_peer_access(cuda, move, caplog, handle_types):
    cuda.peer_access = False
    moved = move(cuda.allocate([(2, handle_types)]))
    assert (moved.transport, moved.rings) == ("shared memory, staged", {HOST_RING})
    assert caplog.messages[-1].endswith("passed over cuda_ipc: cuda:1 has no peer access to cuda:0")


def test_nor_for_one_that_can_only_tell_by_trying(cuda, move, only_gpu_1_is_visible, caplog):
    cuda.failing["cuIpcOpenMemHandle"] = 0
    moved = move(cuda.allocate([(2, NONE)]))
    assert (moved.transport, moved.rings) == ("shared memory, staged", {HOST_RING})
    assert "does not see that GPU (CUDA_VISIBLE_DEVICES)" in caplog.text


def test_a_pool_is_mapped_by_descriptor_where_legacy_handles_fail(cuda, move):
    cuda.failing["cuIpcOpenMemHandle"] = 0
    assert move(*POOLS["one handle"](cuda)).transport == "CUDA IPC"


@pytest.mark.parametrize(
    ("kind", "handle_types", "device", "transport"),
    [
        ("virtual", NONE, 0, "CUDA IPC"),
        ("plain", NONE, 1, "CUDA IPC"),
        ("virtual", DESCRIPTOR, 1, "CUDA IPC"),
        ("virtual", NONE, 1, "CUDA IPC, staged"),
    ],
)
def test_one_process_reads_in_place_what_its_gpu_can_reach(
    cuda, move, monkeypatch, kind, handle_types, device, transport
):
    monkeypatch.setattr(cuda_ipc, "_process", lambda: "the same")
    cuda.failing["cuIpcOpenMemHandle"] = 0
    assert move(cuda.allocate([(2, handle_types)], kind), device=device).transport == transport


@pytest.mark.parametrize("kind", ["virtual", "pooled"])
def test_fabric_handles_reach_another_machine(cuda, move, two_machines, two_namespaces, kind):
    cuda.imex = True
    moved = move(cuda.allocate([(2, FABRIC)], kind, 900 if kind == "pooled" else 0))
    assert (moved.transport, moved.rings) == ("multi-node NVLink", set())


def test_a_pool_without_them_reaches_it_through_a_ring_that_has_one(cuda, move, two_machines, two_namespaces, caplog):
    cuda.imex = True
    layers = POOLS["plain"](cuda)
    before, moved = cuda.holdings(), move(*layers)
    assert (moved.transport, moved.rings) == ("multi-node NVLink, staged", {GPU_RING})
    assert "the sender's pool has no fabric handles" in caplog.text
    moved.receiver.close()
    moved.sender.close()
    until(lambda: gc.collect() is not None and cuda.holdings() == before)


def test_a_machine_that_nvlink_does_not_reach_gets_the_next_backend(cuda, move, two_machines, caplog):
    cuda.imex, cuda.failing["cuMemImportFromShareableHandle"] = True, 0
    moved = move(cuda.allocate([(2, FABRIC)]))
    assert (moved.transport, moved.rings) == ("tcp", {HOST_RING})
    assert "cuda_ipc: the peer is on another machine, which NVLink does not reach" in caplog.text
    assert caplog.text.count("another machine") == 1


def test_another_machine_is_no_cause_for_a_warning(cuda, move, two_machines, monkeypatch, caplog):
    monkeypatch.setattr("kvferry.backends.registry._GPU_BACKENDS", ("cuda_ipc", "shm", "tcp"))
    moved = move(*POOLS["plain"](cuda))
    assert (moved.transport, moved.rings) == ("tcp", {HOST_RING})
    assert caplog.messages == []


def test_a_receiver_without_an_imex_channel_is_told_so_and_costs_no_gpu_ring(cuda, move, monkeypatch, caplog):
    cuda.imex = True
    monkeypatch.setattr(virtual, "offers_fabric", lambda gpu: gpu.ordinal == 0)
    moved = move(cuda.allocate([(2, FABRIC)]))
    assert (moved.transport, moved.rings) == ("shared memory, staged", {HOST_RING})
    assert "give the receiver its IMEX channel" in caplog.text
