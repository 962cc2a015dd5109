"""A planner for a made-up model whose two sides are single ranks with the same dense, token-major blocks."""

from collections.abc import Sequence

import numpy as np

import kvferry as kf
from kvferry.planning import RankInfo


class WholeBlocksPlanner(kf.TransferPlanner):
    planner_id = "example.whole_blocks"
    requirements = "architecture ExampleForCausalLM on one rank"

    @classmethod
    def supports_deployment(cls, architecture: str | None, topology: kf.Topology) -> bool:
        return architecture == "ExampleForCausalLM" and topology.size == 1

    def describe(self) -> bytes:
        index = self.local.layout.index
        return repr(
            {key: (group.name, b.form.dtype, b.form.token, b.form.axes) for key, (group, b) in index.items()}
        ).encode()

    def check_peer(self, peer: RankInfo, description: bytes) -> None:
        if description != self.describe():
            raise ValueError(f"block layout differs: {self.describe().decode()} and {description.decode()}")

    def targets(self, group: Sequence[RankInfo]) -> list[int]:
        return [0]

    def pair(
        self,
        src: RankInfo,
        dst: RankInfo,
        src_rows: Sequence[kf.LayerGroupRows],
        dst_rows: Sequence[kf.LayerGroupRows],
        token_range: tuple[int, int],
        prompt_len: int,
        dst_start_token: int,
    ) -> kf.TransferPlan:
        offered = {(rows.group.name, rows.role): rows for rows in src_rows}
        start, stop = max(token_range[0], dst_start_token), token_range[1]
        fragments = [np.empty((3, 0), np.int64)]
        for ours in dst_rows:
            theirs, block = offered.get((ours.group.name, ours.role)), ours.group.rows
            if theirs is None or start >= stop:
                continue
            end = -(-stop // block) * block if stop == prompt_len else stop
            wanted = ours.ordinals[(ours.ordinals >= start // block) & (ours.ordinals * block < end)]
            if not np.isin(wanted, theirs.ordinals).all():
                raise kf.MissingDataError("the sender lacks a wanted block")
            first, last = (np.clip(edge - wanted * block, 0, block) for edge in (start, end))
            token_bytes = np.array(ours.row_bytes)[:, None] // block
            sides = [
                rows.addresses[:, rows.ordinals.searchsorted(wanted)] + first * token_bytes for rows in (theirs, ours)
            ]
            fragments.append(np.stack([*sides, (last - first) * token_bytes]).reshape(3, -1))
        return kf.TransferPlan.from_fragments(*np.concatenate(fragments, axis=1))
