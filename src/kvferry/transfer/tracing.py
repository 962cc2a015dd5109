"""One OpenTelemetry span for each transfer. Only `tracing=True` imports this.

The caller's thread only notes the parent. The reactor makes the whole span once the transfer has ended.
"""

import itertools
import re
import time

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.util.types import AttributeValue

from kvferry.native import events
from kvferry.transfer.transfer import PHASES, STATUSES, Status

# A later version may add fields. Version ff, and ids of all zeros, are invalid.
_TRACEPARENT = re.compile(
    r"[ \t]*(?:(00)|(?!00|ff)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})"
    r"(?(1)|(?:-.*)?)[ \t]*"
)
_PHASE_KEYS = tuple(f"kvferry.{phase}_s" for phase in PHASES)
_EMPTY = Context()


class Tracer:
    def __init__(self, rank: int, name: str | None) -> None:
        self._tracer = trace.get_tracer("kvferry")  # it follows a provider that is set later
        self._own: dict[str, AttributeValue] = {"kvferry.rank": rank}
        if name:
            self._own["kvferry.name"] = name
        self._numbers = itertools.count(1)
        self._parents: dict[int, SpanContext] = {}  # by the number of the span

    def begin(self, traceparent: object) -> int:
        """Return a number for the span, or 0 if its parent is not sampled."""
        parent = _parse(traceparent) or trace.get_current_span().get_span_context()
        if parent.is_valid and not parent.trace_flags.sampled:
            return 0
        number = next(self._numbers)
        self._parents[number] = parent
        return number

    def forget(self, number: int) -> None:
        self._parents.pop(number, None)

    def end(self, ended: events.TransferEnded) -> None:
        request_id, _, number = ended.notes
        if (parent := self._parents.pop(number, None)) is None:
            return
        backend, _, _, nbytes, *_, total_s, phases = ended.stats
        status = STATUSES[ended.state]
        attributes = self._own | {
            "kvferry.id": ended.id,
            "kvferry.status": status.value,
            "kvferry.tokens": ended.num_tokens,
            "kvferry.bytes": nbytes,
            "kvferry.backend": backend,
            "kvferry.peers": ",".join(ended.peers),
        }
        attributes.update(zip(_PHASE_KEYS, phases, strict=True))
        if request_id is not None:
            attributes["kvferry.request_id"] = request_id
        start_ns = int(ended.began * 1e9) + time.time_ns() - time.monotonic_ns()
        span = self._tracer.start_span(
            "kvferry.send" if ended.sending else "kvferry.receive",
            trace.set_span_in_context(NonRecordingSpan(parent), _EMPTY),
            SpanKind.PRODUCER if ended.sending else SpanKind.CONSUMER,
            attributes,
            start_time=start_ns,
        )
        if ended.fault and status is Status.FAILED:
            span.set_attribute("error.type", ended.fault[0])
            span.set_status(StatusCode.ERROR, ended.fault[1])
        span.end(start_ns + int(total_s * 1e9))


def _parse(traceparent: object) -> SpanContext | None:
    if not isinstance(traceparent, str) or not (match := _TRACEPARENT.fullmatch(traceparent)):
        return None
    return SpanContext(int(match[2], 16), int(match[3], 16), True, TraceFlags(int(match[4], 16)))
