"""What a connected Transceiver costs while nothing moves."""

import mmap
import time
from collections.abc import Iterator
from pathlib import Path

from kvferry.tools.bench.cases import SMALL
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.pool import Pool
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_WATCH_S = 2.0
_REQUEST = Request(16)


def idle(pair: ProcessPair) -> Iterator[Figure]:
    """Uses fresh processes, in which no library is loaded yet, and a small ring, so that staging hardly counts."""
    if pair.source:
        pair.close()
    before = pair.call_both(_baseline, pair.settings.device)
    pair.open(SMALL, _REQUEST, staging_mb=4, chunk_mb=None)
    pair.transfer()
    after = pair.call_both(_watch)
    limit = 2 if pair.settings.config.backend in ("nixl", "ucx") else 1
    for name, baseline, (share, resident) in zip(("sender", "receiver"), before, after, strict=True):
        yield Figure(f"{name}, share of a core", 100 * share, "%", at_most=limit)
        yield Figure(f"{name}, memory added", resident - baseline, "MB", at_most=50, detail={"process_mb": resident})


@remote
def _baseline(host: RankHost, device: str) -> float:
    """The memory of a process that has filled a pool, as an engine has before it makes a Transceiver."""
    Pool(SMALL.geometry, SMALL.sender, 0, _REQUEST.tokens, device).fill(_REQUEST)
    return _resident_mb()


@remote
def _watch(host: RankHost) -> tuple[float, float]:
    """The share of a core that this process takes, and its resident MB."""
    time.sleep(0.2)
    cpu, wall = time.process_time(), time.monotonic()
    time.sleep(_WATCH_S)
    return (time.process_time() - cpu) / (time.monotonic() - wall), _resident_mb()


def _resident_mb() -> float:
    num_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return num_pages * mmap.PAGESIZE / 1e6
