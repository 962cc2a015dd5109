"""What a connected Transceiver costs while nothing moves."""

import time
from collections.abc import Iterator
from pathlib import Path

from kvferry.tools.bench.cases import SMALL
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.pool import Pool, Request
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_WATCH_S = 2.0
_STAGING_MB = 4


def idle(rig: Rig) -> Iterator[Figure]:
    """Fresh processes, so that no library is loaded already, and a small ring, so that staging hardly counts."""
    if rig.source:
        rig.close()
    request, workers = Request(16), {"sender": rig.sender, "receiver": rig.receiver}
    before = [answer() for answer in [w.start(_baseline, rig.settings.device, request) for w in workers.values()]]
    rig.open(SMALL, request, staging_mb=_STAGING_MB, chunk_mb=None)
    rig.transfer(request)
    after = [answer() for answer in [worker.start(_watch) for worker in workers.values()]]
    limit = 2 if rig.settings.config.backend in ("nixl", "ucx") else 1
    for name, baseline, (share, resident) in zip(workers, before, after, strict=True):
        yield Figure(f"{name}, share of a core", 100 * share, "%", at_most=limit)
        yield Figure(f"{name}, memory added", resident - baseline, "MB", at_most=50, detail={"process_mb": resident})


@remote
def _baseline(station: RankHost, device: str, request: Request) -> float:
    """The memory of a process that has filled a pool, as an engine has before it makes a Transceiver."""
    Pool(SMALL.geometry, SMALL.sender, 0, request.tokens, device).fill(request)
    return _resident_mb()


@remote
def _watch(station: RankHost) -> tuple[float, float]:
    time.sleep(0.2)
    cpu, wall = time.process_time(), time.monotonic()
    time.sleep(_WATCH_S)
    return (time.process_time() - cpu) / (time.monotonic() - wall), _resident_mb()


def _resident_mb() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6
