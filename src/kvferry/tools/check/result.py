"""What a check found, as JSON and as text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from kvferry.deployment.description import ROLES
from kvferry.tools.check.scenario import Scenario
from kvferry.tools.synthetic.rank_host import Instance

FORMAT = 1
_MOST_LINES = 32


@dataclass(frozen=True)
class Read:
    """What one generation rank read on one trip. `senders` maps a context rank to bytes."""

    trip: int
    receiver: int
    senders: dict[int, int]
    bytes: int
    fragments: int
    planner: str | None
    backend: str | None


@dataclass
class CheckResult:
    """The check passed if `errors` is empty. `moved` is false if the request was only planned."""

    scenario: Scenario
    moved: bool
    reads: list[Read] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        """Bytes and fragments are those of one trip, summed over its receiving ranks."""
        first = [read for read in self.reads if read.trip == 0]
        request = self.scenario.request
        return {
            "format": FORMAT,
            "ok": not self.errors,
            "plan_only": not self.moved,
            "model": self.scenario.sending.geometry.name,
            "tokens": request.tokens,
            "reused_tokens": request.start,
            "engines": dict(zip(ROLES, self.scenario.engines, strict=True)),
            "streamed": self.scenario.chunk_tokens is not None,
            "bytes_moved": sum(read.bytes for read in first),
            "fragments": sum(read.fragments for read in first),
            "backend": _joined([read.backend for read in self.reads]),
            "planner": _joined([read.planner for read in self.reads]),
            "reads": [asdict(read) for read in self.reads],
            "notices": self.scenario.notices,
            "errors": self.errors,
        }

    def lines(self) -> Iterator[str]:
        scenario, summary = self.scenario, self.summary()
        yield f"model       {summary['model']}, {scenario.sending.geometry.layers} layers"
        yield f"context     {scenario.engines[0]}: {_describe(scenario.sending)}"
        yield f"generation  {scenario.engines[1]}: {_describe(scenario.receiving)}"
        yield f"request     {_describe_request(scenario)}"
        if self.reads:
            yield f"\n{'generation rank':>15} {'bytes':>15} {'fragments':>10}  reads from context ranks"
        for read in self.reads[:_MOST_LINES]:
            senders = ", ".join(f"{rank} ({nbytes:,})" for rank, nbytes in sorted(read.senders.items()) if nbytes)
            yield f"{read.receiver:>15} {read.bytes:>15,} {read.fragments:>10,}  {senders or 'none'}"
        if len(self.reads) > _MOST_LINES:
            yield f"and {len(self.reads) - _MOST_LINES} more, which --json lists"
        if not self.errors:
            verdict = "moved, and the request verified" if self.moved else "planned, and not moved"
            yield (
                f"\nOK: {summary['bytes_moved']:,} bytes in {summary['fragments']:,} fragments {verdict}; "
                f"planner {summary['planner']}, backend {summary['backend']}"
            )


def _joined(names: list[str | None]) -> str | None:
    return ", ".join(sorted({name for name in names if name})) or None


def _describe(instance: Instance) -> str:
    side, groups = instance.side, instance.geometry.groups
    caches = dict.fromkeys(f"{cache.role} {cache.dtype}" for group in groups for cache in group.caches)
    dp = " with attention DP" if side.attention_dp else ""
    if side.attention_tp > 1:
        dp += f" in groups of {side.attention_tp}"
    return f"tp {side.tp}{dp}, pp {side.pp}, cp {side.cp}; blocks of {side.block}; {', '.join(caches)}"


def _describe_request(scenario: Scenario) -> str:
    request, num_trips = scenario.request, len(scenario.routes)
    facts = [f"{request.tokens} tokens"]
    if request.start:
        facts.append(f"the first {request.start} already cached")
    if request.stop:
        facts.append(f"the last {request.tokens - request.stop} replayed")
    if scenario.chunk_tokens:
        facts.append(f"streamed in chunks of {scenario.chunk_tokens}")
    if scenario.generation_first:
        facts.append("generation first")
    if num_trips > 1:
        facts.append(f"{num_trips} trips to reach every DP group")
    if scenario.second_hit:
        facts.append(f"then once more with the first {scenario.second_hit} already cached")
    return ", ".join(facts)
