"""Recurrent state. A page holds a layer's states one after another: mostly a convolution's inputs, then a matrix."""

from collections.abc import Callable, Collection
from typing import Any

from kvferry.engines.vllm.layout.layer import Layer, View


def state(layer: Layer) -> list[View]:
    kind = type(layer.module).__name__
    if kind not in _LAYOUTS or layer.spec.tp_replicated:
        raise layer.unknown(f"its state is that of {kind}, {layer.spec.shapes}")
    return _LAYOUTS[kind](layer)


def _mamba1(layer: Layer) -> list[View]:
    conv, ssm = _states(layer, 2)
    matrix = View("ssm", ssm, "block channel state", {"channel": layer.even_shard(ssm.shape[1])})
    return [*_conv_views(layer, conv, layer.module.conv_kernel_size, {"x": ssm.shape[1]}), matrix]


def _mamba2(layer: Layer) -> list[View]:
    conv, ssm = _states(layer, 2)
    inner, side = _channels(layer, conv, ssm)
    repeated = ("b", "c") if layer.module.norm.n_groups == 1 else ()
    sections = {"x": inner, "b": side, "c": side}
    return [*_conv_views(layer, conv, layer.module.conv_kernel_size, sections, repeated), _matrix_view(layer, ssm)]


def _gated_delta(layer: Layer) -> list[View]:
    return _delta_rule(layer, layer.module.conv_kernel_size)


def _kimi_delta(layer: Layer) -> list[View]:
    return _delta_rule(layer, layer.module.conv_size)


def _delta_rule(layer: Layer, kernel_size: int) -> list[View]:
    if layer.is_on_cpu:
        raise layer.unknown("the CPU's gated-delta kernels read the state in an order that its shape does not give")
    conv, ssm = _states(layer, 2)
    inner, side = _channels(layer, conv, ssm)
    return [*_conv_views(layer, conv, kernel_size, {"q": side, "k": side, "v": inner}), _matrix_view(layer, ssm)]


def _short_conv(layer: Layer) -> list[View]:
    (conv,) = _states(layer, 1)
    return _conv_views(layer, conv, layer.module.L_cache, {"x": _by_channel(layer, conv).shape[1]})


def _linear_attention(layer: Layer) -> list[View]:
    (ssm,) = _states(layer, 1)
    return [_matrix_view(layer, ssm)]


# By the layer's exact class: `mamba_type` names only its scheduling, which layers with other states share.
_LAYOUTS: dict[str, Callable[[Layer], list[View]]] = {
    "MambaMixer": _mamba1,
    "MambaMixer2": _mamba2,
    "QwenGatedDeltaNetAttention": _gated_delta,
    "OlmoHybridGatedDeltaNetAttention": _gated_delta,
    "KimiGatedDeltaNetAttention": _kimi_delta,
    "KimiK3DeltaAttention": _kimi_delta,
    "Glm5NextLinearAttention": _kimi_delta,
    "BailingMoeV3KimiDeltaAttention": _kimi_delta,
    "ShortConv": _short_conv,
    "MiniMaxText01LinearAttention": _linear_attention,
    "BailingMoELinearAttention": _linear_attention,
}


def _states(layer: Layer, count: int) -> list[Any]:
    """The views of its pages that vLLM gave the layer's kernels."""
    states = list(layer.module.kv_cache)
    if len(states) != count:
        raise layer.unknown(f"it has {len(states)} states, not {count}: {layer.spec.shapes}")
    if states[0].data_ptr() != layer.pages.data_ptr() or len(states[0]) != len(layer.pages):
        raise layer.unknown("its kernels keep their state outside its pages")
    return states


def _by_channel(layer: Layer, conv: Any) -> Any:
    """As [block, channel, tap]."""
    return conv if layer.conv_dim_first else conv.transpose(1, 2)


def _channels(layer: Layer, conv: Any, ssm: Any) -> tuple[int, int]:
    """The width of the projection that feeds the matrix's rows, and of each of the two others."""
    inner = ssm.shape[1] * ssm.shape[2]
    return inner, (_by_channel(layer, conv).shape[1] - inner) // 2


def _conv_views(
    layer: Layer, conv: Any, kernel_size: int, sections: dict[str, int], repeated: Collection[str] = ()
) -> list[View]:
    """The channels are up to three projections. Each is sharded by itself, or `repeated` on every rank."""
    # Speculation adds a tap for each draft token. Prefill writes the first taps, and a request's first step reads them.
    taps = _by_channel(layer, conv)[:, :, : kernel_size - 1]
    views = []
    for (name, width), data in zip(sections.items(), taps.split(list(sections.values()), 1), strict=True):
        shards = {} if name in repeated else {"channel": layer.even_shard(width)}
        views.append(View(f"conv.{name}", data, "block channel tap", shards))
    return views


def _matrix_view(layer: Layer, ssm: Any) -> View:
    return View("ssm", ssm, "block head dim state", {"head": layer.even_shard(ssm.shape[1])})
