"""Starts every rank of both sides, moves the request, and verifies it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from kvferry.errors import UsageError
from kvferry.tools.check.result import CheckResult, Read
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
        self._instance = instance
        num_processes = min(len(instance.side.ranks), _PROCESSES)
        self._workers = [stack.enter_context(Worker(name)) for _ in range(num_processes)]

    def open(self) -> str:
        """Starts every rank, and returns the leader's address."""
        ranks, step = self._instance.side.ranks, len(self._workers)
        leader = self._workers[0].call(RankHost.open, self._instance, list(ranks[::step]))
        pending = [
            self._workers[index].start(RankHost.open, self._instance, list(ranks[index::step]), leader)
            for index in range(1, step)
        ]
        for wait in pending:
            wait()
        return leader

    def each(self, function: Callable[Concatenate[RankHost, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Calls a function in all processes at once."""
        pending = [worker.start(function, *args, **kwargs) for worker in self._workers]
        return [wait() for wait in pending]


def transfer_and_verify(scenario: Scenario) -> CheckResult:
    """Makes every trip, up to the first that fails. Raises UsageError if this machine cannot hold the ranks."""
    sides = (scenario.sending, scenario.receiving)
    if any(side.device == "cpu" and side.config.backend == "cuda_ipc" for side in sides):
        raise UsageError("backend cuda_ipc needs the pools on a GPU: add --device cuda, or pass --backend shm")
    _require_room(scenario)
    result = CheckResult(scenario, moved=True)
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
            _collect(trip_scenario, f"check-{trip}", context, generation, result)
            if result.errors:
                break
    return result


def _post(scenario: Scenario, id: str, context: _Processes, generation: _Processes, source: str) -> None:
    sent, chunk = scenario.sent, scenario.chunk_tokens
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


def _collect(scenario: Scenario, id: str, context: _Processes, generation: _Processes, result: CheckResult) -> None:
    trip = scenario.request.seed
    received = [outcome for _, outcomes in generation.each(RankHost.finish, id) for outcome in outcomes]
    for got in sorted(received, key=lambda outcome: outcome.rank):
        if got.error:
            result.errors.append(f"generation rank {got.rank}: {got.error}")
        elif got.aux != _AUX:
            result.errors.append(f"generation rank {got.rank}: aux arrived as {got.aux}")
        elif trip < len(scenario.routes):
            result.reads.append(Read(trip, got.rank, got.peers, got.nbytes, got.fragments, got.planner, got.backend))
    if result.errors:
        return
    for _, outcomes in context.each(RankHost.finish, id):
        result.errors += [f"context rank {outcome.rank}: {outcome.error}" for outcome in outcomes if outcome.error]
    for faults in generation.each(RankHost.faults, scenario.request):
        result.errors += [f"generation {fault}" for fault in faults]


def _require_room(scenario: Scenario) -> None:
    ranks = [(instance, rank) for instance in (scenario.sending, scenario.receiving) for rank in instance.side.ranks]
    if len(ranks) > MAX_RANKS:
        raise UsageError(f"{len(ranks)} ranks are more than the {MAX_RANKS} that one machine runs; {_TOO_LARGE}")
    if scenario.sending.device == "cpu":
        needed = sum(pool_bytes(instance.geometry, instance.side, rank, instance.tokens) for instance, rank in ranks)
        free = free_host_bytes()
        if needed > 0.8 * free:
            sizes = f"the pools need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"
            raise UsageError(f"{sizes}; use fewer --tokens, or {_TOO_LARGE}")
