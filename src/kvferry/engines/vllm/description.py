"""A worker's cache, described for its Transceiver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm.distributed.parallel_state import get_pp_group, get_tp_group

from kvferry import PageTable, Topology
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.layout import PageTableBuilder


@dataclass(frozen=True)
class Description:
    table: PageTable
    topology: Topology
    rank: int
    facts: dict[str, Any]
    """What a peer must share for the table's bytes to mean the same. Equal on all ranks."""


def describe(vllm_config: Any, num_blocks: int, groups: list[KVCacheGroup], caches: Mapping[str, Any]) -> Description:
    """Every worker calls it, at the same time."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    tp, pp = get_tp_group(), get_pp_group()
    builder = PageTableBuilder(
        modules=vllm_config.compilation_config.static_forward_context,
        model_config=vllm_config.model_config,
        num_blocks=num_blocks,
        tp_rank=tp.rank_in_group,
        tp_size=tp.world_size,
        conv_dim_first=is_conv_state_dim_first(),
    )
    topology = Topology(tp=tp.world_size, pp=pp.world_size)
    rank = pp.rank_in_group * tp.world_size + tp.rank_in_group
    return Description(builder.build(groups, caches), topology, rank, {})
