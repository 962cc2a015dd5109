"""How much transfers and matmuls slow each other on the receiver's GPU."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.tools.bench.cases import SAME
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair, finish
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import RankHost, require_done
from kvferry.tools.synthetic.remote import remote

_WIDTH = 8192
_NUM_MATMULS = 300
_NUM_WARM_UP = 30
_NUM_TRANSFERS = 20


def matmul(pair: ProcessPair) -> Iterator[Figure]:
    chosen = pair.settings.config.max_sms or None
    capped = f"cap of {chosen} SMs" if chosen else "default SM cap"
    for name, max_sms in ((capped, chosen), ("no SM cap", 0)):
        pair.open(SAME, SAME.request(pair.settings.nbytes), max_sms=max_sms)
        pair.warm_up()
        alone = median(pair.transfer() for _ in range(5))
        pair.receiver.call(RankHost.clear)
        ids = [pair.post_send() for _ in range(_NUM_TRANSFERS)]
        beside, matmul_alone, matmul_beside = pair.receiver.call(_time_together, ids, pair.source, pair.request)
        pair.sender.call(finish, ids)
        pair.verify()
        for what, before, after in (("transfer", alone, beside), ("matmul", matmul_alone, matmul_beside)):
            detail = {"alone_ms": before * 1e3, "together_ms": after * 1e3}
            yield Figure(f"{what} slowdown, {name}", after / before, "x", detail=detail)


@remote
def _time_together(host: RankHost, ids: list[str], source: str, request: Request) -> tuple[float, float, float]:
    """Seconds for a transfer beside matmuls, for a matmul alone, and for a matmul beside unbroken transfers."""
    import torch

    device = host.only.pool.storage.device
    with torch.cuda.device(device):
        # `receive` waits for the current stream, so the matmuls take another, and the current one only marks time.
        stream = torch.cuda.Stream()
        operand = torch.randn(_WIDTH, _WIDTH, dtype=torch.bfloat16, device=device)
        product = torch.empty_like(operand)
        torch.cuda.synchronize()

        def mark() -> Any:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event

        def queue_matmuls() -> list[Any]:
            ends = []
            with torch.cuda.stream(stream):
                for _ in range(_NUM_MATMULS):
                    torch.mm(operand, operand, out=product)
                    ends.append(mark())
            ends[_NUM_WARM_UP].synchronize()
            return ends

        ends = queue_matmuls()
        torch.cuda.synchronize()
        alone = ends[_NUM_WARM_UP].elapsed_time(ends[-1]) / (_NUM_MATMULS - 1 - _NUM_WARM_UP)
        ends = queue_matmuls()
        times: list[float] = []
        marks = [mark()]
        for id in ids:
            seconds, outcomes = host.timed_receive(id, source, request)
            require_done(outcomes)
            if not times or not ends[-1].query():
                times.append(seconds)
                marks.append(mark())
        torch.cuda.synchronize()
        clock = [ends[0].elapsed_time(end) for end in ends]
        began, ended = (min(ends[0].elapsed_time(event), clock[-1]) for event in (marks[0], marks[-1]))
    first, last = np.interp([began, ended], clock, range(_NUM_MATMULS))
    if last <= first:
        raise KVFerryError("the matmuls ended before the first transfer began")
    return median(times), alone / 1e3, float((ended - began) / (last - first)) / 1e3
