"""The route by which a front end asks a worker whether caches can reach it, and whether its engine still steps."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Annotated, Any

import msgspec

from kvferry.allowed_sources import AllowedSources
from kvferry.config import TransceiverConfig
from kvferry.errors import KVFerryError
from kvferry.host_port import split_host_port
from kvferry.keys import Keys
from kvferry.transfer.control.lookup import look_up

ROUTE = "/v1/kv_path"
DRAINING = "draining"
"""The code of the 503 with which a draining server answers a new request, and `/health`."""
LOOKUP_TIMEOUT_S = 3.0
_MAX_BODY_BYTES = 1 << 20

Scope = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[Scope]]
_Send = Callable[[Scope], Awaitable[None]]


class Question(msgspec.Struct):
    peers: Annotated[list[str], msgspec.Meta(max_length=4096)] = []
    """The `host:port` that requests name, of each server that the worker should be able to read from."""
    further_ranks: Annotated[list[str], msgspec.Meta(max_length=4096)] = []
    """Those servers' other ranks. `allowed_sources` need not list them, and they are then not tried."""
    key_proof: str = ""
    """`prove` of the key with which the caller would sign open tickets."""


class Report(msgspec.Struct):
    addresses: list[str] = []
    """The `host:port` at which peers reach each of the worker's ranks."""
    unreachable: dict[str, str] = {}
    """The peers that did not prove the key in time, each with the reason."""
    stalled_s: float = 0.0
    """For how long the engine has been in one step, at least."""
    sources: list[str] = []
    """From a vLLM server that takes open tickets: the source that one names, for each data-parallel engine."""
    knows_key: bool | None = None
    """Whether `key_proof` is of one of the worker's keys. None without one, and from before open tickets."""
    plain_chat: bool = False
    """From a vLLM server with no parser of reasoning or tool calls, whose chats stream the model's text as it is."""


def prove(key: str) -> str:
    return hmac.digest(key.encode(), b"kvferry front end", "sha256").hex()


async def find_unreachable(question: Question, config: TransceiverConfig) -> dict[str, str]:
    unreachable = {}
    allowed = None if config.allowed_sources is None else AllowedSources(config.allowed_sources)

    def is_listed(peer: str) -> bool:
        host, port = split_host_port(peer)
        return allowed is None or allowed.may_dial(host, host, port)

    async def try_peer(peer: str, is_named: bool) -> None:
        try:
            if is_named or is_listed(peer):
                await look_up(peer, config, LOOKUP_TIMEOUT_S)
        except KVFerryError as error:
            unreachable[peer] = str(error)

    peers = dict.fromkeys(question.further_ranks, False) | dict.fromkeys(question.peers, True)
    await asyncio.gather(*map(try_peer, peers, peers.values()))
    return unreachable


class KvPathMiddleware:
    """Adds the route to an engine's ASGI server. Each adapter has a subclass.

    It lies outside the engine's own check of the API key, so it makes that check too.
    """

    def __init__(self, app: Callable[[Scope, _Receive, _Send], Awaitable[None]]) -> None:
        self._app = app
        self._step: asyncio.Future[None] | None = None
        self._step_began = 0.0

    def api_keys(self, scope: Scope) -> Sequence[str]:
        """Empty if the server needs none."""
        raise NotImplementedError

    def config(self, scope: Scope) -> TransceiverConfig:
        """That of the server's ranks, for its keys and `allowed_sources`."""
        raise NotImplementedError

    def addresses(self, scope: Scope) -> list[str]:
        """Those that are known. It must not wait for the engine."""
        return []

    def sources(self) -> list[str]:
        """Likewise, for open tickets."""
        return []

    def has_plain_chat(self, scope: Scope) -> bool:
        return False

    async def pass_step(self, scope: Scope) -> None:
        """Return once the engine is between two steps. One with a watchdog of its own need not wait."""

    async def __call__(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        if (scope["type"], scope.get("method"), _route_of(scope)) != ("http", "POST", ROUTE):
            await self._app(scope, receive, send)
            return
        status, answer = await self._answer(scope, receive)
        await send(
            {"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]}
        )
        await send({"type": "http.response.body", "body": msgspec.json.encode(answer)})

    async def _answer(self, scope: Scope, receive: _Receive) -> tuple[int, object]:
        keys, given = self.api_keys(scope), dict(scope["headers"]).get(b"authorization", b"")
        if keys and not any(hmac.compare_digest(given, f"Bearer {key}".encode()) for key in keys):
            return 401, {"error": {"message": "the API key is missing or wrong"}}
        body, has_more = b"", True
        while has_more and len(body) <= _MAX_BODY_BYTES:
            message = await receive()
            body, has_more = body + message.get("body", b""), message.get("more_body", False)
        try:
            question = msgspec.json.decode(body, type=Question)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return 400, {"error": {"message": f"the body is not a list of peers: {error}"}}
        stalled_s = self._stalled_s(scope)
        unreachable = await find_unreachable(question, self.config(scope))
        report = Report(self.addresses(scope), unreachable, stalled_s, self.sources())
        report.plain_chat = self.has_plain_chat(scope)
        if question.key_proof:
            report.knows_key = _is_known(question.key_proof, self.config(scope))
        return 200, report

    def _stalled_s(self, scope: Scope) -> float:
        if self._step is None or self._step.done():
            self._step, self._step_began = asyncio.ensure_future(self.pass_step(scope)), time.monotonic()
        return time.monotonic() - self._step_began


def _is_known(key_proof: str, config: TransceiverConfig) -> bool:
    try:
        keys = Keys(config.key).all
    except KVFerryError:  # a server that moves no caches needs no key
        return False
    return any(hmac.compare_digest(key_proof.encode(), prove(key).encode()) for key in keys)


def _route_of(scope: Scope) -> str:
    return str(scope.get("path", "")).removeprefix(scope.get("root_path", ""))
