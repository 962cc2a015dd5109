"""How much of a transfer is left to wait for when it streams, layer by layer, during prefill."""

import time
from collections.abc import Iterator
from statistics import median

from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import RankHost, require_done
from kvferry.tools.synthetic.remote import remote

_PREFILL_OVER_TRANSFER = 2


def streaming(rig: Rig) -> Iterator[Figure]:
    case = CASES["same"]
    request = case.request(rig.settings.nbytes)
    rig.open(case, request)
    rig.warm_up(request)
    wholes, waits = [], []
    for _ in range(rig.settings.repeats or 7):
        wholes.append(rig.transfer(request)[0])
        rig.receiver.call(RankHost.clear)
        waits.append(_streamed(rig, request, _PREFILL_OVER_TRANSFER * median(wholes)))
    rig.verify(request)
    whole, wait = median(wholes), median(waits)
    detail: dict[str, float | str] = {"wait_ms": wait * 1e3, "unstreamed_ms": whole * 1e3}
    target = 15 if rig.settings.config.backend == "tcp" else None
    yield Figure("wait after prefill, of unstreamed", 100 * wait / whole, "%", at_most=target, detail=detail)


def _streamed(rig: Rig, request: Request, prefill_s: float) -> float:
    id = rig.new_id()
    rig.sender.call(RankHost.send, id, request, streaming=True)
    rig.receiver.call(RankHost.receive, id, rig.source, request)
    received = rig.receiver.start(RankHost.finish, id)
    prefilled = rig.sender.call(_prefill, id, prefill_s)
    ended, outcomes = received()
    require_done(outcomes)
    return ended - prefilled


@remote
def _prefill(station: RankHost, id: str, seconds: float) -> float:
    """Sleeps through each layer, as a thread does while a GPU computes. Gives the moment when the last one ended."""
    layers, began = station.only.pool.geometry.layers, time.monotonic()
    for ready in range(1, layers + 1):
        time.sleep(max(0, began + seconds * ready / layers - time.monotonic()))
        ended = time.monotonic()
        station.transfers[id][0].advance(layers=ready)
    require_done(station.finish(id)[1])
    return ended
