"""A worker as the front end sees it: its health, its load, and the events of a request to it."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvferry.serve.http import ApiError

log = logging.getLogger(__name__)
T = TypeVar("T")
PROBE_INTERVAL_S = 0.5
PROBE_TIMEOUT_S = 10.0
_KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5


class WorkerError(ApiError):
    """A worker died or failed, so another may succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, "worker_failed")


class Choice(msgspec.Struct):
    token_ids: list[int] = []
    finish_reason: str | None = None


class Event(msgspec.Struct):
    choices: list[Choice] = []
    kv_transfer_params: dict[str, Any] | None = None
    received: tuple[str, int] | None = None
    """From a transformers worker that has its cache: the backend, and the bytes moved."""
    error: dict[str, Any] | None = None


class ModelCard(msgspec.Struct):
    id: str
    owned_by: str
    max_model_len: int


class _Models(msgspec.Struct):
    data: list[ModelCard]


_decode_event = msgspec.json.Decoder(Event).decode


class Link:
    card: ModelCard
    """Known once the worker has been healthy."""

    def __init__(self, role: str, address: str, api_key: str | None) -> None:
        self.role = role
        self.address = address
        self.healthy = False
        self.problem = ""
        self.requests = 0
        self.tokens = 0
        self.pid: int | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._session = aiohttp.ClientSession(
            f"http://{address}",
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
        )

    def __str__(self) -> str:
        return f"{self.role} worker {self.address}"

    @property
    def embedded(self) -> bool:
        """Whether it runs the transformers engine."""
        return self.card.owned_by == "kvferry"

    async def watch(self) -> None:
        try:
            while True:
                await self.probe()
                await asyncio.sleep(PROBE_INTERVAL_S if self.healthy else PROBE_INTERVAL_S / 5)
        finally:
            await self._session.close()

    async def probe(self) -> None:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                await self._get("/health")
                if not self.healthy:
                    self.card = msgspec.json.decode(await self._get("/v1/models"), type=_Models).data[0]
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, IndexError) as error:
            before, self.problem = self.problem, str(error) or f"no answer in {PROBE_TIMEOUT_S:.0f} s"
            if self.healthy or (self.problem != before and not isinstance(error, OSError)):
                log.warning("%s is out of the rotation: %s", self, self.problem)
            self.healthy = False
            while self._waits:
                self._waits.pop().reschedule(0)
        else:
            self.healthy, self.problem = True, ""

    async def events(self, body: dict[str, Any]) -> AsyncGenerator[Event, None]:
        """Closing the generator closes the connection, which ends the request on the worker."""
        data = msgspec.json.encode(body | {"model": self.card.id, "return_token_ids": True})
        try:
            async with await self._unless_down(self._session.post("/v1/completions", data=data)) as response:
                if response.content_type != "text/event-stream":
                    yield self._checked(_decode_event(await self._unless_down(response.read())), response.status)
                    return
                pending = b""
                while received := await self._unless_down(response.content.readany()):
                    *lines, pending = (pending + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield self._checked(_decode_event(line[6:]), 200)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            if self.healthy:
                await self.probe()
            raise WorkerError(f"the {self} failed: {self.problem or error}") from error

    def _checked(self, event: Event, status: int) -> Event:
        if event.error is None and status == 200:
            return event
        message = str((event.error or {}).get("message", f"status {status}"))
        if status == 400 or (event.error or {}).get("code") == 400:
            raise ApiError(400, message)
        raise WorkerError(f"the {self} failed: {message}")

    async def _get(self, path: str) -> bytes:
        async with self._session.get(path) as response:
            if not response.ok:
                body = await response.text(errors="replace")
                raise aiohttp.ClientError(f"{path} answers {response.status}: {body:.200}")
            return await response.read()

    async def _unless_down(self, answer: Awaitable[T]) -> T:
        """A failed probe interrupts the wait, which a frozen worker would never end."""
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            try:
                return await answer
            finally:
                self._waits.discard(wait)
