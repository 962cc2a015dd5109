"""Keeps workers out of the rotation while no cache can reach or leave them.

Each generation worker is asked to try the ranks of each context worker. That is the path which a cache takes, with the
key that it needs, and the front end may have neither. One that is to sign open tickets also learns here which workers
would take them. Where decode keeps turns, the way back is tried too, but a fault there only keeps their tickets back.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

from kvferry.engines.kv_path import Question, Report, prove
from kvferry.errors import UsageError
from kvferry.host_port import join_host_port, split_host_port
from kvferry.keys import Keys
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError

log = logging.getLogger(__name__)
INTERVAL_S = 1.0
_LOOK_S = 0.05
_NOT_TRIED = "the KV path has not been tried yet"


@dataclass
class _Findings:
    has_route: bool = True
    has_failed_to_say: bool = False
    addresses: list[str] | None = None
    """None until the worker has been asked."""
    tried: dict[WorkerClient, str | None] = field(default_factory=dict)
    """Each worker of the other role that this one has tried, with what failed."""


class KvWatch:
    def __init__(self, proves_key: bool = False, expects_turns: bool = False) -> None:
        self._expects_turns = expects_turns
        self._findings: dict[WorkerClient, _Findings] = {}
        self._keys = None
        with suppress(UsageError):  # of which the first request warns that cannot be streamed
            self._keys = Keys() if proves_key else None

    async def watch(self, worker: WorkerClient) -> None:
        """Until cancelled."""
        self._forget(worker)
        asked_at = 0.0
        try:
            while True:
                if not (worker.answers or worker.says_it_failed):
                    if self._findings[worker].addresses is not None:
                        self._forget(worker)
                elif time.monotonic() - asked_at >= INTERVAL_S or self._has_untried_paths(worker):
                    asked_at = time.monotonic()
                    await self._ask(worker)
                    self._judge()
                await asyncio.sleep(_LOOK_S)
        finally:
            self._forget(worker)
            del self._findings[worker]

    async def _ask(self, worker: WorkerClient) -> None:
        peers = {source: ranks for source in self._sources_of(worker) if (ranks := self._addresses(source))}
        further_ranks = [rank for ranks in peers.values() for rank in ranks[1:]]
        findings = self._findings[worker]
        key_proof = prove(self._keys.first) if self._keys else ""
        try:
            report = await worker.ask_kv_path(
                Question([ranks[0] for ranks in peers.values()], further_ranks, key_proof)
            )
        except WorkerError as error:
            if not findings.has_failed_to_say:
                log.warning("the %s does not say whether its KV path works: %s", worker, error)
            findings.has_failed_to_say, findings.addresses = True, findings.addresses or []
            findings.tried = dict.fromkeys(peers, f"the {worker} does not say: {error}") | findings.tried
            return
        worker.report = report or Report()
        if report is None:
            if findings.has_route:
                log.warning("neither the KV path nor the steps of the %s are watched: %s", worker, _cure(worker))
            self._findings[worker] = _Findings(has_route=False, addresses=[])
            return
        tried = {
            source: next(filter(None, map(report.unreachable.get, peers[source])), None)
            for source in self._sources_of(worker)
            if source in peers
        }
        self._findings[worker] = _Findings(addresses=report.addresses, tried=tried)

    def _sources_of(self, worker: WorkerClient) -> list[WorkerClient]:
        if worker.role == "generation":
            return self._up("context")
        keepers = [source for source in self._up("generation") if source.offers_turns or self._expects_turns]
        return [source for source in keepers if worker.answers and worker.runs_vllm and source.runs_vllm]

    def _forget(self, worker: WorkerClient) -> None:
        """A worker that comes back may listen elsewhere."""
        self._findings[worker], worker.report = _Findings(), Report()
        for findings in self._findings.values():
            findings.tried.pop(worker, None)
        self._judge()

    def _has_untried_paths(self, worker: WorkerClient) -> bool:
        if self._findings[worker].addresses is None:
            return True
        return any(self._failure(source, worker) == _NOT_TRIED for source in self._up("context"))

    def _up(self, role: str) -> list[WorkerClient]:
        asked = [worker for worker, findings in self._findings.items() if findings.addresses is not None]
        return [worker for worker in asked if worker.role == role and not worker.own_problem]

    def _addresses(self, source: WorkerClient) -> list[str]:
        """The first is the one that a request names."""
        addresses = self._findings[source].addresses or []
        if not source.sglang:
            return addresses
        host, _ = split_host_port(source.address)
        return list(dict.fromkeys([join_host_port(host, source.sglang.disaggregation_bootstrap_port), *addresses]))

    def _failure(self, source: WorkerClient, receiver: WorkerClient) -> str | None:
        """None if the path works, or cannot be watched."""
        if receiver.role != "generation" or not self._findings[receiver].has_route or not self._addresses(source):
            return None
        return self._findings[receiver].tried.get(source, _NOT_TRIED)

    def _judge(self) -> None:
        """A worker is fit if its path to one worker of the other role works, or if none of those is up."""
        sources, receivers = self._up("context"), self._up("generation")
        for worker, findings in self._findings.items():
            failures: list[str | None]
            if findings.addresses is None:
                failures = [_NOT_TRIED]
            elif worker.role == "context":
                failures = [self._failure(worker, receiver) for receiver in receivers if worker in sources]
                _set_ways_back(worker, findings.tried)
            else:
                failures = [found for source in sources if (found := self._failure(source, worker)) != _NOT_TRIED]
                worker.cut_off_from = {source for source, failure in findings.tried.items() if failure}
            _set_problem(worker, failures[0] if failures and all(failures) else None)


def _set_problem(worker: WorkerClient, failure: str | None) -> None:
    was_broken = worker.kv_problem not in (None, _NOT_TRIED)
    is_broken = failure not in (None, _NOT_TRIED)
    worker.kv_problem = f"its KV path is broken: {failure}" if is_broken else failure
    if is_broken and not was_broken:
        log.warning("%s is out of the rotation: %s", worker, worker.kv_problem)
    elif was_broken and worker.healthy:
        log.warning("%s is back in the rotation", worker)


def _set_ways_back(worker: WorkerClient, tried: dict[WorkerClient, str | None]) -> None:
    broken = {source for source, failure in tried.items() if failure}
    for source in broken - worker.cut_off_from:
        log.warning(
            "the %s cannot load turns from the %s, so it computes them again: %s", worker, source, tried[source]
        )
    worker.cut_off_from = broken


def _cure(worker: WorkerClient) -> str:
    if worker.answers and worker.runs_vllm:  # its engine is not known before it has answered
        return "give vLLM --middleware kvferry.engines.vllm.KVPathMiddleware"
    return "upgrade kvferry there, and let it move the caches"
