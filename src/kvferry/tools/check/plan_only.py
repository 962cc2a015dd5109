"""`--plan-only`: the planners' verdict, with no memory and no process."""

from dataclasses import replace

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.check.dry_ranks import DryRanks
from kvferry.tools.check.result import CheckResult, Read
from kvferry.tools.check.scenario import Scenario
from kvferry.tools.synthetic.dry_plan import DryPlan


def plan(scenario: Scenario) -> CheckResult:
    """Plans every trip. It stops at the first pair of ranks that refuse each other."""
    result = CheckResult(scenario, moved=False)
    sending, receiving = DryRanks(scenario.sending, "context"), DryRanks(scenario.receiving, "generation")
    routes = scenario.routes
    backend = scenario.receiving.config.backend
    for trip, (request, senders, receivers) in enumerate(scenario.trips):
        first_trip = [read for read in result.reads if read.trip == 0]
        if 0 < trip < len(routes) and all(str(read.planner).startswith("kvferry.") for read in first_trip):
            result.reads += _repeated(first_trip, trip, routes)
            continue
        sources = [sending.holding(rank, scenario.sent) for rank in senders]
        for rank in receivers:
            receiver = receiving.holding(rank, request)
            try:
                dry = DryPlan(sources, receiver)
                plans = dry.plans(request)
            except UsageError:
                raise
            except KVFerryError as error:
                result.errors.append(f"generation rank {rank}: {type(error).__name__}: {error}")
                return result
            shares = {number: each.nbytes for number, each in plans.items()}
            nbytes = sum(shares.values())
            num_fragments = sum(each.fragment_count for each in plans.values())
            if trip < len(routes):
                result.reads.append(Read(trip, rank, shares, nbytes, num_fragments, dry.planner, backend))
            wanted = receiver.pool.nbytes(request)
            if nbytes < wanted:
                result.errors.append(f"generation rank {rank} wants {wanted} bytes, but its plans move {nbytes}")
    return result


def _repeated(first_trip: list[Read], trip: int, routes: list[tuple[list[int], list[int]]]) -> list[Read]:
    """The first trip's reads, between the DP groups of another trip. kvferry's own planners treat all groups alike."""
    senders = dict(zip(routes[0][0], routes[trip][0], strict=True))
    reads = []
    for read, receiver in zip(first_trip, routes[trip][1], strict=True):
        shares = {senders[rank]: nbytes for rank, nbytes in read.senders.items()}
        reads.append(replace(read, trip=trip, receiver=receiver, senders=shares))
    return reads
