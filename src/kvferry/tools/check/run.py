"""Starts every rank of both sides, moves the request, and verifies it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from kvferry.errors import UsageError
from kvferry.tools.check.result import Findings, Read
from kvferry.tools.check.scenario import Scenario
from kvferry.tools.synthetic.memory import free_host_bytes
from kvferry.tools.synthetic.pool import pool_bytes
from kvferry.tools.synthetic.rank_host import Instance, RankHost
from kvferry.tools.synthetic.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")
MAX_RANKS = 128
_PROCESSES = 4
_AUX = {"first_token": 13}
_TOO_LARGE = "--plan-only checks the plans without starting any rank"


class _Processes:
    """One side. Each rank has a process of its own, until there are too many and they share."""

    def __init__(self, name: str, instance: Instance, stack: ExitStack) -> None:
        self._instance, count = instance, min(len(instance.side.ranks), _PROCESSES)
        self._workers = [stack.enter_context(Worker(name)) for _ in range(count)]

    def open(self) -> str:
        count = len(self._workers)
        first, *others = ((w, list(self._instance.side.ranks[n::count])) for n, w in enumerate(self._workers))
        leader = first[0].call(RankHost.open, self._instance, first[1])
        for opened in [worker.start(RankHost.open, self._instance, ranks, leader) for worker, ranks in others]:
            opened()
        return leader

    def each(self, function: Callable[Concatenate[RankHost, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return [answer() for answer in [worker.start(function, *args, **kwargs) for worker in self._workers]]


def rehearse(scenario: Scenario) -> Findings:
    sides = (scenario.sending, scenario.receiving)
    if any(side.device == "cpu" and side.config.backend == "cuda_ipc" for side in sides):
        raise UsageError("backend cuda_ipc needs the pools on a GPU: add --device cuda, or pass --backend shm")
    _require_room(scenario)
    findings = Findings(scenario, moved=True)
    with ExitStack() as stack:
        context = _Processes("context", scenario.sending, stack)
        generation = _Processes("generation", scenario.receiving, stack)
        source = context.open()
        generation.open()
        for trip, (request, senders, receivers) in enumerate(scenario.trips):
            context.each(RankHost.choose, senders)
            generation.each(RankHost.choose, receivers)
            trip_scenario = replace(scenario, request=request)
            _post(trip_scenario, f"check-{trip}", context, generation, source)
            _collect(trip_scenario, f"check-{trip}", context, generation, findings)
            if findings.errors:
                break
    return findings


def _post(scenario: Scenario, id: str, context: _Processes, generation: _Processes, source: str) -> None:
    sent, chunk = scenario.sent, scenario.chunk
    generation.each(RankHost.clear)
    if not chunk:
        context.each(RankHost.fill, sent)
    if scenario.generation_first:
        generation.each(RankHost.receive, id, source, scenario.request)
    context.each(RankHost.send, id, sent, None if chunk else _AUX, streaming=bool(chunk))
    if not scenario.generation_first:
        generation.each(RankHost.receive, id, source, scenario.request)
    if chunk:
        # A chunk is written just before it is announced, and state last, so that a read that is too early shows.
        groups = scenario.sending.geometry.groups
        state = tuple((group.name, cache.role) for group in groups if group.state for cache in group.caches)
        for ready in range(chunk, sent.tokens, chunk):
            context.each(RankHost.fill, replace(sent, start=ready - chunk, stop=ready, exclude=state))
            context.each(RankHost.advance, id, ready)
        context.each(RankHost.fill, replace(sent, start=(sent.tokens - 1) // chunk * chunk))
        context.each(RankHost.advance, id, sent.tokens, _AUX)


def _collect(scenario: Scenario, id: str, context: _Processes, generation: _Processes, findings: Findings) -> None:
    received = [outcome for _, outcomes in generation.each(RankHost.finish, id) for outcome in outcomes]
    for got in sorted(received, key=lambda outcome: outcome.rank):
        if got.error or got.aux != _AUX:
            findings.errors.append(f"generation rank {got.rank}: {got.error or f'aux arrived as {got.aux}'}")
        elif (trip := scenario.request.seed) < len(scenario.routes):
            findings.reads.append(Read(trip, got.rank, got.peers, got.nbytes, got.fragments, got.planner, got.backend))
    if findings.errors:
        return
    for _, outcomes in context.each(RankHost.finish, id):
        findings.errors += [f"context rank {outcome.rank}: {outcome.error}" for outcome in outcomes if outcome.error]
    for faults in generation.each(RankHost.faults, scenario.request):
        findings.errors += [f"generation {fault}" for fault in faults]


def _require_room(scenario: Scenario) -> None:
    ranks = [(instance, rank) for instance in (scenario.sending, scenario.receiving) for rank in instance.side.ranks]
    if len(ranks) > MAX_RANKS:
        raise UsageError(f"{len(ranks)} ranks are more than the {MAX_RANKS} that one machine runs; {_TOO_LARGE}")
    if scenario.sending.device == "cpu":
        needed = sum(pool_bytes(instance.geometry, instance.side, rank, instance.tokens) for instance, rank in ranks)
        if needed > 0.8 * (free := free_host_bytes()):
            sizes = f"the pools need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
            raise UsageError(f"{sizes}; use fewer --tokens, or {_TOO_LARGE}")
