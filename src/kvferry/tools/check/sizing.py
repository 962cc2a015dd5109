"""What a deployment's transfers ask of its links. It is arithmetic on the plan: nothing is measured.

Every rank has a link of its own, at full speed in both directions. Requests are spread evenly over a side's workers and
DP groups, and each moves its whole prompt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvferry.tools.check.dry_ranks import DryRanks
from kvferry.tools.check.plan_only import plan
from kvferry.tools.check.result import Read
from kvferry.tools.check.scenario import Scenario
from kvferry.tools.synthetic.dry_plan import DryRank
from kvferry.tools.synthetic.sharding import ShardingSpec

_BYTES_PER_GBIT = 1e9 / 8
_NOTABLE_REPLICATION = 1.1
_MOST_LINES = 8


@dataclass(frozen=True)
class Link:
    side: str
    rank: int
    gbps: float | None
    load: float | None
    """The share of the link's speed that is needed."""


@dataclass(frozen=True)
class Sizing:
    """The fields are the JSON keys. One that needs `rate` or `link_gbps` is None without it."""

    basis: str
    rate: float | None
    link_gbps: float | None
    tokens: int
    bytes_per_token: float
    bytes_per_request: int
    """The cache of one request, counting each byte once."""
    wire_bytes_per_request: int
    """What crosses, counting each copy. A last block moves whole."""
    replication: float
    send_gbps: dict[int, float] | None
    receive_gbps: dict[int, float] | None
    busiest_link: Link
    wire_time_s: float | None
    max_rate: float | None
    warnings: list[str]

    def lines(self) -> Iterator[str]:
        yield f"Sizing, by arithmetic on the plan and not measured, for prompts of {self.tokens:,} tokens:"
        yield f"cache       {self.bytes_per_token:,.0f} bytes a token, {_size(self.bytes_per_request)} a request"
        yield f"on the wire {_size(self.wire_bytes_per_request)} a request, with every copy and with whole last blocks"
        if self.send_gbps is not None and self.receive_gbps is not None:
            yield from _rank_lines("send", "context", self.send_gbps)
            yield from _rank_lines("receive", "generation", self.receive_gbps)
        link = self.busiest_link
        load = "" if link.load is None else f", at {link.load:.1%} of {self.link_gbps:g} Gbit/s"
        yield f"busiest     the link of {link.side} rank {link.rank}{load}"
        if self.wire_time_s is not None and self.max_rate is not None:
            yield f"time        {self.wire_time_s * 1000:,.2f} ms on the wire, for one request on idle links"
            yield f"limit       {self.max_rate:,.2f} requests a second"


def size_links(scenario: Scenario, reads: list[Read], rate: float | None, link_gbps: float | None) -> Sizing:
    """`reads` are those that `plan` gives for the scenario. At least one of `rate` and `link_gbps` is given."""
    request = replace(scenario.request, start=0)
    if request != scenario.request:
        reads = plan(replace(scenario, request=request)).reads
    sent: dict[int, Counter[int]] = defaultdict(Counter)  # by rank, then by trip
    received: dict[int, Counter[int]] = defaultdict(Counter)
    for read in reads:
        received[read.receiver][read.trip] += read.bytes
        for sender, nbytes in read.senders.items():
            sent[sender][read.trip] += nbytes
    senders, receivers = zip(*scenario.routes, strict=True)
    mean_bytes = {
        "context": _mean_bytes(sent, senders, scenario.sending.side, scenario.num_sending_instances),
        "generation": _mean_bytes(received, receivers, scenario.receiving.side, scenario.num_receiving_instances),
    }
    links = [(side, rank) for side, ranks in mean_bytes.items() for rank in ranks]
    side, rank = max(links, key=lambda link: mean_bytes[link[0]][link[1]])
    busiest_gbit = mean_bytes[side][rank] / _BYTES_PER_GBIT
    largest_share = max((max(trips.values()) for trips in [*sent.values(), *received.values()]), default=0)

    receiving = scenario.receiving
    cache_bytes = DryRank(replace(receiving, side=ShardingSpec()), 0, request).pool.nbytes(request)
    ranks = DryRanks(receiving, "generation")
    held_bytes = sum(ranks.holding(each, request).pool.nbytes(request) for each in receivers[0])
    replication = held_bytes / cache_bytes if cache_bytes else 1.0
    load = busiest_gbit * rate / link_gbps if rate and link_gbps else None
    max_rate = link_gbps / busiest_gbit if link_gbps and busiest_gbit else None

    warnings = []
    if replication >= _NOTABLE_REPLICATION:
        topology = receiving.side.topology
        remedy = "one rank to a DP group" if topology.attention_dp else "attention DP"
        warnings.append(
            f"replication multiplies the traffic: the same {_size(cache_bytes)} move {replication:.3g} times, because "
            f"tensor parallelism over {topology.tp // topology.dp} generation ranks repeats part or all of the cache "
            f"on them; with {remedy} on generation they would move once"
        )
    if load is not None and load > 1:
        warnings.append(f"the link of {side} rank {rank} cannot carry {rate:g} requests a second, but {max_rate:.3g}")
    return Sizing(
        basis="arithmetic",
        rate=rate,
        link_gbps=link_gbps,
        tokens=request.tokens,
        bytes_per_token=cache_bytes / request.tokens,
        bytes_per_request=cache_bytes,
        wire_bytes_per_request=sum(read.bytes for read in reads if read.trip == 0),
        replication=replication,
        send_gbps=_gbps(mean_bytes["context"], rate),
        receive_gbps=_gbps(mean_bytes["generation"], rate),
        busiest_link=Link(side, rank, busiest_gbit * rate if rate else None, load),
        wire_time_s=largest_share / _BYTES_PER_GBIT / link_gbps if link_gbps else None,
        max_rate=max_rate,
        warnings=warnings,
    )


def _mean_bytes(
    moved: dict[int, Counter[int]], trips: tuple[list[int], ...], side: ShardingSpec, num_instances: int
) -> dict[int, float]:
    """For each rank, the bytes that one request to the whole deployment puts on its link, on average."""
    num_trips = Counter(rank for ranks in trips for rank in ranks)
    num_groups = num_instances * side.topology.dp
    return {rank: moved.get(rank, Counter()).total() / num_trips[rank] / num_groups for rank in side.ranks}


def _gbps(mean_bytes: dict[int, float], rate: float | None) -> dict[int, float] | None:
    if rate is None:
        return None
    return {rank: nbytes * rate / _BYTES_PER_GBIT for rank, nbytes in mean_bytes.items()}


def _rank_lines(verb: str, side: str, gbps: dict[int, float]) -> Iterator[str]:
    """A line for each figure, with the ranks that share it."""
    ranks_by_figure = defaultdict(list)
    for rank, value in gbps.items():
        ranks_by_figure[f"{value:,.3f}"].append(rank)
    for figure, ranks in list(ranks_by_figure.items())[:_MOST_LINES]:
        if len(ranks) == len(gbps):
            yield f"{verb:<12}{figure} Gbit/s on each {side} rank"
        else:
            yield f"{verb:<12}{figure} Gbit/s on {side} rank {', '.join(map(str, ranks))}"
    if len(ranks_by_figure) > _MOST_LINES:
        yield f"{verb:<12}and other figures, which --json lists"


def _size(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes} bytes"
