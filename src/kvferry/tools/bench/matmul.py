"""What a transfer and a decode step cost each other on the receiver's GPU."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import RankHost, require_done
from kvferry.tools.synthetic.remote import remote

_WIDTH = 8192
_MATMULS = 300
_SETTLING = 30
_TRANSFERS = 20


def matmul(rig: Rig) -> Iterator[Figure]:
    case, chosen = CASES["same"], rig.settings.config.max_sms
    request = case.request(rig.settings.nbytes)
    for name, max_sms in ((f"cap of {chosen} SMs" if chosen else "default SM cap", chosen or None), ("no SM cap", 0)):
        rig.open(case, request, max_sms=max_sms)
        rig.warm_up(request)
        alone = median(rig.transfer(request)[0] for _ in range(5))
        rig.receiver.call(RankHost.clear)
        ids = [rig.new_id() for _ in range(_TRANSFERS)]
        for id in ids:
            rig.sender.call(RankHost.send, id, request)
        beside, matmul_alone, matmul_beside = rig.receiver.call(_contend, ids, rig.source, request)
        for id in ids:
            require_done(rig.sender.call(RankHost.finish, id)[1])
        rig.verify(request)
        for what, before, after in (("transfer", alone, beside), ("matmul", matmul_alone, matmul_beside)):
            detail: dict[str, float | str] = {"alone_ms": before * 1e3, "together_ms": after * 1e3}
            yield Figure(f"{what} slowdown, {name}", after / before, "x", detail=detail)


@remote
def _contend(station: RankHost, ids: list[str], source: str, request: Request) -> tuple[float, float, float]:
    """Seconds for a transfer beside matmuls, for a matmul alone, and for a matmul beside unbroken transfers."""
    import torch

    device = station.only.pool.storage.device
    with torch.cuda.device(device):
        # `receive` waits for the current stream, so the matmuls take another, and the current one only marks time.
        stream, operand = torch.cuda.Stream(), torch.randn(_WIDTH, _WIDTH, dtype=torch.bfloat16, device=device)
        product = torch.empty_like(operand)
        torch.cuda.synchronize()

        def mark() -> Any:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event

        def queue_matmuls() -> list[Any]:
            ends = []
            with torch.cuda.stream(stream):
                for _ in range(_MATMULS):
                    torch.mm(operand, operand, out=product)
                    ends.append(mark())
            ends[_SETTLING].synchronize()
            return ends

        ends = queue_matmuls()
        torch.cuda.synchronize()
        alone = ends[_SETTLING].elapsed_time(ends[-1]) / (_MATMULS - 1 - _SETTLING)
        ends, times = queue_matmuls(), list[float]()
        marks = [mark()]
        for id in ids:
            seconds, outcomes = station.timed_receive(id, source, request)
            require_done(outcomes)
            if not times or not ends[-1].query():
                times.append(seconds)
                marks.append(mark())
        torch.cuda.synchronize()
        clock = [ends[0].elapsed_time(end) for end in ends]
        began, ended = (min(ends[0].elapsed_time(event), clock[-1]) for event in (marks[0], marks[-1]))
    first, last = np.interp([began, ended], clock, range(_MATMULS))
    if last <= first:
        raise KVFerryError("the matmuls ended before the first transfer began")
    return median(times), alone / 1e3, float((ended - began) / (last - first)) / 1e3
