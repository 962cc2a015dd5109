"""A worker's cache and its place among the ranks, described for its Transceiver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvferry import PageTable, Topology
from kvferry.engines.names import Place
from kvferry.engines.vllm.commands import logger
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.last_token import has_window
from kvferry.engines.vllm.layout import LayerDescriber
from kvferry.engines.vllm.layout.numbering import Name
from kvferry.engines.vllm.opaque import OpaqueDescriber, PageFormat, format_facts, notice
from kvferry.engines.vllm.page_table import build_table


@dataclass(frozen=True)
class Description:
    table: PageTable
    topology: Topology
    rank: int
    facts: dict[str, Any]
    """What a peer must share for the table's bytes to mean the same. Equal on all ranks."""
    layers: dict[str, int]
    """The number of each of this rank's layers that may be streamed singly, by name."""


def place_rank(parallel_config: Any, pp_rank: int, pcp_rank: int, tp_rank: int, dcp_rank: int) -> tuple[Topology, int]:
    """vLLM's ranks in kvferry's order.

    Prefill context parallelism adds ranks that repeat the cache. Decode context parallelism adds none: it deals the
    tokens out to ranks that would repeat them, first across prefill's ranks and then across neighbouring TP ranks.
    Their order within such a group differs between versions of vLLM, so only `dcp_rank` tells it.
    """
    pcp_size = parallel_config.prefill_context_parallel_size
    cp_size = parallel_config.decode_context_parallel_size
    stage_size = parallel_config.tensor_parallel_size * pcp_size
    topology = Topology(
        tp=stage_size // cp_size,
        pp=parallel_config.pipeline_parallel_size,
        cp=cp_size,
        cp_interleave=parallel_config.cp_kv_cache_interleave_size if cp_size > 1 else None,
    )
    dcp_group = (tp_rank * pcp_size + pcp_rank) // cp_size
    return topology, pp_rank * stage_size + dcp_group * cp_size + dcp_rank


def describe(
    vllm_config: Any, model: Any, num_blocks: int, groups: list[KVCacheGroup], caches: Mapping[str, Any]
) -> Description:
    """Every worker calls it, at the same time."""
    import vllm
    from vllm.distributed.parallel_state import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    pp, pcp, tp = get_pp_group(), get_pcp_group(), get_tp_group()
    ranks = pp.rank_in_group, pcp.rank_in_group, tp.rank_in_group, get_dcp_group().rank_in_group
    topology, rank = place_rank(vllm_config.parallel_config, *ranks)
    modules = vllm_config.compilation_config.static_forward_context
    model_parts = {id(module) for module in model.modules()}
    common = {
        "modules": modules,
        "num_blocks": num_blocks,
        "tp_rank": tp.rank_in_group,
        "tp_size": tp.world_size,
        "conv_dim_first": is_conv_state_dim_first(),
    }
    describer = LayerDescriber(
        **common,
        model_config=vllm_config.model_config,
        speculative_config=vllm_config.speculative_config,
        in_model={name for name, module in modules.items() if id(module) in model_parts},
    )
    opaque = OpaqueDescriber(
        **common,
        vllm_version=vllm.__version__.partition("+")[0],
        cp_rank=topology.cp_rank(rank),
        cp_size=topology.cp,
        cp_interleave=topology.cp_interleave or 1,
        use_mla=vllm_config.model_config.use_mla,
    )
    table, opaque_layers = build_table(groups, caches, describer, opaque)

    # The two sides may split the pipeline differently, so the facts cover the layers of all stages.
    own = {(x.place.layer, x.place.prefix): x.format for x in opaque_layers if not x.place.is_draft}
    formats: dict[tuple[int, str], PageFormat] = {}
    for stage in range(pp.world_size):
        formats |= pp.broadcast_object(own, src=stage)
    facts = format_facts(formats)
    if opaque_layers and tp.rank_in_group == pcp.rank_in_group == 0:
        logger.warning("%s", notice(opaque_layers, facts))
    if rank == 0:
        warn_of_whole_windows(vllm_config, groups)
    places = {name: describer.place(name) for group in groups for name in group.specs}
    return Description(table, topology, rank, facts, layers_in_order(places))


def layers_in_order(places: Mapping[str, Place]) -> dict[str, int]:
    """An encoder's layers share their numbers with the language model's, so that none is done when the next begins."""
    if any(Name.parse(name).is_in_encoder for name in places):
        return {}
    return {name: place.layer for name, place in places.items() if not place.is_draft}


def warn_of_whole_windows(vllm_config: Any, groups: list[KVCacheGroup]) -> None:
    """A window layer in a group of full attention needs every token, since a prefix hit may end at any of them."""
    if not vllm_config.kv_transfer_config.is_kv_consumer or not has_window(vllm_config.model_config):
        return
    if vllm_config.scheduler_config.disable_hybrid_kv_cache_manager and all(group.kind == "full" for group in groups):
        logger.warning(
            "vLLM's hybrid cache manager is off, so this server also loads the tokens before each window. "
            "Prefill needs --disable-hybrid-kv-cache-manager too, or prompts longer than the window will not load"
        )
