"""The plans between two instances, with no memory and no process."""

from dataclasses import replace

import numpy as np

from kvferry.planning import DryRun, RankInfo, TransferPlan
from kvferry.tools.synthetic.memory import NOWHERE
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.pool import Pool
from kvferry.tools.synthetic.rank_host import Instance


class DryRank:
    """One rank's description and block tables."""

    def __init__(self, instance: Instance, rank: int, request: Request, name: str = "") -> None:
        self.pool: Pool = replace(instance, device=NOWHERE).pool(rank)
        self.blocks = {group: np.array(slots, np.int64) for group, slots in self.pool.blocks(request).items()}
        self.info = RankInfo(
            self.pool.table.layout,
            model=instance.geometry.name,
            topology=instance.side.topology,
            rank=rank,
            architecture=instance.geometry.architecture,
            name=f"{name} rank {rank}".strip(),
        )


class DryPlan:
    """What one receiving rank would read. Raises PeerIncompatibleError as a handshake would."""

    def __init__(self, senders: list[DryRank], receiver: DryRank, planner: str | None = None) -> None:
        self._run = DryRun([sender.info for sender in senders], receiver.info, planner)
        self._source = {sender.info.rank: sender.blocks for sender in senders}
        self._destination = receiver.blocks
        self.planner = self._run.planner_id

    def plans(self, request: Request) -> dict[int, TransferPlan]:
        """By sending rank. The first call compiles the templates."""
        return self._run.plans(
            self._source, self._destination, request.tokens, request.start, request.stop, request.exclude
        )
