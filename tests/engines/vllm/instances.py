"""Whole instances, described as the connector's workers describe them, over caches that the tests can read back.

A cell's value says whose it is: the layer, the TP shard, the token and the cell's place in that token's entry.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

import kvferry as kf
from kvferry.engines.vllm import groups as cache_groups
from kvferry.engines.vllm.description import place_rank
from kvferry.engines.vllm.layout import LayerDescriber
from kvferry.engines.vllm.opaque import OpaqueDescriber, format_facts
from kvferry.engines.vllm.page_table import build_table, layer_tables

NUM_BLOCKS, NUM_LAYERS, WIDTH = 48, 2, 8
EMPTY = -1
UNKNOWN, MLA = "HomeMadeBackend", "FlashMLABackend"


@dataclass(frozen=True)
class AttentionSpec:
    block_size: int
    num_kv_heads: int
    max_tp_shards: int | None
    tokens_per_state: int = 1
    head_size: int = WIDTH
    head_size_v: int = 0
    dtype: torch.dtype = torch.float32
    kv_quant_mode: int = 0
    num_head_slots: None = None
    state_content_bytes: None = None
    page_size_padded: int | None = None
    component_specs: tuple = ()


def group_config(manager, specs=None, block_size=4, dcp_sharded=True, host_resident=False, moves=True, **params):
    """A group as vLLM 0.35 gives it."""
    manager_config = SimpleNamespace(manager_cls=type(manager, (), {}), params=_dataclass_of(params))
    return SimpleNamespace(
        manager_config=manager_config,
        kv_cache_specs=specs or {},
        block_size=block_size,
        dcp_sharded=dcp_sharded,
        host_resident=host_resident,
        enable_kv_transfer=moves,
    )


def _dataclass_of(values):
    return dataclass(type("Params", (), {"__annotations__": dict.fromkeys(values, object)}))(**values)


def read_groups(*configs, cp_size=1):
    return cache_groups.read_groups(SimpleNamespace(kv_cache_groups=configs), cp_size)


@dataclass(frozen=True)
class Instance:
    """A model of one group. Its cache is a latent that all ranks repeat, unless `heads` shards it."""

    backend: str = UNKNOWN
    block: int = 4
    kernel_block: int | None = None
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    pcp: int = 1
    interleave: int = 1
    heads: int | None = None
    order: str = "BHNC"
    cache_dtype: str = "auto"
    version: str = "0.32.0"
    padding: int | None = None
    draft: bool = False
    manager: str = "FullAttentionManager"
    params: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)

    def ranks(self):
        """In vLLM's order of processes."""
        places = [(pp, pcp, tp) for pp in range(self.pp) for pcp in range(self.pcp) for tp in range(self.tp)]
        return [Rank(self, *place) for place in places]

    def dcp_rank(self, pcp_rank, tp_rank):
        """A group spans PCP first, then TP. From vLLM 0.34 its members count in the order of their processes."""
        places = [(pcp, tp) for tp in range(self.tp) for pcp in range(self.pcp)]
        first = places.index((pcp_rank, tp_rank)) // self.dcp * self.dcp
        group = places[first : first + self.dcp]
        return (sorted(group) if self.version >= "0.34" else group).index((pcp_rank, tp_rank))


class Rank:
    def __init__(self, instance, pp_rank, pcp_rank, tp_rank):
        self.instance = instance
        self.shard = tp_rank if instance.heads else 0
        self.dcp_size = instance.dcp if instance.params.get("dcp_sharded", True) else 1
        dcp_rank = instance.dcp_rank(pcp_rank, tp_rank)
        self.dcp_rank = dcp_rank % self.dcp_size
        parallel = SimpleNamespace(
            tensor_parallel_size=instance.tp,
            pipeline_parallel_size=instance.pp,
            prefill_context_parallel_size=instance.pcp,
            decode_context_parallel_size=instance.dcp,
            cp_kv_cache_interleave_size=instance.interleave,
        )
        self.topology, self.rank = place_rank(parallel, pp_rank, pcp_rank, tp_rank, dcp_rank)
        heads = instance.heads // instance.tp if instance.heads else 1
        max_shards = None if instance.heads else 1
        self.spec = AttentionSpec(instance.block, heads, max_shards, page_size_padded=instance.padding, **instance.spec)
        layers = [layer for layer in range(NUM_LAYERS + instance.draft) if layer % instance.pp == pp_rank]
        self.caches = {layer: self._allocate() for layer in layers}
        caches = {f"model.layers.{layer}.attn": cache for layer, cache in self.caches.items()}
        config = group_config(instance.manager, dict.fromkeys(caches, self.spec), instance.block, **instance.params)
        self.groups = read_groups(config, cp_size=instance.dcp)

        backend = type(instance.backend, (), {})
        module = SimpleNamespace(get_attn_backend=lambda: backend, kv_cache_dtype=instance.cache_dtype)
        common = {"modules": dict.fromkeys(caches, module), "num_blocks": NUM_BLOCKS}
        common |= {"tp_rank": tp_rank, "tp_size": instance.tp}
        model_config = SimpleNamespace(get_total_num_hidden_layers=lambda: NUM_LAYERS)
        opaque = OpaqueDescriber(
            **common,
            vllm_version=instance.version,
            cp_rank=self.topology.cp_rank(self.rank),
            cp_size=instance.dcp,
            cp_interleave=instance.interleave,
        )
        describer = LayerDescriber(**common, model_config=model_config)
        self.table, self.opaque_layers = build_table(self.groups, caches, describer, opaque)

    def _allocate(self):
        instance = self.instance
        kernel = instance.kernel_block or instance.block
        entries = kernel // self.spec.tokens_per_state
        sizes = {"B": NUM_BLOCKS * instance.block // kernel, "H": self.spec.num_kv_heads, "N": entries, "C": WIDTH}
        raw = torch.full([sizes[axis] for axis in instance.order], EMPTY, dtype=torch.float32)
        return raw.permute([instance.order.index(axis) for axis in "BHNC"])

    def _entries(self, block_ids, tokens):
        """For each token that this rank holds: its cells in each layer, and their values. As vLLM maps slots."""
        instance, dcp = self.instance, self.dcp_size
        kernel = instance.kernel_block or instance.block
        for token in tokens:
            index, offset = divmod(token, instance.block * dcp)
            if offset // instance.interleave % dcp != self.dcp_rank:
                continue
            offset = offset // (instance.interleave * dcp) * instance.interleave + offset % instance.interleave
            page, offset = divmod(block_ids[index] * instance.block + offset, kernel)
            for layer, cache in self.caches.items():
                cells = cache[page, :, offset // self.spec.tokens_per_state]
                first = ((layer * 8 + self.shard) * 256 + token // self.spec.tokens_per_state) * 64
                yield layer, cells, torch.arange(first, first + cells.numel()).view(cells.shape)

    def write(self, block_ids, tokens):
        for _, cells, values in self._entries(block_ids, tokens):
            cells[:] = values

    def holds(self, block_ids, tokens, layers=range(NUM_LAYERS)):
        return all((cells == values).all() for n, cells, values in self._entries(block_ids, tokens) if n in layers)

    def written_blocks(self):
        pages = [cache.reshape(NUM_BLOCKS, -1) for cache in self.caches.values()]
        return set((torch.cat(pages, 1) != EMPTY).any(1).nonzero().ravel().tolist())


class Pair(ExitStack):
    """A prefill and a decode instance, with a Transceiver for each rank."""

    def __init__(self, prefill, decode):
        super().__init__()
        self.senders, self.receivers = self._start(prefill), self._start(decode)
        self._next_id = 0

    def _start(self, instance):
        ranks = sorted(instance.ranks(), key=lambda rank: rank.rank)
        layers = [layer for rank in ranks for layer in rank.opaque_layers if not layer.place.is_draft]
        facts = format_facts({(layer.place.layer, layer.place.prefix): layer.format for layer in layers})
        for rank in ranks:
            leader = ranks[0].ferry.address if rank.rank else None
            place = {"topology": rank.topology, "rank": rank.rank, "leader": leader}
            rank.ferry = self.enter_context(kf.Transceiver(rank.table, model="m", facts=facts, **place))
        return ranks

    def move(self, num_tokens, start=0, stop=None):
        """Prefill a request and load it. Returns decode's blocks and its transfers, which have ended."""
        self._next_id += 1
        id = str(self._next_id)
        source, target = _blocks(self.senders[0], num_tokens, 2), _blocks(self.receivers[0], num_tokens, 1)
        for rank in self.senders:
            rank.write(source, range(num_tokens))
            arguments = cache_groups.send_arguments(rank.groups, [_kept(rank, source, num_tokens)], num_tokens)
            rank.ferry.send(id, **_for_rank(rank, arguments))
        loads = []
        for rank in self.receivers:
            for cache in rank.caches.values():
                cache.fill_(EMPTY)
            arguments = cache_groups.receive_arguments(rank.groups, [target], start, num_tokens, stop)
            loads.append(rank.ferry.receive(id, source=self.senders[0].ferry.address, **_for_rank(rank, arguments)))
        for load in loads:
            load.wait(60)
        return target, loads


def _blocks(rank, num_tokens, first):
    """Every other block, backwards, with one to spare."""
    return list(range(NUM_BLOCKS - first, 0, -2))[: math.ceil(num_tokens / rank.groups[0].block_size) + 1]


def _kept(rank, block_ids, num_tokens):
    """vLLM puts its null block in the place of those before the window."""
    group = rank.groups[0]
    num_dropped = max(num_tokens - (group.window or num_tokens), 0) // group.block_size
    return [0] * num_dropped + block_ids[num_dropped:]


def _for_rank(rank, arguments):
    return arguments | {"blocks": layer_tables(rank.table, arguments["blocks"], arguments["tokens"])}
