"""`--plan-only`: the planners' verdict, with no memory and no process."""

from functools import cache

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.check.result import Findings, Read
from kvferry.tools.check.scenario import Scenario
from kvferry.tools.synthetic.dry_plan import DryPlan, DryRank


def plan(scenario: Scenario) -> Findings:
    findings = Findings(scenario, moved=False)
    sender = cache(lambda rank: DryRank(scenario.sending, rank, scenario.sent, "context"))
    for trip, (request, senders, receivers) in enumerate(scenario.trips):
        for rank in receivers:
            receiver = DryRank(scenario.receiving, rank, request, "generation")
            try:
                dry = DryPlan([sender(number) for number in senders], receiver)
                plans = dry.plans(request)
            except UsageError:
                raise
            except KVFerryError as error:
                findings.errors.append(f"generation rank {rank}: {type(error).__name__}: {error}")
                return findings
            shares = {number: each.nbytes for number, each in plans.items()}
            nbytes, fragments = sum(shares.values()), sum(each.fragment_count for each in plans.values())
            backend = scenario.receiving.config.backend
            if trip < len(scenario.routes):
                findings.reads.append(Read(trip, rank, shares, nbytes, fragments, dry.planner, backend))
            if nbytes < (wanted := receiver.pool.nbytes(request)):
                findings.errors.append(f"generation rank {rank} wants {wanted} bytes, but its plans move {nbytes}")
    return findings
