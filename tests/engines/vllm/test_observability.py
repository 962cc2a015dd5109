"""What the connector gives to vLLM's metrics, log and traces, under the stand-in for vLLM."""

import logging
import time

import msgspec
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from kvferry.engines.vllm.commands import adopt_library_log, logger
from kvferry.engines.vllm.rank_metrics import RankMetrics
from kvferry.engines.vllm.scheduler import ConnectorScheduler
from kvferry.engines.vllm.snapshots import INTERVAL_S, SnapshotTimer
from kvferry.transfer.metrics import Metric

PROMPT = list(range(10))


def page(ranks):
    registry = CollectorRegistry()
    registry.register(ranks)
    return generate_latest(registry).decode()


def test_a_busy_engine_takes_a_snapshot_once_a_second_and_one_more_when_it_goes_idle(start):
    prefill, decode, now = start(), start(), [0.0]
    timers = [SnapshotTimer(lambda: now[0]) for _ in range(2)]
    prefill.scheduler.snapshots, decode.scheduler.snapshots = timers
    takes = prefill.scheduler.takes_snapshot
    assert [takes({}), takes({})] == [True, False]

    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    assert [takes({}), takes(["other"])] == [False, False]
    now[0] += INTERVAL_S
    assert [takes({}), takes({})] == [True, False]
    assert not timers[0].is_stale

    assert decode.scheduler.takes_snapshot({})
    decode.admit(request)
    decode.run_until("d")
    assert not decode.scheduler.takes_snapshot({})  # which would delay the first token
    prefill.run_until("p")
    assert not takes(["other"])
    assert timers[0].is_stale
    assert [takes({}), takes({})] == [True, False]
    assert not timers[0].is_stale


@pytest.mark.parametrize("is_elastic", [False, True])
def test_a_new_engine_steps_for_a_snapshot_unless_the_api_server_may_not_know_it_yet(start, is_elastic):
    vllm_config = start().vllm_config
    vllm_config.parallel_config.enable_elastic_ep = is_elastic
    assert ConnectorScheduler(vllm_config, [], None).snapshots.is_stale != is_elastic


def test_every_family_of_the_library_is_shown_once_for_all_ranks(start):
    engine, ranks = start(), RankMetrics(None)
    engine.prefill("p", PROMPT)
    for index in (0, 1):
        ranks.update(index, "0", {"engine": str(index)}, engine.worker.snapshot())
    text = page(ranks)
    for metric in engine.worker.transceiver._collect_metrics():
        assert text.count(f"# HELP {metric.name} {metric.help}\n# TYPE {metric.name} {metric.type}\n") == 1
    assert 'kvferry_offers{engine="0",rank="0"} 1.0\nkvferry_offers{engine="1",rank="0"} 1.0\n' in text


def test_a_worker_that_sleeps_still_has_a_snapshot(start):
    engine, ranks = start(), RankMetrics(None)
    engine.prefill("p", PROMPT)
    engine.worker.close()
    ranks.update(0, "0", {}, engine.worker.snapshot())
    assert 'kvferry_offers{rank="0"} 0.0' in page(ranks)


@pytest.mark.parametrize("are_several", [False, True])
def test_a_snapshot_replaces_the_last_one_on_every_api_server(are_several, tmp_path):
    servers = [RankMetrics(tmp_path), RankMetrics(tmp_path)] if are_several else [RankMetrics(None)] * 2
    for server, peer in zip(servers, ("gone", "new"), strict=True):
        metric = Metric("kvferry_new_total", "counter", "New", [("kvferry_new_total", {"peer": peer}, 3)])
        server.update(0, "0", {}, msgspec.msgpack.encode([metric]))
    for server in servers:
        assert page(server).splitlines()[2:] == ['kvferry_new_total{peer="new"} 3.0']


def test_a_folder_that_cannot_be_written_is_warned_of_once(tmp_path, caplog):
    ranks = RankMetrics(tmp_path / "gone")
    for _ in range(2):
        ranks.update(0, "0", {}, msgspec.msgpack.encode([]))
    assert caplog.text.count("kvferry's metrics") == 1


def test_a_failed_load_is_logged_once_with_vllms_id(start, caplog):
    prefill, decode = start(), start()
    request = decode.add("the-request", PROMPT, prefill.prefill("p", PROMPT))
    prefill.worker.close()
    decode.admit(request)
    assert decode.run_until("the-request") == "failed"
    decode.worker.close()
    assert caplog.text.count("the-request") == 1


def test_an_offer_that_is_gone_is_logged_once(start, caplog):
    prefill, first, second = start(), start(), start()
    params = prefill.prefill("p", PROMPT)
    first.admit(first.add("first", PROMPT, params))
    first.run_until("first")
    request = second.add("the-request", PROMPT, params)
    second.admit(request)
    assert second.run_until("the-request") == "missed"
    second.admit(request)
    assert second.recomputes() == ["offer_gone"]
    second.worker.close()
    assert caplog.text.count("the-request") == 1


def test_the_librarys_lines_reach_vllms_handlers(monkeypatch):
    library, records = logging.getLogger("kvferry"), []
    handler = logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(library, "parent", library.parent)
    monkeypatch.setattr(library, "handlers", [])
    monkeypatch.setattr(logger, "handlers", [handler])
    adopt_library_log()
    library.error("slow")
    assert [record.msg for record in records] == ["slow"]


@pytest.mark.parametrize("trace_headers", [None, {"tracestate": "a=b"}, {"traceparent": "00-1-2-01"}])
def test_both_sides_pass_the_requests_trace_on(start, trace_headers):
    prefill, decode = start(), start()
    params = prefill.prefill("p", PROMPT, trace_headers=trace_headers)
    decode.admit(decode.add("d", PROMPT, params, trace_headers=trace_headers))
    decode.step()
    for engine in (prefill, decode):
        [(_, _, arguments)] = engine.commands.transfers
        assert arguments["traceparent"] == (trace_headers or {}).get("traceparent")
    assert decode.run_until("d") == "done"


def test_a_worker_that_drains_keeps_its_offer_until_the_time_is_up(start, caplog):
    prefill, decode = start(), start()
    request = decode.add("d", PROMPT, prefill.prefill("p", PROMPT))
    began = time.monotonic()
    prefill.worker.drain(0.02)
    assert time.monotonic() - began >= 0.02
    decode.admit(request)
    assert decode.run_until("d") == "done"
    prefill.worker.drain(20)
    assert caplog.text.count("--shutdown-timeout has passed") == 1
