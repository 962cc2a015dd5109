"""The spans that OpenTelemetry's own SDK gets."""

import subprocess
import sys
import time
from functools import partial

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import kvferry as kf
from tests.transfer.rig import done, failed, move, until
from tests.transfer.signals import points

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def install(monkeypatch):
    """Sets the global provider, which OpenTelemetry allows only once, and returns a reader of its spans."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", type(trace._TRACER_PROVIDER_SET_ONCE)())

    def install():
        provider, exporter = TracerProvider(sampling.ALWAYS_ON, shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        return lambda: [span for span in exporter.get_finished_spans() if span.name.startswith("kvferry.")]

    return install


def test_each_side_gives_one_span_to_a_provider_that_is_set_late(rank, install):
    sender, receiver = rank(name="p0", tracing=True), rank(name="d0", tracing=True)
    spans, began = install(), time.time_ns()
    out = sender.send("r", request_id="chat-1", traceparent=f"00-{TRACE}-{PARENT}-01")
    with trace.get_tracer("engine").start_as_current_span("request") as current:
        inc = receiver.receive("r", sender)
    done(out, inc)
    ended = time.time_ns()
    until(lambda: len(spans()) == 2)
    received, sent = sorted(spans(), key=lambda span: span.name)
    assert (sent.name, sent.context.trace_id, sent.parent.span_id) == ("kvferry.send", int(TRACE, 16), int(PARENT, 16))
    assert (received.name, received.parent) == ("kvferry.receive", current.get_span_context())
    assert sent.attributes == {
        "kvferry.rank": 0,
        "kvferry.name": "p0",
        "kvferry.id": "r",
        "kvferry.request_id": "chat-1",
        "kvferry.status": "done",
        "kvferry.tokens": 8,
        "kvferry.bytes": 2048,
        "kvferry.backend": "shm",
        "kvferry.peers": "d0",
        **{f"kvferry.{phase}_s": seconds for phase, seconds in out.stats.phases.items()},
    }
    for span, transfer in ((sent, out), (received, inc)):
        assert began < span.start_time < span.end_time < ended + 1e6
        assert span.end_time - span.start_time == pytest.approx(transfer.stats.total_s * 1e9, abs=1)
        assert span.status.is_unset


def test_a_failure_is_an_error_and_a_cancel_is_not(pair, install):
    spans, (sender, receiver) = install(), pair(tracing=True)
    sender.send("r").cancel()
    failed(receiver.receive("r", sender), kf.PeerCancelledError)
    sender.ferry.close()
    receiver.ferry.close()
    received, sent = sorted(spans(), key=lambda span: span.name)
    assert (sent.attributes["kvferry.status"], sent.status.is_ok, sent.parent) == ("cancelled", True, None)
    assert (received.attributes["error.type"], received.status.is_ok) == ("PeerCancelledError", False)
    assert "was cancelled" in received.status.description


def test_a_malformed_traceparent_is_ignored(rank, install):
    spans, sender = install(), rank(tracing=True)
    valid = [f"00-{TRACE}-{PARENT}-03", f" 00-{TRACE}-{PARENT}-01\t", f"01-{TRACE}-{PARENT}-01-later"]
    malformed = [
        *("", "garbage", 7, b"00", f"00-{TRACE}-{PARENT}", f"00-{TRACE}-{PARENT}-01-more", f"ff-{TRACE}-{PARENT}-01"),
        *(f"00-{TRACE.upper()}-{PARENT}-01", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-{'0' * 16}-01"),
        *(f"01-{TRACE}-{PARENT}-01x", f"00-{TRACE}-{PARENT}-01\n"),
    ]
    with trace.get_tracer("engine").start_as_current_span("request") as current:
        for n, header in enumerate(valid + malformed):
            sender.send(str(n), traceparent=header).cancel()
    sender.ferry.close()
    expected = [int(PARENT, 16)] * len(valid) + [current.get_span_context().span_id] * len(malformed)
    assert [span.parent.span_id for span in spans()] == expected


def test_a_parent_that_is_not_sampled_gets_no_span(rank, install):
    spans, sender = install(), rank(tracing=True)
    sender.send("a", traceparent=f"00-{TRACE}-{PARENT}-00").cancel()
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 2, False))):
        sender.send("b").cancel()
        sender.send("c", traceparent=f"00-{TRACE}-{PARENT}-01").cancel()
    sender.ferry.close()
    assert [span.attributes["kvferry.id"] for span in spans()] == ["c"]


def test_off_gives_no_span(pair, install):
    spans, (sender, receiver) = install(), pair()
    move(sender, receiver, traceparent=f"00-{TRACE}-{PARENT}-01")
    receiver.ferry.close()
    assert spans() == []


def test_a_call_that_raises_leaves_no_parent_behind(rank, install):
    install()
    sender = rank(tracing=True)
    for point in points():
        point.interrupt(partial(sender.send, str(point.number), fill=False, request_id="x"), KeyboardInterrupt)
    with pytest.raises(kf.UsageError):
        sender.send("bad", (99, 98), fill=False)
    sender.ferry.close()
    assert sender.ferry._reporter._tracer._parents == {}


def test_without_the_package_it_is_a_clear_error(rank, monkeypatch):
    monkeypatch.delitem(sys.modules, "kvferry.transfer.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(kf.UsageError, match=r"tracing=True needs OpenTelemetry: pip install 'kvferry\[otel\]'"):
        rank(tracing=True)


def test_off_imports_nothing():
    code = (
        "import sys, kvferry as kf\n"
        "with kf.Transceiver(kf.PageTable([]), model='m') as ferry:\n"
        "    ferry.send('r', blocks={}, tokens=1, traceparent='x').cancel()\n"
        "print('opentelemetry' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
