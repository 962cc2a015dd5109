"""What the front end and the workers share as HTTP servers: errors in OpenAI's shape, the API key, event streams."""

import asyncio
import errno
import hmac
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from kvferry.engines.kv_path import DRAINING
from kvferry.errors import KVFerryError, UsageError
from kvferry.host_port import join_host_port
from kvferry.serve import access_log
from kvferry.serve.drain import Drain

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 8 << 20
_BODY_TIMEOUT_S = 60.0
"""aiohttp would wait for ever for a body that stalls, or whose chunks go wrong after the first."""
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers what is not HTTP, or cannot be decoded, with 400, but logs a traceback too."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


_protocol_log = log.getChild("protocol")
_protocol_log.addFilter(_is_our_fault)


class ApiError(KVFerryError):
    """An error with an HTTP status, and a body in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """The answer to a request that ended with `error`, which is noted for the access log."""
        answer = cls._of(error)
        if access := access_log.current.get():
            access.error = str(answer)
        return answer

    @classmethod
    def _of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, web.HTTPException):
            return cls(error.status, error.text or error.reason)
        if isinstance(error, KVFerryError):
            return cls(400 if isinstance(error, UsageError) else 503, str(error))
        log.error("a request failed", exc_info=error)
        return cls(500, "an internal error; the server's log has the details")

    def response(self) -> web.Response:
        response = json_response(self.body, self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response


class EventStream:
    """Server-sent events. The status line leaves with the first, so that an earlier error has a status of its own."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(self, event: object) -> None:
        if not self.response.prepared:
            if access := access_log.current.get():
                self.response.headers[access_log.HEADER] = access.id
            await self.response.prepare(self._request)
        await self.response.write(b"data: %s\n\n" % msgspec.json.encode(event))


@asynccontextmanager
async def event_stream(request: web.Request) -> AsyncIterator[EventStream]:
    """A stream that ends with the block. The block's error is raised if nothing was sent, and is sent otherwise."""
    stream = EventStream(request)
    with suppress(ConnectionError):
        try:
            yield stream
        except Exception as error:
            if isinstance(error, ConnectionError) or not stream.response.prepared:
                raise
            await stream.send(ApiError.of(error).body)
        await stream.response.write(b"data: [DONE]\n\n")


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


async def read_object(request: web.Request) -> dict[str, Any]:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise ApiError(413, f"the body has {request.content_length} bytes, and the limit is {MAX_BODY_BYTES}")
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            return msgspec.json.decode(await request.read(), type=dict[str, Any])
    except TimeoutError:
        raise ApiError(408, f"no whole body has come in {_BODY_TIMEOUT_S:g} s") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, web.RequestPayloadError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from error


def bind(host: str, port: int, if_remote: str = "") -> socket.socket:
    """A bound socket that does not listen yet. Until it does, it reserves the port for a server that names it.

    Raises UsageError, with `if_remote` appended unless the cause is a port in use.
    """
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with socket.socket(family, kind, protocol) as bound:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            return bound.dup()
    except (OSError, UnicodeError) as error:
        hint = "" if getattr(error, "errno", None) == errno.EADDRINUSE else if_remote
        raise UsageError(f"cannot listen on {join_host_port(host, port)}: {error}{hint}") from error


@asynccontextmanager
async def serving(
    routes: list[web.RouteDef], listener: socket.socket, api_key: str | None, drain: Drain | None = None
) -> AsyncIterator[None]:
    """Serve `routes` until the block ends. A client that disconnects cancels its handler."""
    expected = f"Bearer {api_key}".encode(errors="replace")
    drain = drain or Drain(0)
    has_stopped = False

    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if api_key and request.path != "/health" and not hmac.compare_digest(given, expected):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        if drain.has_begun and (_is_work(request) or request.path == "/health"):
            raise ApiError(503, "the server is draining, and takes no new request", DRAINING)
        return await handler(request)

    async def answer(request: web.Request, handler: Handler, access: access_log.Access) -> web.StreamResponse:
        try:
            response = await admit(request, handler)
        except Exception as error:
            response = ApiError.of(error).response()
        if not response.prepared:
            response.headers[access_log.HEADER] = access.id
            if drain.has_begun:
                response.force_close()
        with suppress(ConnectionError):
            await _send(request, response)
            access.status = response.status
        return response

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_waited_for = _is_work(request) and not drain.has_begun
        with access_log.logged(request) as access, drain.request() if is_waited_for else nullcontext():
            try:
                return await answer(request, handler, access)
            except asyncio.CancelledError:
                if has_stopped:
                    access.status, access.error = 503, "the server has stopped, and cut the request off"
                raise

    try:
        listener.listen()
    except OSError as error:
        raise UsageError(f"cannot listen on {join_host_port(*listener.getsockname()[:2])}: {error}") from error
    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=_protocol_log, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        yield
    finally:
        has_stopped = True
        await runner.cleanup()


def _is_work(request: web.Request) -> bool:
    return request.path.endswith("/completions")


async def _send(request: web.Request, response: web.StreamResponse) -> None:
    """Until the kernel has every byte, so that the process may exit. Raises ConnectionError if the client left."""
    if request.transport:
        request.transport.set_write_buffer_limits(0)
    await response.prepare(request)
    await response.write_eof()
