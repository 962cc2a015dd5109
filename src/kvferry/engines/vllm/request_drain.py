"""Lets the requests that an API server has taken end before its engine is told to stop.

Left alone, vLLM goes on taking requests after SIGTERM, which its engine then aborts, and `/health` stays good.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from kvferry.engines.kv_path import DRAINING, Scope
from kvferry.engines.vllm.commands import logger

_LOOK_S = 0.02
_HEALTH_ROUTES = ("/health", "/ping")  # which may follow --root-path
_ERROR = {"message": "the server is draining, and takes no new request", "type": "server_error", "code": DRAINING}


class RequestDrain:
    """An ASGI app around vLLM's. Make it on the event loop's thread."""

    def __init__(self, app: Any) -> None:
        self.has_reached_engine = False
        self._app = app
        self._has_begun = False
        self._num_requests = 0
        self._loop_thread = threading.current_thread()

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        is_work = scope.get("method") == "POST"
        self._num_requests += is_work  # first, since the drain begins on another thread
        try:
            if self._has_begun and (is_work or scope.get("path", "").endswith(_HEALTH_ROUTES)):
                await _refuse(send)
            else:
                await self._app(scope, receive, send)
        finally:
            self._num_requests -= is_work

    def before_shutdown(self, shutdown: Callable[..., None], timeout: float | None = None) -> None:
        """Wraps the engine client's `shutdown`, which vLLM calls in a thread on a signal, and in the loop at exit."""
        self._has_begun = True
        if timeout and threading.current_thread() is not self._loop_thread:
            deadline = time.monotonic() + timeout
            while self._num_requests and time.monotonic() < deadline:
                time.sleep(_LOOK_S)
            if self._num_requests:
                logger.warning("--shutdown-timeout has passed, so %d request(s) are cut off", self._num_requests)
            timeout = max(deadline - time.monotonic(), 0)
        self.has_reached_engine = True
        shutdown(timeout=timeout)


async def _refuse(send: Any) -> None:
    headers = [(b"content-type", b"application/json"), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": msgspec.json.encode({"error": _ERROR})})
