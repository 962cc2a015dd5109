"""A worker's PageTable. One of vLLM's groups becomes up to three kinds of LayerGroup, which share its block table:

full.0                  the layers that `layout` describes; `full.0/4` if four tokens make one entry
full.0/pages            the full pages of opaque layers, each of which is one entry
full.0/last_page        their page that is only partly filled, which moves whole as state does
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from kvferry import Buffer, LayerGroup, PageTable
from kvferry.engines.vllm import kernel_blocks
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.layout import LayerDescriber, UnknownLayout
from kvferry.engines.vllm.opaque import OpaqueDescriber, OpaqueLayer


def build_table(
    groups: Sequence[KVCacheGroup], caches: Mapping[str, Any], describer: LayerDescriber, opaque: OpaqueDescriber
) -> tuple[PageTable, list[OpaqueLayer]]:
    """The table, and those of its layers that move as opaque pages."""
    layer_groups: list[LayerGroup] = []
    all_opaque_layers: list[OpaqueLayer] = []
    for group in groups:
        by_entry_size: dict[int, list[Buffer]] = defaultdict(list)
        opaque_layers = []
        for name, spec in group.specs.items():
            if getattr(opaque.modules[name], "kv_sharing_target_layer_name", None):
                continue
            reason = _why_tokens_cannot_be_found(group, spec, opaque.cp_interleave)
            if kernel_blocks.are_spread(opaque.modules[name], caches[name]):
                reason = "padding lies between its kernel's blocks; to re-shard it, try a smaller --block-size"
            if reason is None:
                try:
                    buffers = describer.buffers(name, spec, caches[name])
                except UnknownLayout as error:
                    reason = f"{error.reason}; to re-shard it, try {error.hint}" if error.hint else error.reason
                else:
                    by_entry_size[1 if group.kind == "state" else int(spec.tokens_per_state)] += buffers
                    continue
            opaque_layers.append(opaque.layer(group, name, caches[name], describer.place(name), reason))
        for tokens_per_entry, buffers in by_entry_size.items():
            name = group.name if tokens_per_entry == 1 else f"{group.name}/{tokens_per_entry}"
            layer_groups.append(_paged_group(name, buffers, group, tokens_per_entry, group.cp_sharded))
        layer_groups += _opaque_groups(group, opaque_layers)
        all_opaque_layers += opaque_layers
    return PageTable(layer_groups), all_opaque_layers


def layer_tables(table: PageTable, blocks: Mapping[str, list[int]], num_tokens: int) -> dict[str, list[int]]:
    """The block table of each LayerGroup, from those of vLLM's groups."""
    tables = {}
    for layer_group in table.groups:
        name, _, part = layer_group.name.partition("/")
        slots = blocks[name]
        if part == "last_page":
            page_size = table.layout.by_name[f"{name}/pages"].tokens_per_entry
            slots = slots[num_tokens // page_size :] or [-1]
        tables[layer_group.name] = slots
    return tables


def _why_tokens_cannot_be_found(group: KVCacheGroup, spec: Any, cp_interleave: int) -> str | None:
    """Whatever an entry holds, kvferry must know which entry of a block a token has."""
    if group.kind == "state":
        return None
    if group.kind == "ring":
        return "it is a ring buffer"
    if spec.tokens_per_state < 1:
        return "a token has several entries"
    if group.cp_sharded and (spec.tokens_per_state != 1 or spec.block_size % cp_interleave):
        return "context parallelism does not deal its entries out evenly"
    return None


def _opaque_groups(group: KVCacheGroup, layers: list[OpaqueLayer]) -> list[LayerGroup]:
    if not layers:
        return []
    if group.kind in ("state", "ring"):
        return [LayerGroup(f"{group.name}/page", [layer.buffer("page", paged=False) for layer in layers])]
    pages = [layer.buffer("pages", paged=True) for layer in layers]
    last_page = [layer.buffer("last_page", paged=False) for layer in layers]
    # Every context-parallel rank has a page of its own in each block, so that rank is one of the buffers' axes.
    return [
        _paged_group(f"{group.name}/pages", pages, group, group.block_size, cp_sharded=False),
        LayerGroup(f"{group.name}/last_page", last_page),
    ]


def _paged_group(
    name: str, buffers: list[Buffer], group: KVCacheGroup, tokens_per_entry: int, cp_sharded: bool
) -> LayerGroup:
    return LayerGroup(name, buffers, group.window, tokens_per_entry, cp_sharded, min_window=group.min_window)
