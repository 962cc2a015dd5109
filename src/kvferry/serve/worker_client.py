"""The front end's HTTP client for one worker, with that worker's health and load."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvferry.engines import kv_path
from kvferry.serve import access_log, prefix_cache, sglang_api
from kvferry.serve.options import STEP_TIMEOUT_S
from kvferry.serve.worker_events import WorkerError, WorkerLeft

log = logging.getLogger(__name__)
T = TypeVar("T")
PROBE_INTERVAL_S = 0.5
PROBE_TIMEOUT_S = 10.0
_KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5
_LAST_BYTES_S = 2.0
"""For how long a worker that no longer listens may still be sending the end of an answer."""


class ModelCard(msgspec.Struct):
    id: str
    owned_by: str
    max_model_len: int


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _BadStatus(aiohttp.ClientError):
    def __init__(self, path: str, status: int, body: str) -> None:
        super().__init__(f"{path} answers {status}: {body:.200}")
        self.status, self.body = status, body


class WorkerClient:
    """Construct it in the event loop and run `watch`, which keeps `healthy` current and closes it when cancelled."""

    model: ModelCard
    """Known once the worker has been up."""

    def __init__(self, role: str, address: str, api_key: str | None, step_timeout_s: float = STEP_TIMEOUT_S) -> None:
        self.role = role
        self.address = address
        self.num_requests = 0
        self.num_tokens = 0
        self.pid: int | None = None
        self.sglang: sglang_api.ServerInfo | None = None
        """None unless the worker runs SGLang."""
        self.reads_text = False
        """Whether it has a tokenizer, so that a client's request can be relayed to it."""
        self.is_leaving = False
        self.says_it_failed = False
        """Whether `/health` has named a rank that is frozen or hung."""
        self.hung = asyncio.Event()
        self.kv_problem: str | None = None
        """Why no cache can cross between this worker and any of the other role."""
        self.cut_off_from: set[WorkerClient] = set()
        """The workers of the other role that this one is not to read from."""
        self.incarnation = object()
        """Another one each time that it comes up, when it may have lost its cache."""
        self.prefix_cache = prefix_cache.PrefixCache()
        self.offers_turns = False
        """Whether it has given a ticket for a next turn since it came up."""
        self.report = kv_path.Report()
        """Its last word on its KV path since it came up."""
        self.gives_early_tokens = True
        """False once its first tokens have proved unfit to go ahead of decode's answer."""
        self._step_timeout_s = step_timeout_s
        self._http_problem: str | None = "it has not answered yet"
        self._last_status: int | None = None
        """With which its last probe failed. None if it got no answer, or was good."""
        self._up_at = math.inf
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

    @property
    def answers(self) -> bool:
        """Whether its `/health` is good."""
        return self._http_problem is None

    @property
    def own_problem(self) -> str | None:
        """What keeps it out of the rotation, whatever the other workers do."""
        if self.is_leaving:
            return "it is being removed"
        return "a forward pass has hung" if self.hung.is_set() else self._http_problem

    @property
    def problem(self) -> str | None:
        return self.own_problem or self.kv_problem

    @property
    def healthy(self) -> bool:
        return self.problem is None

    async def watch(self) -> None:
        try:
            while True:
                await self.probe()
                is_listening = self.answers or self._last_status
                await asyncio.sleep(PROBE_INTERVAL_S if is_listening else PROBE_INTERVAL_S / 5)
        finally:
            self._end_waits()
            await self._session.close()

    async def probe(self) -> None:
        """A worker that drains leaves the rotation and keeps its requests. One that is frozen or gone loses them."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                await self._fetch("/health")
                if not self.answers:
                    await self._identify()
        except Exception as error:  # whatever listens at that address must not end the service
            self._mark_down(error)
            self.says_it_failed = isinstance(error, _BadStatus) and "worker_failed" in error.body
            if not isinstance(error, _BadStatus):
                self._end_waits(0 if isinstance(error, TimeoutError) else _LAST_BYTES_S)
            elif self.says_it_failed or not self._may_be_draining(error):
                self._end_waits()
        else:
            self._http_problem, self._last_status, self.says_it_failed = None, None, False
            self._up_at = time.monotonic()

    async def ask_kv_path(self, question: kv_path.Question) -> kv_path.Report | None:
        """None from a worker that lacks the route. Raises WorkerError if there is no answer."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                answer = await self._fetch(kv_path.ROUTE, question)
            report = msgspec.json.decode(answer, type=kv_path.Report)
        except Exception as error:
            if isinstance(error, _BadStatus) and error.status in (404, 405):
                self.hung.clear()
                return None
            raise WorkerError(_describe(error)) from error
        if report.stalled_s <= self._step_timeout_s:
            self.hung.clear()
            return report
        if not self.hung.is_set():
            log.warning("%s is out of the rotation: it has been in one step for %.0f s", self, report.stalled_s)
        self.hung.set()
        self._end_waits()  # each time, since a request that was busy with its client has only now begun to wait
        return report

    async def post(
        self, path: str, body: dict[str, Any], engine: int | None = None
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yield the status with the answer, or with each JSON event of a stream. Closing it ends the worker's request.

        Raises WorkerLeft if the worker is gone or draining, and so has not taken the request. Raises WorkerError if
        the connection fails later, or the worker is found frozen meanwhile.
        """
        access = access_log.current.get()
        headers = access.headers_for(self.address) if access else {}
        if headers and self.sglang:  # which reads no header, refuses an id that is in flight, and aborts by prefix
            body = {"rid": f"{uuid.uuid4().hex}-{headers[access_log.HEADER]}"} | body
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        try:
            response = await self._wait(self._session.post(path, data=msgspec.json.encode(body), headers=headers))
            async with response:
                if response.status == 503:
                    await self.probe()
                    if not self.answers:
                        raise WorkerLeft(f"the {self} takes no request: {self.problem}")
                if response.content_type != "text/event-stream":
                    yield response.status, await self._wait(response.read())
                    return
                partial_line = b""
                while received := await self._wait(response.content.readany()):
                    *lines, partial_line = (partial_line + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield 200, line.removeprefix(b"data: ")
        except aiohttp.ClientConnectorError as error:
            self._mark_down(error)
            raise WorkerLeft(f"the {self} failed: {error}") from error
        except (aiohttp.ClientError, OSError) as error:
            if not self.own_problem:
                await self.probe()
            raise WorkerError(f"the {self} failed: {self.own_problem or error}") from error

    def _may_be_draining(self, error: _BadStatus) -> bool:
        """One that says so has a time limit of its own. SGLang gives no reason."""
        return kv_path.DRAINING in error.body or time.monotonic() - self._up_at <= self._step_timeout_s

    async def _identify(self) -> None:
        model = msgspec.json.decode(await self._fetch("/v1/models"), type=_ModelList).data[0]
        sglang = None
        if model.owned_by == "sglang":
            sglang = msgspec.json.decode(await self._fetch("/server_info"), type=sglang_api.ServerInfo)
            model.max_model_len = min(model.max_model_len, sglang.max_req_len - sglang.num_reserved_tokens)
            self.reads_text = not sglang.skip_tokenizer_init
        else:
            self.reads_text = model.owned_by != "kvferry" and await self._vllm_has_tokenizer()
        if model.owned_by == "kvferry":
            self.prefix_cache = prefix_cache.NO_PREFIX_CACHE
        else:
            self.prefix_cache = prefix_cache.PrefixCache() if sglang else await self._vllm_prefix_cache()
        self.model, self.sglang, self.gives_early_tokens = model, sglang, True
        self.incarnation, self.offers_turns = object(), False

    async def _vllm_prefix_cache(self) -> prefix_cache.PrefixCache:
        try:
            return prefix_cache.of_vllm((await self._fetch("/metrics")).decode())
        except (_BadStatus, ValueError):  # as behind a proxy
            return prefix_cache.PrefixCache()

    async def _vllm_has_tokenizer(self) -> bool:
        """Nothing else tells of `--skip-tokenizer-init`. A proxy in between may hide the route."""
        try:
            await self._fetch("/tokenize", {"prompt": "a"})
        except _BadStatus as error:
            return error.status not in (400, 500)
        return True

    def _mark_down(self, error: Exception) -> None:
        """Only a new status is logged: a body may differ each time, and a worker that starts refuses to connect."""
        problem = _describe(error)
        status = None if isinstance(error, OSError | aiohttp.ClientConnectionError) else getattr(error, "status", 200)
        if self.answers or status not in (None, self._last_status):
            log.warning("%s is out of the rotation: %s", self, problem)
        self._http_problem, self._last_status = problem, status

    async def _fetch(self, path: str, body: object = None) -> bytes:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        async with self._session.request(method, path, data=data) as response:
            if not response.ok:
                raise _BadStatus(path, response.status, await response.text(errors="replace"))
            return await response.read()

    async def _wait(self, answer: Awaitable[T]) -> T:
        """Await `answer`, but raise TimeoutError after `_end_waits`: a frozen worker would never answer."""
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            try:
                return await answer
            finally:
                self._waits.discard(wait)

    def _end_waits(self, after_s: float = 0) -> None:
        while self._waits:
            self._waits.pop().reschedule(asyncio.get_running_loop().time() + after_s)


def _describe(error: Exception) -> str:
    return str(error) or f"no answer in {PROBE_TIMEOUT_S:.0f} s"
