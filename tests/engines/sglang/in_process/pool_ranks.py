"""A rank's pools as SGLang's own classes allocate them, written and read by SGLang's own methods.

Only the scheduler and the model around them are stand-ins.
"""

import math
from types import SimpleNamespace

import torch
from sglang.srt.configs.falcon_h1 import FalconH1Config
from sglang.srt.configs.kimi_linear import KimiLinearConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.disaggregation.base.conn import KVArgs, StateType
from sglang.srt.disaggregation.utils import setup_state_kv_args
from sglang.srt.layers.amx_utils import _init_amx_conv_state
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvferry.engines.sglang.pools import PAGED, STATE, WINDOW, Pools, allow_hnd
from tests.engines.sglang.in_process.pool_models import (
    DRAFT_PREFIX,
    ROPE,
    STATE_DIM,
    STATE_HEADS,
    STATE_SIZE,
    TAPS,
    TOKENS,
)

SIZE = 1024
WINDOW_SIZE = 768
REQUEST = SimpleNamespace(kv=SimpleNamespace(req_pool_idx=1))


def parallel(tp_rank=0, tp_size=1):
    sizes = {"tp_size": tp_size, "attn_tp_size": tp_size, "attn_cp_size": 1, "attn_dp_size": 1, "attn_dcp_size": 1}
    ranks = {"tp_rank": tp_rank, "attn_tp_rank": tp_rank, "attn_dcp_rank": 0}
    return get_parallel().override(**sizes, **ranks, dcp_enabled=False, enable_cp_tp_group_sharing=False)


def hf_config(model):
    num_layers = len(model.layers)
    if model.state == "mamba2":
        sizes = {"mamba_n_heads": STATE_HEADS, "mamba_d_head": STATE_DIM, "mamba_d_ssm": STATE_HEADS * STATE_DIM}
        return FalconH1Config(
            num_hidden_layers=num_layers, mamba_n_groups=model.groups, mamba_d_state=STATE_SIZE, **sizes
        )
    if model.state == "gdn":
        return Qwen3NextConfig(
            num_hidden_layers=num_layers,
            full_attention_interval=4,
            linear_num_key_heads=model.groups,
            linear_key_head_dim=STATE_SIZE,
            linear_num_value_heads=STATE_HEADS,
            linear_value_head_dim=STATE_DIM,
        )
    linear = {"num_heads": STATE_HEADS, "head_dim": STATE_DIM, "short_conv_kernel_size": TAPS + 1}
    kinds = {"kda_layers": [n + 1 for n in model.numbers("r")], "full_attn_layers": [n + 1 for n in model.numbers("f")]}
    return KimiLinearConfig(num_hidden_layers=num_layers, linear_attn_config=linear | kinds)


def model_runner(model, side):
    config = SimpleNamespace(
        num_hidden_layers=len(model.layers),
        get_total_num_kv_heads=lambda: model.heads,
        get_swa_num_kv_heads=lambda tp_size: max(1, model.window_heads // tp_size),
        is_hybrid_swa_compress=bool(model.window_heads),
        is_draft_model=False,
        hf_config=hf_config(model) if model.state else None,
    )
    indexer = torch.nn.Module()
    vars(indexer).update(apply_hadamard=True, fused_indexer_hadamard=False, use_dsa_indexer_fusion=not side.rotates)
    return SimpleNamespace(model_config=config, model=torch.nn.Sequential(indexer))


def share(values, axis, rank, size):
    """What a rank holds of the model's heads: an equal part, or one head that its neighbours have too."""
    total = values.shape[axis]
    return values.narrow(axis, rank // (size // total), 1) if total < size else values.chunk(size, axis)[rank]


class Cache:
    """The pool of some layers of a model, or of its drafter."""

    def __init__(self, model, side, tp_rank, layers, device, state_pool=None, size=SIZE):
        self.model, self.side, self.tp_rank, self.layers, self.device = model, side, tp_rank, layers, device
        self.dtype = getattr(torch, model.dtype)
        self.window_layers = self._own("w") if side.window_pool else []
        common = {"size": size, "page_size": side.page, "dtype": self.dtype, "device": device}
        pool_class, arguments = self._attention()
        if "w" in model.layers and side.window_pool:
            self.pool = self._window_pool(pool_class, arguments, common)
        elif model.state:
            arguments = {"head_num": 0, "head_dim": 0, "use_mla": model.attention == "mla"} | arguments
            arguments = {
                name: value for name, value in arguments.items() if name not in ("v_head_dim", "kv_cache_layout")
            }
            self.pool = memory_pool.HybridLinearKVPool(
                **common, **arguments, full_attention_layer_ids=self._own("fb"), mamba_pool=state_pool
            )
        else:
            self.pool = pool_class(
                **common, **arguments, layer_num=len(layers), start_layer=layers[0], enable_memory_saver=False
            )

    def _own(self, kinds):
        return [layer for layer in self.model.numbers(kinds) if layer in self.layers]

    def _attention(self):
        model = self.model
        if model.attention == "mha":
            heads = {"head_num": max(1, model.heads // self.side.tp), "head_dim": model.dim}
            return memory_pool.MHATokenToKVPool, heads | {
                "v_head_dim": model.value_dim,
                "kv_cache_layout": self.side.layout,
            }
        latent = {"kv_lora_rank": model.dim, "qk_rope_head_dim": ROPE}
        if model.attention == "mla":
            return memory_pool.MLATokenToKVPool, latent
        skips = [model.layers[layer] == "s" for layer in self.layers]
        indexer = {"index_head_dim": 128, "skip_topk_layers": skips, "use_fp4_indexer": model.fp4_indexer}
        return memory_pool.DSATokenToKVPool, latent | indexer | {"kv_cache_dim": model.latent_width}

    def _window_pool(self, pool_class, arguments, common):
        arguments |= {"page_size": self.side.page, "device": self.device, "enable_memory_saver": False}
        heads = {"swa_head_num": max(1, self.model.window_heads // self.side.tp)} if self.model.window_heads else {}
        return SWAKVPool(
            **common,
            size_swa=WINDOW_SIZE * common["size"] // SIZE,
            head_num=0,
            head_dim=0,
            swa_attention_layer_ids=self.window_layers,
            full_attention_layer_ids=self._own("f"),
            token_to_kv_pool_class=pool_class,
            full_kv_pool_kwargs=arguments,
            swa_kv_pool_kwargs=arguments | heads,
        )

    def write(self, layer, role, blocks, values):
        tokens, slots = self._slots(layer, blocks)
        if role.startswith("indexer"):
            return self._write_index(layer, role, slots, values)
        location = memory_pool.KVWriteLoc(slots, window_locs={SWAKVPool.WINDOW_SUB_POOL: slots})
        if role == "latent" and self.model.packed:
            # SGLang's setter quantises, and so cannot store given bytes.
            self.pool.get_key_buffer(layer).view(torch.uint8)[slots, 0] = values
        elif role == "latent":
            rows = values[tokens, None].view(self.dtype)
            self.pool.set_kv_buffer(SimpleNamespace(layer_id=layer), location, rows, rows)
        else:
            pair = {name: self._rows(layer, name, slots) for name in ("key", "value")}
            pair[role] = share(values[tokens], 1, self.tp_rank, self.side.tp).contiguous()
            keys, values = (rows.view(self.dtype) for rows in pair.values())
            self.pool.set_kv_buffer(SimpleNamespace(layer_id=layer), location, keys, values)

    def read(self, layer, role, blocks, out):
        tokens, slots = self._slots(layer, blocks)
        if role.startswith("indexer"):
            out[:] = self._read_index(layer, blocks[PAGED], slots)[role]
        elif role == "latent":
            out[tokens] = self._rows(layer, "key", slots)[:, 0]
        else:
            share(out[tokens], 1, self.tp_rank, self.side.tp)[:] = self._rows(layer, role, slots)

    def _slots(self, layer, blocks):
        """The tokens that a layer keeps, and their slots."""
        is_window = layer in self.window_layers
        first = max(0, TOKENS - self.model.window) if is_window else 0
        tokens = torch.arange(first, TOKENS, device=self.device)
        pages = torch.tensor(blocks[WINDOW if is_window else PAGED], device=self.device)
        return slice(first, TOKENS), pages[tokens // self.side.page] * self.side.page + tokens % self.side.page

    def _rows(self, layer, role, slots):
        buffer = self.pool.get_key_buffer(layer) if role == "key" else self.pool.get_value_buffer(layer)
        buffer = buffer.view(torch.uint8) if buffer.itemsize == 1 else buffer
        rows = buffer[slots // self.side.page, :, slots % self.side.page] if buffer.ndim == 4 else buffer[slots]
        return rows.contiguous()

    @property
    def _has_index_kernels(self):
        """They are Triton's, for FP8 keys. Without them, the bytes are found as those kernels find them."""
        return self.device != "cpu" and not self.model.fp4_indexer

    def _index_bytes(self, slots):
        page, token, width = slots[:, None] // 64, slots[:, None] % 64, self.model.index_width
        key = token * width + torch.arange(width, device=self.device)
        scale = 64 * width + token * 4 + torch.arange(4, device=self.device)
        return {"indexer_k": (page, key), "indexer_k_scale": (page, scale)}

    def _write_index(self, layer, role, slots, values):
        buffer, places = self.pool.get_index_k_with_scale_buffer(layer), self._index_bytes(slots)
        if self._has_index_kernels:
            keys, scales = ({name: buffer[place] for name, place in places.items()} | {role: values}).values()
            self.pool.set_index_k_scale_buffer(layer, slots, keys.view(torch.float8_e4m3fn), scales.view(torch.float32))
        else:
            buffer[places[role]] = values

    def _read_index(self, layer, pages, slots):
        if self._has_index_kernels:
            lengths, pages = (torch.tensor([x], dtype=torch.int32, device=self.device) for x in (TOKENS, pages))
            keys, scales = self.pool.get_index_k_scale_buffer(layer, lengths, pages, TOKENS, TOKENS)
            return {"indexer_k": keys.view(torch.uint8), "indexer_k_scale": scales.view(torch.uint8)}
        buffer = self.pool.get_index_k_with_scale_buffer(layer)
        return {name: buffer[place] for name, place in self._index_bytes(slots).items()}


class Rank:
    def __init__(self, model, side, rank=0, device="cpu"):
        stage, self.tp_rank = divmod(rank, side.tp)
        self.model, self.side, self.device = model, side, device
        self.layers = range(stage * len(model.layers) // side.pp, (stage + 1) * len(model.layers) // side.pp)
        self.runner, self.draft = model_runner(model, side), None
        with parallel(self.tp_rank, side.tp):
            self.requests = self._request_pool()
            self.cache = Cache(model, side, self.tp_rank, self.layers, device, self.requests.mamba_pool)
            if model.draft and stage == side.pp - 1:
                self.draft = Cache(
                    model.draft, side, self.tp_rank, range(len(model.draft.layers)), device, size=2 * SIZE
                )
            self.queue = self._queue()

    def _request_pool(self):
        common = {"size": 4, "row_width": TOKENS, "device": self.device, "enable_memory_saver": False}
        if not self.model.state:
            return memory_pool.ReqToTokenPool(**common)
        return memory_pool.HybridReqToTokenPool(
            **common,
            mamba_size=4,
            mamba_spec_state_size=4,
            cache_params=self.runner.model_config.hf_config.mamba2_cache_params,
            mamba_layer_ids=[layer for layer in self.model.numbers("rb") if layer in self.layers],
            enable_mamba_extra_buffer=False,
        )

    def _queue(self):
        """SGLang's own code lists the state types."""
        pool, draft_pool = self.cache.pool, self.draft and self.draft.pool
        has_window = isinstance(pool, SWAKVPool)
        arguments = (self.side.page, pool.dtype, self.device, pool, False)
        if has_window:
            allocator = SWATokenToKVPoolAllocator(SIZE, WINDOW_SIZE, *arguments)
        else:
            allocator = PagedTokenToKVPoolAllocator(SIZE, *arguments)
        self.allocator, self.storage = allocator, kv_storage_of(self.requests, allocator)
        self.storage.bind_window_retention(self.model.window if has_window else None, None)
        self.kv_args = KVArgs()
        allow_hnd()
        pool.get_contiguous_buf_infos()  # as a queue does
        setup_state_kv_args(self.kv_args, self.storage, window_tails=self.storage.retained_window_lengths())
        scheduler = SimpleNamespace(
            model_config=self.runner.model_config,
            tp_worker=SimpleNamespace(model_runner=self.runner),
            draft_worker=SimpleNamespace(_draft_model_runners=lambda: [model_runner(self.model.draft, self.side)]),
            spec_algorithm=SpeculativeAlgorithm.EAGLE3,
            sliding_window_size=self.model.window if has_window else None,
            req_to_token_pool=self.requests,
            token_to_kv_pool_allocator=allocator,
        )
        return SimpleNamespace(scheduler=scheduler, token_to_kv_pool=pool, draft_token_to_kv_pool=draft_pool)

    def describe(self):
        with parallel(self.tp_rank, self.side.tp):
            return Pools(self.queue, self.kv_args)

    def add_state_type(self, name):
        self.kv_args.state_types.append(StateType(name))

    def pack_for_amx(self):
        _init_amx_conv_state(self.requests.mamba_pool.mamba_cache.conv)

    def admit(self, first_page, num_cached=0):
        """Give a request its slots. Returns its true `blocks`, and the `state_indices` that SGLang would pass."""
        num_pages, page = math.ceil(TOKENS / self.side.page), self.side.page
        pages = torch.arange(first_page, first_page + num_pages).flip(0)
        blocks = {PAGED: pages.tolist(), WINDOW: (pages.flip(0) + 2).tolist(), STATE: [first_page]}
        slots = {name: (torch.tensor(blocks[name])[:, None] * page + torch.arange(page)).ravel() for name in blocks}
        self.requests.req_to_token[1] = slots[PAGED][:TOKENS]
        state_indices = []
        for state_type in self.kv_args.state_types:
            if state_type == "swa":
                self.allocator.full_to_swa_index_mapping[slots[PAGED]] = slots[WINDOW].to(self.device)
                (name,) = self.allocator.window_pool_names()
                with parallel(self.tp_rank, self.side.tp):
                    units = self.storage.resume_units(name, REQUEST, token_start=num_cached, token_boundary=TOKENS)
                state_indices.append(units.unit_ids.cpu().numpy())
            elif state_type == "mamba":
                state_indices.append([torch.tensor(first_page, dtype=torch.int32).numpy()])
            else:
                state_indices.append(pages[num_cached // page :].numpy())
        return blocks, state_indices

    def random_values(self, role, shape):
        """Whole numbers from 1 to 99, which every dtype here holds exactly, and which no fresh pool holds."""
        dtype = torch.uint8 if "indexer" in role else torch.float32 if role == "ssm" else torch.bfloat16
        return torch.randint(1, 100, tuple(shape.values()), device=self.device).to(dtype)

    def write(self, layer, role, blocks, values):
        self._access("write", layer, role, blocks, values)

    def read(self, layer, role, blocks, out):
        self._access("read", layer, role, blocks, out)

    def _access(self, method, layer, role, blocks, array):
        with parallel(self.tp_rank, self.side.tp):
            if role.startswith(DRAFT_PREFIX) and self.draft:
                getattr(self.draft, method)(
                    layer - len(self.model.layers), role.removeprefix(DRAFT_PREFIX), blocks, array
                )
            elif layer in self.layers and role.startswith(("conv.", "ssm")):
                held, part = self._state(layer, role, blocks[STATE][0]), self._state_share(role, array)
                held.copy_(part) if method == "write" else part.copy_(held)
            elif layer in self.layers:
                getattr(self.cache, method)(layer, role, blocks, array)

    def _is_repeated(self, role):
        return self.model.groups == 1 and role in ("conv.b", "conv.c")

    def _state_share(self, role, array):
        return array if self._is_repeated(role) else share(array, 0, self.tp_rank, self.side.tp)

    def _state(self, layer, role, slot):
        state = self.requests.mamba_pool.mamba2_layer_cache(self.requests.mamba_map[layer])
        if role == "ssm":
            return state.temporal[slot]
        conv = state.conv[0][slot].T if self.model.state == "kda" else state.conv[0][slot]
        channels = self.model.conv_channels
        widths = [width if self._is_repeated(name) else width // self.side.tp for name, width in channels.items()]
        return dict(zip(channels, conv.split(widths), strict=True))[role]
