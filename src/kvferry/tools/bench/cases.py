"""The pairs of layouts that bandwidth is measured between, and which of them the flags choose."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvferry.errors import UsageError
from kvferry.models.geometry import Cache, CacheGroup, Geometry, plain_geometry
from kvferry.models.resolve import load_geometry
from kvferry.tools.synthetic.dry_plan import DryRank
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance
from kvferry.tools.synthetic.sharding import ShardingSpec

_MIB = 2**20
_MAX_TOKENS = 2**30
LLAMA = load_geometry("llama-3.1-8b")
DEEPSEEK = load_geometry("deepseek-v3")


def _packed(role: str, layers: range, nbytes: int) -> Cache:
    return Cache(role, tuple(layers), {"dim": nbytes}, "uint8")


# DeepSeek-V4-Pro in FP8, with the sizes of the kv-dsv4 workload in SemiAnalysis's CollectiveX benchmark.
_SPARSE_LAYERS, _HEAVILY_COMPRESSED_LAYERS = range(1, 61, 2), range(0, 61, 2)
DEEPSEEK_V4 = Geometry(
    "deepseek-v4-pro",
    layers=61,
    groups=(
        CacheGroup("window128", (_packed("latent", range(61), 576),), window=128),
        CacheGroup(
            "compressed4",
            (_packed("compressed", _SPARSE_LAYERS, 576), _packed("indexer_k", _SPARSE_LAYERS, 132)),
            tokens_per_entry=4,
        ),
        CacheGroup("compressed128", (_packed("compressed", _HEAVILY_COMPRESSED_LAYERS, 576),), tokens_per_entry=128),
    ),
)


@dataclass(frozen=True)
class Case:
    geometry: Geometry
    sender: ShardingSpec
    receiver: ShardingSpec
    num_tokens: int | None = None
    """The length of the case's request, if that is fixed."""
    has_bounds: bool = True
    """Whether the rows' `at_least` bounds were set for this case."""

    def request(self, nbytes: int) -> Request:
        """The request of fixed length, or else the shortest one of whole blocks that is nearest to `nbytes`."""
        if self.num_tokens:
            return Request(self.num_tokens)
        block = max(self.sender.block, self.receiver.block)
        lengths = range(block, _MAX_TOKENS + 1, block)
        reachable = min(nbytes, self.geometry.nbytes(lengths[-1]))
        above = bisect_left(lengths, reachable, key=self.geometry.nbytes)
        neighbours = lengths[max(0, above - 1)], lengths[above]
        return Request(min(neighbours, key=lambda length: abs(self.geometry.nbytes(length) - nbytes)))

    def dry_ranks(self, request: Request) -> tuple[list[DryRank], DryRank]:
        """The sending ranks that hold the request, and receiving rank 0, for planning alone."""
        sending = Instance(self.geometry, self.sender, request.tokens)
        senders = [DryRank(sending, rank, request) for rank in self.sender.holders()]
        return senders, DryRank(Instance(self.geometry, self.receiver, request.tokens, salt=1), 0, request)


SAME = Case(LLAMA, ShardingSpec(), ShardingSpec())
_LAYOUT_CASES = {
    "same": SAME,
    "tp2-tp1-hnd": Case(LLAMA, ShardingSpec(tp=2), ShardingSpec()),
    "tp8-tp1-nhd": Case(LLAMA, ShardingSpec(tp=8, layout="NHD"), ShardingSpec(layout="NHD")),
    "hnd-nhd": Case(LLAMA, ShardingSpec(), ShardingSpec(layout="NHD")),
    "block16-64": Case(LLAMA, ShardingSpec(), ShardingSpec(block=64)),
}
"""The cases that can run with another model."""
_V4_SIDE = ShardingSpec(block=64)
CASES = {
    **_LAYOUT_CASES,
    "mla": Case(DEEPSEEK, ShardingSpec(), ShardingSpec()),
    "dsv4-8k": Case(DEEPSEEK_V4, _V4_SIDE, _V4_SIDE, num_tokens=8192, has_bounds=False),
    "dsv4-128k": Case(DEEPSEEK_V4, _V4_SIDE, _V4_SIDE, num_tokens=131072, has_bounds=False),
}
SMALL = Case(plain_geometry("small", layers=4, heads=2, dim=32), ShardingSpec(), ShardingSpec())
"""A block is 16 KiB, so that the protocol costs more than the copy."""


def choose_cases(names: Sequence[str], size_mb: int | None) -> dict[str, Case]:
    """The named cases. Without names, all that can have the size. Raises UsageError."""
    for name in names:
        if _case_named(name).num_tokens and size_mb:
            raise UsageError(f"the case {name} always has {CASES[name].num_tokens:,} tokens: leave --size-mb out")
    return {name: CASES[name] for name in names or CASES if not (size_mb and CASES[name].num_tokens)}


def choose_model_cases(
    geometry: Geometry, names: Sequence[str], size_mb: int | None, tell: Callable[[str], None]
) -> dict[str, Case]:
    """The named cases with this model's cache. Raises UsageError if one cannot have it.

    Without names, all that can have it. `tell` is given the reason for each of the others.
    """
    _check_size(geometry, size_mb, tell)
    cases = {}
    for name in names or _LAYOUT_CASES:
        case = replace(_case_named(name), geometry=geometry, has_bounds=False)
        if name not in _LAYOUT_CASES:
            raise UsageError(f"the case {name} has a model of its own; --model goes with {', '.join(_LAYOUT_CASES)}")
        reason = _why_unfit(case)
        if reason is None:
            cases[name] = case
        elif names:
            raise UsageError(f"the case {name} cannot run with {geometry.name}: {reason}")
        else:
            tell(f"the case {name} is left out: {reason}")
    return cases


def _case_named(name: str) -> Case:
    if name not in CASES:
        raise UsageError(f"there is no case {name!r}; choose from {', '.join(CASES)}")
    return CASES[name]


def _check_size(geometry: Geometry, size_mb: int | None, tell: Callable[[str], None]) -> None:
    """A recurrent state has a least size, and a cache of only windows and states has a greatest."""
    least_mb, most_mb = geometry.nbytes(0) / _MIB, geometry.nbytes(_MAX_TOKENS) / _MIB
    if size_mb and size_mb < least_mb:
        raise UsageError(f"--size-mb {size_mb} is too small: the state of {geometry.name} takes {least_mb:.4g} MiB")
    if all(group.window or group.state for group in geometry.groups):
        limit = f"no request of {geometry.name} holds more than {most_mb:.4g} MiB"
        if size_mb and size_mb > most_mb:
            raise UsageError(f"--size-mb {size_mb} is too large: {limit}")
        tell(limit)


def _why_unfit(case: Case) -> str | None:
    """Why the model's cache cannot differ between the two sides in the way that the case is there to measure."""
    groups, tp = case.geometry.groups, case.sender.tp
    splits = {(cache.split, cache.axes[cache.split]) for group in groups for cache in group.caches if cache.split}
    paged = [cache for group in groups if not group.state for cache in group.caches]
    if tp > 1 and all(size == 1 for _, size in splits):
        return "tensor parallelism does not divide this model's cache"
    for axis, size in sorted(splits):
        if size % tp and tp % size:
            return f"{tp} ranks cannot share {size} {axis}s evenly"
    if case.sender.layout != case.receiver.layout and all(cache.axes.get("head", 1) == 1 for cache in paged):
        return "this model's pages do not have several heads, so HND and NHD are the same"
    if case.sender.block != case.receiver.block and not paged:
        return "this model's cache has no blocks of tokens"
    return None
