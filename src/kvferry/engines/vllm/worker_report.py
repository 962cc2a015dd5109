"""What the workers tell the scheduler after a step, beside the transfers that have ended."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):  # type: ignore[misc]
    misses: dict[str, str]
    """Why each of these loads has found its offer gone, by request id."""

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(other.misses | self.misses)
