"""Which of kvferry's backends is compared with which library, on which cases."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from kvferry.backends.nixl.agent import package
from kvferry.errors import KVFerryError
from kvferry.tools.bench.cases import Case
from kvferry.tools.bench.compare.fragments import Result, load_fragments, median_seconds
from kvferry.tools.bench.compare.mooncake import import_mooncake, mooncake
from kvferry.tools.bench.compare.namespace import isolate
from kvferry.tools.bench.compare.nixl_direct import nixl_direct
from kvferry.tools.bench.compare.nixl_gather import nixl_gather
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import MIB, ProcessPair
from kvferry.tools.synthetic.sharding import ShardingSpec

log = logging.getLogger("kvferry")
KIB = 1024
_LARGE_BLOCKS = (512, 2048, 8192)
"""The case `same` also runs with these block sizes, which give Llama fragments of 1, 4 and 16 MiB."""


def compare(pair: ProcessPair) -> Iterator[Figure]:
    """Each figure is kvferry's rate over that of another library."""
    package()  # raises if NIXL is not installed
    default_mb = 1024 if pair.settings.on_gpu else 256
    size_mb = pair.settings.size_mb or default_mb
    for name, case in pair.settings.cases.items():
        has_bounds = case.has_bounds and size_mb == default_mb
        for figure in _figures_of(pair, name, case, size_mb * MIB):
            yield figure if has_bounds else replace(figure, at_least=None)


def _figures_of(pair: ProcessPair, name: str, case: Case, nbytes: int) -> Iterator[Figure]:
    yield from _against_nixl(pair, name, case, nbytes)
    if name != "same":
        return
    for block in _LARGE_BLOCKS:
        if block <= case.request(nbytes).tokens:
            large = replace(case, sender=ShardingSpec(block=block), receiver=ShardingSpec(block=block))
            yield from _against_nixl(pair, f"block{block}", large, nbytes)
    if not pair.settings.on_gpu:
        yield from _over_tcp(pair, case, nbytes)


def _against_nixl(pair: ProcessPair, name: str, case: Case, nbytes: int) -> Iterator[Figure]:
    on_gpu = pair.settings.on_gpu
    (total_bytes, fragment_bytes), _ = pair.call_both(load_fragments, case, case.request(nbytes))
    ratio = partial(_ratio, name, total_bytes, fragment_bytes)
    mapped = _kvferry(pair, case, nbytes, "cuda_ipc" if on_gpu else "shm")
    staged = _kvferry(pair, case, nbytes, "nixl")
    stock = nixl_direct(pair)
    min_mapped, min_staged = _min_ratios(on_gpu, fragment_bytes)
    yield ratio(mapped, stock, min_mapped)
    yield ratio(staged, stock, min_staged)
    if find_spec("torch"):
        yield ratio(staged, nixl_gather(pair), 1.2 if on_gpu else None)
    else:
        log.warning("gather + NIXL + scatter is left out: pip install torch")
    if fragment_bytes >= 32 * KIB:
        direct = _kvferry(pair, case, nbytes, "nixl", direct=True)
        yield ratio(direct, staged, None)
        yield ratio(direct, stock, 0.9 if fragment_bytes >= 4 * MIB else None)


def _over_tcp(pair: ProcessPair, case: Case, nbytes: int) -> Iterator[Figure]:
    try:
        isolate(pair)
        why_no_mooncake = pair.sender.call(import_mooncake) or pair.receiver.call(import_mooncake)
    except KVFerryError as error:
        pair.close()
        why_no_mooncake = str(error)
    (total_bytes, fragment_bytes), _ = pair.call_both(load_fragments, case, case.request(nbytes))
    ratio = partial(_ratio, "same", total_bytes, fragment_bytes)
    tcp = _kvferry(pair, case, nbytes, "tcp")
    yield ratio(tcp, nixl_direct(pair, tcp=True), 2)
    if why_no_mooncake:
        log.warning("Mooncake is left out: %s", why_no_mooncake)
    else:
        yield ratio(tcp, mooncake(pair), 2)
    pair.close()


def _kvferry(pair: ProcessPair, case: Case, nbytes: int, backend: str, direct: bool = False) -> Result:
    """Timed from `receive` to DONE, so with planning and all messages. The pools stay open for the other libraries."""
    pair.open(case, case.request(nbytes), backend=backend, direct=direct)
    pair.transfer()
    seconds = median_seconds(pair, pair.transfer)
    return Result(f"{backend} with direct" if direct else backend, seconds, pair.outcome.transport)


def _min_ratios(on_gpu: bool, fragment_bytes: int) -> tuple[float, float | None]:
    """`at_least` against NIXL direct: for `shm` or `cuda_ipc`, and for `nixl`."""
    if on_gpu:
        return (50, 5) if fragment_bytes <= 32 * KIB else (1.3, None)
    if fragment_bytes <= 256:
        return 10, 20
    return (10, 3) if fragment_bytes <= 4 * KIB else (2, None)


def _ratio(case: str, nbytes: int, fragment_bytes: int, ours: Result, other: Result, at_least: float | None) -> Figure:
    detail = {
        "fragment_bytes": fragment_bytes,
        "gb_s": nbytes / ours.seconds / 1e9,
        "peer_gb_s": nbytes / other.seconds / 1e9,
        "via": ours.settings,
        "peer_settings": other.settings,
    }
    return Figure(f"{case}, {ours.name} / {other.name}", other.seconds / ours.seconds, "x", at_least, detail=detail)
