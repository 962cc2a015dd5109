"""One cell's figures, under their keys in results.json."""

from typing import Any

from kvferry.tools.sweep.cell import median, percentile
from kvferry.tools.sweep.report.series import Point

Json = dict[str, Any]


def figures(point: Point) -> Json:
    cell = point.cell
    rates = [sample.rate for sample in cell.samples]
    by_rank = {rank: [sample.rate for sample in cell.samples if sample.rank == rank] for rank in cell.ranks}
    return {
        "req_len": cell.length,
        "status": cell.status,
        "selected_transport": point.transport,
        "flags": point.flags,
        "memory": cell.memory,
        **_bandwidths(rates),
        "aggregate_BW_GBps": rounded(cell.rate and cell.rate * len(by_rank)),
        "latency_ms": rounded(median(cell.latencies_ms())),
        "p90_latency_ms": rounded(percentile(cell.latencies_ms(), 90)),
        "num_gpus": len(by_rank),
        "num_samples": len(cell.samples),
        "num_rounds": len(cell.rates_by_round()),
        "error_detail": cell.reason,
        "by_rank": [{"rank": rank, **_bandwidths(of_rank)} for rank, of_rank in by_rank.items()],
    }


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def _bandwidths(rates: list[float]) -> Json:
    return {
        "per_gpu_BW_GBps": rounded(median(rates)),
        "p10_BW_GBps": rounded(percentile(rates, 10)),
        "p90_BW_GBps": rounded(percentile(rates, 90)),
    }
