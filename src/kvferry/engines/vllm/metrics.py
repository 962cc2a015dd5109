"""The workers' records of ended transfers and their snapshots, as vLLM's log and its /metrics take them."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvferry.engines.vllm import rank_metrics

_BUCKETS_S = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 60)


class KVFerryStats(KVConnectorStats):  # type: ignore[misc]
    """`data` has `records`, and `snapshots` of the library's metrics by rank."""

    def reset(self) -> None:
        self.data |= {"records": [], "snapshots": {}}

    def is_empty(self) -> bool:
        """Whether vLLM has nothing to log."""
        return not self.data["records"]

    def aggregate(self, other: "KVFerryStats") -> "KVFerryStats":
        ours, theirs = self.data, other.data
        return KVFerryStats(
            {"records": ours["records"] + theirs["records"], "snapshots": ours["snapshots"] | theirs["snapshots"]}
        )

    def reduce(self) -> dict[str, int]:
        return Counter(f"{record['kind']} {record['outcome']}" for record in self.data["records"])


class KVFerryPromMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ranks = rank_metrics.exported()
        labels, counter, histogram = self._labelnames, self._counter_cls, self._histogram_cls
        self._ended = counter("vllm:kvferry_transfers", "Transfers ended on a rank.", [*labels, "kind", "outcome"])
        self._recomputes = counter("vllm:kvferry_recomputes", "Prompts computed, not loaded.", [*labels, "cause"])
        self._turns = counter("vllm:kvferry_turns", "Prompts that came with a turn's ticket.", [*labels, "outcome"])
        self._bytes = counter("vllm:kvferry_received_bytes", "Bytes of completed loads.", [*labels, "transport"])
        self._seconds = histogram("vllm:kvferry_receive_seconds", "A rank's time to load.", labels, buckets=_BUCKETS_S)
        self._wait_seconds = histogram(
            "vllm:kvferry_receive_wait_seconds", "The part of a load spent waiting.", labels, buckets=_BUCKETS_S
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for rank, snapshot in transfer_stats_data["snapshots"].items():
            self._ranks.update(engine_idx, rank, dict(zip(self._labelnames, map(str, engine), strict=True)), snapshot)
        for record in transfer_stats_data["records"]:
            if record["kind"] in ("recompute", "turn"):
                counter = self._turns if record["kind"] == "turn" else self._recomputes
                counter.labels(*engine, record["outcome"]).inc()
                continue
            self._ended.labels(*engine, record["kind"], record["outcome"]).inc()
            if (record["kind"], record["outcome"]) == ("receive", "done"):
                self._bytes.labels(*engine, record["transport"]).inc(record["nbytes"])
                self._seconds.labels(*engine).observe(record["seconds"])
                self._wait_seconds.labels(*engine).observe(record["wait_seconds"])
