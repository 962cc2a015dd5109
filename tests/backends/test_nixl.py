"""Direct reads, plugins, and what NIXL is shown."""

import ctypes
import os
import time
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

import kvferry as kf
from kvferry.backends.copier import Copy
from kvferry.backends.nixl import capi
from kvferry.backends.nixl.agent import PACKAGES, Agent, package
from kvferry.planning import TransferPlan
from tests import world
from tests.backends.support import LARGE, hide, needs_nixl, receiver_link, stall
from tests.native.test_copy_loops import copier_of, open_transceiver
from tests.transfer.rig import PATIENCE_S, done, failed, move, pending


@needs_nixl
@pytest.mark.parametrize("step", [1, 2], ids=["neighbours", "scattered"])
def test_a_direct_read_may_take_several_batches(pair, step):
    """A batch has at most 512 fragments, of which neighbours are joined."""
    sender, receiver = pair("nixl", direct=True, slots=1300, dim=1)
    slots = range(0, 650 * step, step)
    done(sender.send("r", slots), got := receiver.receive("r", sender, slots))
    assert got.stats.transport.endswith(", direct")
    assert receiver.holds("r", slots)
    assert receiver.clean_outside(slots)


@needs_nixl
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_a_random_deployment_is_read_directly_and_exactly(seed):
    model, sending, receiving, request = world.random_world(seed + 300)
    with (
        world.instance(model, sending, backend="nixl", direct=True) as senders,
        world.instance(model, receiving, backend="nixl", direct=True, checksums=bool(seed % 2)) as receivers,
    ):
        moved = [t.stats for t in world.transfer(senders, receivers, request) if t.stats.nbytes]
    assert moved
    assert all(stats.transport.endswith(", direct") for stats in moved)


@needs_nixl
@pytest.mark.parametrize(
    ("direct", "said"), [("sender", "receiver has not set direct"), ("receiver", "sender has not")]
)
def test_unless_both_set_direct_no_pool_is_registered_and_the_log_says_why(direct, said, rank, monkeypatch, caplog):
    registered, register = [], Agent.register
    monkeypatch.setattr(Agent, "register", lambda a, spans, d: (registered.extend(spans), register(a, spans, d)))
    sender, receiver = rank("nixl", direct=direct == "sender"), rank("nixl", direct=direct == "receiver")
    assert "direct" not in move(sender, receiver).stats.transport
    assert said in caplog.text
    pools = [sender.pool.ctypes.data, receiver.pool.ctypes.data]
    assert registered
    assert not any(begin <= pool < begin + size for begin, size in registered for pool in pools)


@needs_nixl
def test_a_chunk_outside_the_senders_ring_is_not_read(pair):
    sender, receiver = pair("nixl")
    move(sender, receiver)
    with pytest.raises(kf.ProtocolError, match="outside the memory that it shares"):
        receiver_link(receiver).inlet.locate(sender.pool.ctypes.data, 1)


@needs_nixl
@pytest.mark.parametrize(("plugin", "said"), [("ABSENT", "one of .*UCX"), ("POSIX", "POSIX plugin")])
def test_a_plugin_that_cannot_carry_transfers_fails_at_start_up(plugin, said, rank):
    with pytest.raises(kf.BackendError, match=said):
        rank("auto", nixl_plugin=plugin)


def test_a_nixl_without_its_c_api_is_refused_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(capi, "mapped_files", lambda: [tmp_path / "libnixl.so"])
    with pytest.raises(kf.BackendError, match=r"no libnixl_capi\.so.*pip install"):
        capi.load.__wrapped__()
    (tmp_path / "libnixl_capi.so").touch()
    with pytest.raises(kf.BackendError, match=r"C API cannot be used.*pip install"):
        capi.load.__wrapped__()


@needs_nixl
def test_native_code_can_use_an_agent_until_it_is_closed():
    agent = Agent("UCX", True, None)
    check = ctypes.CDLL(agent.library).nixl_capi_check_remote_md
    assert check(ctypes.c_void_p(agent.handle), b"a stranger", None) == capi.NOT_FOUND
    agent.close()
    agent.close()
    assert agent.handle == 0
    with pytest.raises(kf.BackendError):
        agent.metadata()


@needs_nixl
@pytest.mark.parametrize("transports", ["all", "tcp"])
def test_an_agent_without_a_progress_thread_reads_and_reconnects(transports, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports)
    sender = Agent("UCX", True, None)
    threads = set(os.listdir("/proc/self/task"))
    reader = Agent("UCX", True, None, progress_thread=False)
    assert set(os.listdir("/proc/self/task")) <= threads
    source, destination = np.zeros((2, 1 << 20), np.uint8)
    sender.register([(source.ctypes.data, source.nbytes)], None)
    reader.register([(destination.ctypes.data, source.nbytes)], None)
    copy, ended = Copy(TransferPlan(), 0, source.nbytes, source.ctypes.data, destination.ctypes.data), SimpleQueue()
    with open_transceiver() as ferry:
        copier = copier_of(ferry)
        for number in range(1, 4):
            source[:] = number
            name = reader.connect(sender.metadata())
            mover = copier.core.add_nixl_reader(reader.spec, (name, None, None, source.nbytes), [])
            with copier.reactor:
                copier.start(copy, ended.put, mover)
            assert ended.get(timeout=PATIENCE_S) is None
            assert (destination == number).all()
            assert "/" in reader.transport(name, False)
            copier.core.close_mover(mover)
            reader.disconnect(name)
    reader.close()
    sender.close()


def test_direct_under_auto_needs_nixl_at_start_up(rank, monkeypatch):
    hide(monkeypatch, *PACKAGES)
    with pytest.raises(kf.BackendError, match="pip install"):
        rank("auto", direct=True)


@pytest.mark.slow
@needs_nixl
@pytest.mark.parametrize("fate", ["thaws", "dies"])
def test_a_cancelled_direct_read_stays_pending_until_it_has_ended(fate, process, rank, tap, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    sender, receiver = process(backend="nixl", direct=True, **LARGE), rank("nixl", direct=True, **LARGE)
    got = stall(sender, receiver, "r", tap)
    got.cancel()
    pending(got)
    sender.kill() if fate == "dies" else sender.thaw()
    assert got.wait(PATIENCE_S) is kf.Status.CANCELLED
    receiver.scribble(range(8))
    time.sleep(0.3)  # time for late bytes to land
    assert receiver.clean()


@pytest.mark.slow
@needs_nixl
def test_a_direct_read_ends_when_its_sender_is_killed(process, rank, tap, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    sender, receiver = process(backend="nixl", direct=True, **LARGE), rank("nixl", direct=True, **LARGE)
    got = stall(sender, receiver, "r", tap)
    sender.kill()
    failed(got, kf.PeerLostError)
    move(rank("nixl", direct=True, **LARGE), receiver)


@pytest.mark.parametrize("major", [12, 13])
def test_without_torch_the_build_for_the_drivers_cuda_is_taken(monkeypatch, major):
    monkeypatch.setattr("kvferry.backends.nixl.agent.sys", SimpleNamespace(modules={}))
    monkeypatch.setattr("kvferry.backends.nixl.agent.importlib", SimpleNamespace(import_module=str))
    monkeypatch.setattr("kvferry.backends.nixl.agent.driver_version", lambda: (major, 0))
    assert package() == f"nixl_cu{major}"
