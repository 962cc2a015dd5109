"""The front end's HTTP client for one worker, with that worker's health and load."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvferry.serve import sglang_api
from kvferry.serve.worker_events import WorkerError

log = logging.getLogger(__name__)
T = TypeVar("T")
PROBE_INTERVAL_S = 0.5
PROBE_TIMEOUT_S = 10.0
_KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5


class ModelCard(msgspec.Struct):
    id: str
    owned_by: str
    max_model_len: int


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class WorkerClient:
    """Construct it in the event loop and run `watch`, which keeps `healthy` current and closes it when cancelled."""

    model: ModelCard
    """Known once the worker has been healthy."""

    def __init__(self, role: str, address: str, api_key: str | None) -> None:
        self.role = role
        self.address = address
        self.healthy = False
        self._problem = ""
        self.num_requests = 0
        self.num_tokens = 0
        self.pid: int | None = None
        self.sglang: sglang_api.ServerInfo | None = None
        """None unless the worker runs SGLang."""
        self._waits: set[asyncio.Timeout] = set()
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = aiohttp.ClientSession(
            f"http://{address}",
            headers=headers,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
        )

    def __str__(self) -> str:
        return f"{self.role} worker {self.address}"

    @property
    def runs_transformers(self) -> bool:
        return self.model.owned_by == "kvferry"

    @property
    def runs_vllm(self) -> bool:
        return not (self.runs_transformers or self.sglang)

    async def watch(self) -> None:
        try:
            while True:
                await self._probe()
                await asyncio.sleep(PROBE_INTERVAL_S if self.healthy else PROBE_INTERVAL_S / 5)
        finally:
            await self._session.close()

    async def _probe(self) -> None:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                await self._get("/health")
                if not self.healthy:
                    await self._identify()
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, IndexError) as error:
            self._mark_unhealthy(error)
        else:
            self.healthy = True
            self._problem = ""

    async def _identify(self) -> None:
        model = msgspec.json.decode(await self._get("/v1/models"), type=_ModelList).data[0]
        sglang = None
        if model.owned_by == "sglang":
            sglang = msgspec.json.decode(await self._get("/server_info"), type=sglang_api.ServerInfo)
            model.max_model_len = min(model.max_model_len, sglang.max_req_len - sglang.num_reserved_tokens)
        self.model, self.sglang = model, sglang

    def _mark_unhealthy(self, error: Exception) -> None:
        problem = str(error) or f"no answer in {PROBE_TIMEOUT_S:.0f} s"
        is_news = problem != self._problem and not isinstance(error, OSError)  # one that is starting refuses to connect
        if self.healthy or is_news:
            log.warning("%s is out of the rotation: %s", self, problem)
        self.healthy = False
        self._problem = problem
        while self._waits:
            self._waits.pop().reschedule(0)

    async def post(self, path: str, body: dict[str, Any]) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yield the status with the answer, or with each JSON event of a stream. Closing it ends the worker's request.

        Raises WorkerError if the connection fails, or the worker is found frozen meanwhile.
        """
        try:
            response = await self._unless_unhealthy(self._session.post(path, data=msgspec.json.encode(body)))
            async with response:
                if response.content_type != "text/event-stream":
                    yield response.status, await self._unless_unhealthy(response.read())
                    return
                partial_line = b""
                while received := await self._unless_unhealthy(response.content.readany()):
                    *lines, partial_line = (partial_line + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield 200, line.removeprefix(b"data: ")
        except (aiohttp.ClientError, OSError) as error:
            if self.healthy:
                await self._probe()
            raise WorkerError(f"the {self} failed: {self._problem or error}") from error

    async def _get(self, path: str) -> bytes:
        async with self._session.get(path) as response:
            if not response.ok:
                body = await response.text(errors="replace")
                raise aiohttp.ClientError(f"{path} answers {response.status}: {body:.200}")
            return await response.read()

    async def _unless_unhealthy(self, answer: Awaitable[T]) -> T:
        """Await `answer`, but raise TimeoutError if a probe fails meanwhile: a frozen worker would never answer."""
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            try:
                return await answer
            finally:
                self._waits.discard(wait)
