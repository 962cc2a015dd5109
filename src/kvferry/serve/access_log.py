"""A request's id, which goes to its workers and back to its client, and its line in the access log."""

import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from aiohttp import web

from kvferry.engines import kv_path

log = logging.getLogger("kvferry.access")
HEADER = "X-Request-Id"

_TRACE_HEADERS = ("traceparent", "tracestate")
_USABLE_ID = re.compile(r"[!-~]{1,128}")
_CLIENT_LEFT = 499
_PROBES = ("/health", "/metrics", "/cluster_info", kv_path.ROUTE)


@dataclass
class Access:
    """What is known of the request that the current task serves."""

    id: str
    trace_headers: dict[str, str] = field(default_factory=dict)
    workers: list[str] = field(default_factory=list)
    """Each that was called, in order."""
    status: int = _CLIENT_LEFT
    """Until all of the answer has been sent."""
    error: str | None = None

    def headers_for(self, worker: str) -> dict[str, str]:
        """Those of one more call, whose id has a number of its own."""
        self.workers.append(worker)
        return self.trace_headers | {HEADER: f"{self.id}-{len(self.workers)}"}


current: ContextVar[Access | None] = ContextVar("access", default=None)


def request_id() -> str | None:
    access = current.get()
    return access.id if access else None


@contextmanager
def logged(request: web.Request) -> Iterator[Access]:
    """A client's own id is kept, if it is safe in a log and in a header."""
    given = request.headers.get(HEADER, "")
    traces = {name: value for name in _TRACE_HEADERS if (value := request.headers.get(name)) and value.isascii()}
    access = Access(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex, traces)
    began, token = time.monotonic(), current.set(access)
    try:
        yield access
    finally:
        current.reset(token)
        line = f"{request.remote} {request.method} {request.rel_url.raw_path:.200} {access.status}"
        line += f" {time.monotonic() - began:.3f}s id={access.id}"
        if access.workers:
            line += f" workers={','.join(access.workers)}"
        if access.error:
            line += f" error={access.error!a:.500}"
        log.log(logging.DEBUG if request.path in _PROBES else logging.INFO, "%s", line)


def configure(is_wanted: bool) -> None:
    """On standard error, each line with its time, or nowhere, whatever the level of kvferry's other logs."""
    log.disabled = not is_wanted
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(min(logging.INFO, log.getEffectiveLevel()))
    log.propagate = False
