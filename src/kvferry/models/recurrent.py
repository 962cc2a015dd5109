"""Recurrent state: Mamba2, gated delta and KDA."""

from kvferry.models.geometry import Cache
from kvferry.models.model_config import ModelConfig


def recurrent_caches(config: ModelConfig, layers: tuple[int, ...], dtype: str, ssm_dtype: str) -> tuple[Cache, ...]:
    """The convolution's last inputs, a cache for each section because each is sharded on its own, and the state."""
    if config.get("linear_num_value_heads"):
        heads, dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
        state = config.size("linear_key_head_dim")
        keys = config.size("linear_num_key_heads") * state
        sections = {"q": keys, "k": keys, "v": heads * dim}
    elif config.get("linear_attn_config", "linear_num_heads"):
        heads = config.size("linear_attn_config.num_heads", "linear_num_heads")
        dim = state = config.size("linear_attn_config.head_dim", "linear_head_dim")
        sections = dict.fromkeys("qkv", heads * dim)
    elif config.get("mamba_n_heads", "mamba_num_heads", "num_heads"):
        heads = config.size("mamba_n_heads", "mamba_num_heads", "num_heads")
        dim, state = _mamba_head_dim(config, heads), config.size("mamba_d_state", "ssm_state_size", "state_size")
        groups = config.size("mamba_n_groups", "n_groups")
        sections = {"x": heads * dim, "b": groups * state, "c": groups * state}
    else:
        raise config.error(f"has recurrent layers that are not Mamba2, gated delta or KDA ({config.model_type})")
    kernel = config.size(
        "conv_kernel", "mamba_d_conv", "linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"
    )
    conv = [
        Cache(f"conv.{name}", layers, {"channel": width, "tap": kernel - 1}, dtype, "channel")
        for name, width in sections.items()
        if kernel > 1
    ]
    return *conv, Cache("ssm", layers, {"head": heads, "dim": dim, "state": state}, ssm_dtype, "head")


def _mamba_head_dim(config: ModelConfig, heads: int) -> int:
    named = ("head_dim",) if config.model_type == "mamba2" else ("mamba_d_head", "mamba_head_dim")
    if config.get(*named):
        return config.size(*named)
    inner = config.size("mamba_d_ssm", default=config.size("mamba_expand", default=2) * config.size("hidden_size"))
    return max(1, inner // heads)
