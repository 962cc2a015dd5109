"""Recurrent state. A page holds a layer's states one after another: mostly a convolution's inputs, then a matrix."""

from collections.abc import Callable
from typing import Any

from kvferry.engines.names import View, conv_views, delta_rule_views, mamba2_views, matrix_view
from kvferry.engines.vllm.layout.layer import Layer


def state(layer: Layer) -> list[View]:
    kind = type(layer.module).__name__
    if kind not in _LAYOUTS or layer.spec.tp_replicated:
        raise layer.unknown(f"its state is that of {kind}, {layer.spec.shapes}")
    return _LAYOUTS[kind](layer)


def _mamba1(layer: Layer) -> list[View]:
    conv, ssm = _states(layer, 2)
    matrix = View("ssm", ssm, "block channel state", {"channel": layer.tp.even_shard(ssm.shape[1])})
    return [*conv_views(_taps(layer, conv, layer.module.conv_kernel_size), {"x": ssm.shape[1]}, layer.tp), matrix]


def _mamba2(layer: Layer) -> list[View]:
    conv, ssm = _states(layer, 2)
    return mamba2_views(_taps(layer, conv, layer.module.conv_kernel_size), ssm, layer.tp, layer.module.norm.n_groups)


def _gated_delta(layer: Layer) -> list[View]:
    return _delta_rule(layer, layer.module.conv_kernel_size)


def _kimi_delta(layer: Layer) -> list[View]:
    return _delta_rule(layer, layer.module.conv_size)


def _delta_rule(layer: Layer, kernel_size: int) -> list[View]:
    if layer.is_on_cpu:
        raise layer.unknown("the CPU's gated-delta kernels read the state in an order that its shape does not give")
    conv, ssm = _states(layer, 2)
    return delta_rule_views(_taps(layer, conv, kernel_size), ssm, layer.tp)


def _short_conv(layer: Layer) -> list[View]:
    (conv,) = _states(layer, 1)
    taps = _taps(layer, conv, layer.module.L_cache)
    return conv_views(taps, {"x": taps.shape[1]}, layer.tp)


def _linear_attention(layer: Layer) -> list[View]:
    (ssm,) = _states(layer, 1)
    return [matrix_view(ssm, layer.tp)]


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


def _taps(layer: Layer, conv: Any, kernel_size: int) -> Any:
    """As [block, channel, tap]."""
    by_channel = conv if layer.conv_dim_first else conv.transpose(1, 2)
    # Speculation adds a tap for each draft token. Prefill writes the first taps, and a request's first step reads them.
    return by_channel[:, :, : kernel_size - 1]
