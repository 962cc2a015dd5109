"""Many small transfers: how many a second, and what each costs with many in flight."""

import time
from collections import deque
from collections.abc import Iterator
from statistics import median

import kvferry as kf
from kvferry.tools.bench.cases import SMALL
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair, is_sender
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import RankHost, outcome_of, require_done
from kvferry.tools.synthetic.remote import remote

_FEW, _MANY = 100, 10_000
_BLOCK = SMALL.sender.block


def rate(pair: ProcessPair) -> Iterator[Figure]:
    # Transfer i moves block i of this request, so that one check of the whole covers them all.
    pair.open(SMALL, Request(_MANY * _BLOCK))
    pair.warm_up()
    _, seconds = pair.call_both(_keep_few_in_flight, next(pair.ids))
    pair.verify()
    detail: dict[str, float] = {"bytes_each": SMALL.geometry.nbytes(_BLOCK), "in_flight": _FEW}
    yield Figure("small transfers a second", _MANY / seconds, "/s", at_least=12_000, detail=detail)

    few = median(_seconds_each(pair, _FEW) for _ in range(pair.settings.repeats or 21))
    pair.receiver.call(RankHost.clear)
    many = _seconds_each(pair, _MANY)
    pair.verify()
    detail = {"us_each_at_100": few * 1e6, "us_each_at_10000": many * 1e6}
    yield Figure("cost at 10,000 in flight over 100", many / few, "x", at_most=2, detail=detail)


def _seconds_each(pair: ProcessPair, count: int) -> float:
    """No transfer is ready until all are posted on both sides, so all `count` are in flight at once."""
    id = next(pair.ids)
    began = time.perf_counter()
    pair.call_both(_post_all, id, count)
    pair.call_both(_finish_all, id)
    return (time.perf_counter() - began) / count


@remote
def _keep_few_in_flight(host: RankHost, id: str) -> float:
    host.scratch["slots"] = host.only.pool.blocks(host.scratch["request"])["full"]
    in_flight: deque[kf.Transfer] = deque()
    began = time.perf_counter()
    for index in range(_MANY):
        if len(in_flight) == _FEW:
            _finish(host, in_flight.popleft())
        in_flight.append(_post(host, id, index, streaming=False))
    for transfer in in_flight:
        _finish(host, transfer)
    return time.perf_counter() - began


@remote
def _post_all(host: RankHost, id: str, count: int) -> None:
    host.transfers[id] = {index: _post(host, id, index, streaming=True) for index in range(count)}


@remote
def _finish_all(host: RankHost, id: str) -> None:
    transfers = host.transfers.pop(id).values()
    if is_sender(host):
        for transfer in transfers:
            transfer.advance(tokens=_BLOCK)
    for transfer in transfers:
        _finish(host, transfer)


def _post(host: RankHost, id: str, index: int, streaming: bool) -> kf.Transfer:
    blocks = {"full": [host.scratch["slots"][index]]}
    if is_sender(host):
        return host.only.ferry.send(f"{id}-{index}", blocks=blocks, tokens=_BLOCK, streaming=streaming)
    return host.only.ferry.receive(f"{id}-{index}", source=host.scratch["source"], blocks=blocks, tokens=_BLOCK)


def _finish(host: RankHost, transfer: kf.Transfer) -> None:
    if transfer.status is kf.Status.PENDING:
        transfer.wait()
        host.only.ferry.poll()
    if transfer.status is not kf.Status.DONE:
        require_done([outcome_of(0, transfer)])
