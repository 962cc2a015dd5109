"""Converts between a transformers `DynamicCache` and tensors with kvferry's standard roles and axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kvferry.errors import UsageError

_LAYER_CLASSES = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DynamicIndexedLayer",
    "DynamicCompressedLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}


@dataclass(frozen=True)
class CacheTensor:
    """One role of one layer. `axes` starts with `token`, unless this is recurrent state."""

    layer: int
    role: str
    axes: str
    data: torch.Tensor
    window: int | None = None

    @property
    def paged(self) -> bool:
        return self.axes.startswith("token")

    @property
    def group_name(self) -> str:
        if not self.paged:
            return "state"
        return f"window{self.window}" if self.window else "full"


def unsupported_cache(config: Any, what: str) -> UsageError:
    return UsageError(
        f"the cache of {config.model_type} in transformers {transformers.__version__} is not understood: {what}. "
        "kvferry serve --engine vllm may run this model"
    )


def split_cache(cache: Any, config: Any) -> Iterator[CacheTensor]:
    """Every tensor of the cache. Raises UsageError for a class of cache or layer that is not known."""
    if type(cache) is not transformers.DynamicCache:
        raise unsupported_cache(config, f"it is a {type(cache).__name__}")
    for number, layer in enumerate(cache.layers):
        if type(layer).__name__ not in _LAYER_CLASSES or getattr(layer, "compression_tails", None):
            raise unsupported_cache(config, f"layer {number} is a {type(layer).__name__}")
        if getattr(layer, "number_of_states", 1) != 1:
            raise unsupported_cache(config, f"layer {number} has {layer.number_of_states} recurrent states")
        window = layer.sliding_window - 1 if getattr(layer, "is_sliding", False) else None
        for role, axes, data in _attention_tensors(layer, config):
            yield CacheTensor(number, role, axes, data, window)
        for role, axes, data in _state_tensors(layer, config):
            yield CacheTensor(number, role, axes, data)


def build_cache(layers: Mapping[int, Mapping[str, torch.Tensor]], num_tokens: int, config: Any) -> Any:
    """The cache after `num_tokens` tokens. `layers` holds each role in the order in which `split_cache` gave it."""
    cache = transformers.DynamicCache(config=config)
    for number, roles in layers.items():
        _restore_attention(cache.layers[number], roles, num_tokens, config)
        _restore_state(cache.layers[number], roles, num_tokens, config)
    return cache


def _attention_tensors(layer: Any, config: Any) -> Iterator[tuple[str, str, torch.Tensor]]:
    if getattr(layer, "keys", None) is None:
        return
    keys, values = layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)
    if keys.shape[1:] == (1, getattr(config, "kv_lora_rank", None)):
        yield "latent", "token dim", torch.cat([keys[:, 0], values[:, 0]], dim=1)
    else:
        yield "key", "token head dim", keys
        yield "value", "token head dim", values
    indexer = getattr(layer, "compressed_states", {}).get("indexer", getattr(layer, "indexer_keys", None))
    if indexer is not None:
        yield "indexer_k", "token dim", indexer[0]


def _restore_attention(layer: Any, roles: Mapping[str, torch.Tensor], num_tokens: int, config: Any) -> None:
    if "latent" in roles:
        keys, values = roles["latent"][:, None].tensor_split([config.kv_lora_rank], dim=2)
    elif "key" in roles:
        keys, values = roles["key"], roles["value"]
    else:
        return
    layer.update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
    if layer.is_sliding:
        layer.cumulative_length = num_tokens
    if "indexer_k" in roles and hasattr(layer, "compressed_states"):
        layer.compressed_states["indexer"] = roles["indexer_k"][None]
    elif "indexer_k" in roles:
        layer.update_indexer(roles["indexer_k"][None])


def _is_gated_delta(config: Any) -> bool:
    """Gated-delta and KDA state is [head, state, dim], after q, k and v. Mamba2's is [head, dim, state]."""
    return hasattr(config, "linear_conv_kernel_dim")


def _state_tensors(layer: Any, config: Any) -> Iterator[tuple[str, str, torch.Tensor]]:
    conv = getattr(layer, "conv_states", {}).get(0)
    ssm = getattr(layer, "recurrent_states", {}).get(0)
    if ssm is not None:
        ssm = ssm[0].mT if _is_gated_delta(config) else ssm[0]
        yield "ssm", "head dim state" if ssm.ndim == 3 else "dim state", ssm
    if conv is not None:
        conv = conv[0, :, 1:]  # the oldest input is never read again
        wide = len(conv) if ssm is None else ssm[..., 0].numel()
        narrow = (len(conv) - wide) // 2
        if _is_gated_delta(config):
            sizes = {"q": narrow, "k": narrow, "v": wide}
        else:
            sizes = {"x": wide, "b": narrow, "c": narrow}
        for name, section in zip(sizes, conv.split(list(sizes.values())), strict=True):
            if len(section):
                yield f"conv.{name}", "channel tap", section


def _restore_state(layer: Any, roles: Mapping[str, torch.Tensor], num_tokens: int, config: Any) -> None:
    if sections := [data for role, data in roles.items() if role.startswith("conv.")]:
        layer.update_conv_state(torch.nn.functional.pad(torch.cat(sections), (1, 0))[None])
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(num_tokens)
    if "ssm" in roles:
        ssm = roles["ssm"].mT if _is_gated_delta(config) else roles["ssm"]
        layer.update_recurrent_state(ssm[None].contiguous())
