"""What the workers tell the scheduler after a step, beside the transfers that have ended."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

from kvferry.engines.vllm.commands import SideEnd
from kvferry.engines.vllm.misses import Miss


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):  # type: ignore[misc]
    misses: dict[str, Miss]
    """Of each load that has found its offer gone, by request id."""
    side_ends: list[SideEnd]

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(other.misses | self.misses, self.side_ends + other.side_ends)
