"""Many small transfers: how many a second, and what each costs with many in flight."""

import time
from collections import deque
from collections.abc import Iterator
from statistics import median

import kvferry as kf
from kvferry.tools.bench.cases import SMALL
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import RankHost, outcome_of, require_done
from kvferry.tools.synthetic.remote import remote

FEW, MANY = 100, 10_000
_BLOCK = SMALL.sender.block
# Transfer i moves block i of this request, so that one check of the whole covers them all.
_WHOLE = Request(MANY * _BLOCK)


def rate(rig: Rig) -> Iterator[Figure]:
    rig.open(SMALL, _WHOLE)
    rig.warm_up(_WHOLE)
    id = rig.new_id()
    sent = rig.sender.start(_slide, id, None)
    seconds = rig.receiver.call(_slide, id, rig.source)
    sent()
    rig.verify(_WHOLE)
    detail: dict[str, float | str] = {"bytes_each": SMALL.geometry.nbytes(_BLOCK), "in_flight": FEW}
    yield Figure("small transfers a second", MANY / seconds, "/s", at_least=12_000, detail=detail)
    few = median(_wave(rig, FEW) for _ in range(rig.settings.repeats or 21))
    rig.receiver.call(RankHost.clear)
    many = _wave(rig, MANY)
    rig.verify(_WHOLE)
    detail = {"us_each_at_100": few * 1e6, "us_each_at_10000": many * 1e6}
    yield Figure("cost at 10,000 in flight over 100", many / few, "x", at_most=2, detail=detail)


def _wave(rig: Rig, count: int) -> float:
    """Seconds a transfer. None is ready until all are posted on both sides, so all `count` are in flight at once."""
    id, began = rig.new_id(), time.perf_counter()
    for posted in rig.sender.start(_post_all, id, count, None), rig.receiver.start(_post_all, id, count, rig.source):
        posted()
    for ended in rig.sender.start(_end_all, id), rig.receiver.start(_end_all, id):
        ended()
    return (time.perf_counter() - began) / count


@remote
def _slide(station: RankHost, id: str, source: str | None) -> float:
    station.scratch["slots"] = station.only.pool.blocks(_WHOLE)["full"]
    flying: deque[kf.Transfer] = deque()
    began = time.perf_counter()
    for index in range(MANY):
        if len(flying) == FEW:
            _end(station, flying.popleft())
        flying.append(_post(station, id, index, source, streaming=False))
    for transfer in flying:
        _end(station, transfer)
    return time.perf_counter() - began


@remote
def _post_all(station: RankHost, id: str, count: int, source: str | None) -> None:
    station.transfers[id] = {index: _post(station, id, index, source, streaming=True) for index in range(count)}


@remote
def _end_all(station: RankHost, id: str) -> None:
    transfers = station.transfers.pop(id).values()
    for transfer in transfers:
        if transfer.kind == "send":
            transfer.advance(tokens=_BLOCK)
    for transfer in transfers:
        _end(station, transfer)


def _post(station: RankHost, id: str, index: int, source: str | None, streaming: bool) -> kf.Transfer:
    ferry, blocks = station.only.ferry, {"full": [station.scratch["slots"][index]]}
    if source is None:
        return ferry.send(f"{id}-{index}", blocks=blocks, tokens=_BLOCK, streaming=streaming)
    return ferry.receive(f"{id}-{index}", source=source, blocks=blocks, tokens=_BLOCK)


def _end(station: RankHost, transfer: kf.Transfer) -> None:
    if transfer.status is kf.Status.PENDING:
        transfer.wait()
        station.only.ferry.poll()
    if transfer.status is not kf.Status.DONE:
        require_done([outcome_of(0, transfer)])
