"""The calls that the connector adds around sleep mode, on stand-ins for vLLM's worker and engine core."""

import sys
from types import SimpleNamespace

import pytest

from kvferry.engines.vllm import sleep


@pytest.fixture
def calls():
    return []


@pytest.fixture(params=["alone", "in a MultiConnector"])
def worker(request, monkeypatch, calls):
    class Worker:
        def sleep(self, level=1):
            calls.append("unmap")

        def discard(self, tags):
            calls.append("discard")

    ours = SimpleNamespace(unregister_kv_caches=lambda: calls.append("unregister"))
    connector = ours if request.param == "alone" else SimpleNamespace(sub_connectors=[object(), ours])
    state = SimpleNamespace(has_kv_transfer_group=lambda: True, get_kv_transfer_group=lambda: connector)
    monkeypatch.setitem(sys.modules, "vllm.distributed.kv_transfer", state)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", SimpleNamespace(Worker=Worker))
    sleep.unregister_before_unmapping.__wrapped__()
    return Worker()


def test_the_connector_lets_go_before_the_cache_is_unmapped(worker, calls):
    worker.sleep(level=2)
    worker.discard(("weights",))
    worker.discard(tags=("kv_cache",))
    assert calls == ["unregister", "unmap", "discard", "unregister", "discard"]


@pytest.mark.parametrize("asleep", [False, True])
def test_the_scheduler_gets_new_addresses_before_it_resumes_once_all_memory_is_back(monkeypatch, calls, asleep):
    connector = SimpleNamespace(set_xfer_handshake_metadata_pp_aware=calls.append)
    replies = [{(0, 0): "first"}, None, {(0, 1): "second"}]

    class EngineCore:
        scheduler = SimpleNamespace(get_kv_connector=lambda: connector)
        model_executor = SimpleNamespace(is_sleeping=asleep, get_kv_connector_handshake_metadata=lambda: replies)

        def resume_scheduler(self):
            calls.append("resume")

    monkeypatch.setitem(sys.modules, "vllm.v1.engine.core", SimpleNamespace(EngineCore=EngineCore))
    sleep.handshake_before_resuming.__wrapped__()
    EngineCore().resume_scheduler()
    assert calls == (["resume"] if asleep else [{(0, 0): "first", (0, 1): "second"}, "resume"])
