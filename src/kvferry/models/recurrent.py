"""The recurrent state of one layer: Mamba, gated delta, KDA, lightning attention and short convolutions."""

from collections.abc import Iterator

from kvferry.models.attention import head_dim, heads_of_kind, hidden_size, kv_heads, query_heads
from kvferry.models.geometry import Cache
from kvferry.models.model_config import ModelConfig
from kvferry.models.rule import Layer, understands

_STATE = ("mamba_d_state", "ssm_state_size", "state_size", "mamba_state_dim")
_KERNEL = ("mamba_d_conv", "conv_kernel")
_EXPAND = ("mamba_expand", "expand")
_HEADS = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
_HEAD_DIM = ("mamba_d_head", "mamba_head_dim", "mamba_headdim")
_GROUPS = ("mamba_n_groups", "n_groups", "mamba_ngroups", "mamba_num_groups")
_MAMBA = " ".join([*_STATE, *_KERNEL, *_EXPAND, "mamba_dt_rank time_step_rank chunk_size mamba_chunk_size use_mambapy"])


def _conv(layer: Layer, kernel: int, sections: dict[str, int]) -> Iterator[Cache]:
    """A convolution's last inputs. Each section is a cache, because each is sharded on its own."""
    if kernel > 1:
        for name, width in sections.items():
            yield Cache(f"conv.{name}", (layer.number,), {"channel": width, "tap": kernel - 1}, layer.dtype, "channel")


def _ssm(layer: Layer, heads: int, dim: int, state: int) -> Cache:
    return Cache("ssm", (layer.number,), {"head": heads, "dim": dim, "state": state}, layer.ssm_dtype, "head")


def _expanded(config: ModelConfig) -> int:
    return config.size(*_EXPAND, default=2) * hidden_size(config)


@understands(f"{_MAMBA} mamba_d_inner n_mamba_heads")
def mamba1(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    inner = config.size("mamba_d_inner", default=_expanded(config))
    yield from _conv(layer, config.size(*_KERNEL), {"x": inner})
    yield Cache("ssm", (layer.number,), {"dim": inner, "state": config.size(*_STATE)}, layer.ssm_dtype, "dim")


@understands(" ".join([_MAMBA, *_HEADS, *_HEAD_DIM, *_GROUPS, "mamba_d_ssm"]))
def mamba2(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    heads, state = config.size(*_HEADS), config.size(*_STATE)
    if config.get(*_HEAD_DIM) is not None:
        dim = config.size(*_HEAD_DIM)
    else:
        dim = max(1, config.size("mamba_d_ssm", default=_expanded(config)) // heads)
    shared = config.size(*_GROUPS) * state
    yield from _conv(layer, config.size(*_KERNEL), {"x": heads * dim, "b": shared, "c": shared})
    yield _ssm(layer, heads, dim, state)


@understands("""linear_num_key_heads linear_key_head_dim linear_num_value_heads linear_value_head_dim
    linear_conv_kernel_dim linear_allow_neg_eigval linear_use_gate""")
def gated_delta(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    heads, dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    state = config.size("linear_key_head_dim")
    keys = config.size("linear_num_key_heads") * state
    yield from _conv(layer, config.size("linear_conv_kernel_dim"), {"q": keys, "k": keys, "v": heads * dim})
    yield _ssm(layer, heads, dim, state)


@understands("""linear_num_heads linear_head_dim linear_conv_kernel_dim linear_attn_config.num_heads
    linear_attn_config.head_dim linear_attn_config.short_conv_kernel_size linear_attn_config.full_attn_layers""")
def kda(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Kimi's delta attention."""
    heads = config.size("linear_attn_config.num_heads", "linear_num_heads")
    dim = config.size("linear_attn_config.head_dim", "linear_head_dim")
    kernel = config.size("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim")
    yield from _conv(layer, kernel, dict.fromkeys("qkv", heads * dim))
    yield _ssm(layer, heads, dim, dim)


@understands("block_size")
def lightning(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """MiniMax-Text-01's linear attention: a matrix for each query head."""
    yield _ssm(layer, query_heads(config), head_dim(config), head_dim(config))


@understands("conv_L_cache conv_dim conv_dim_out")
def short_conv(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """LFM2."""
    return _conv(layer, config.size("conv_L_cache"), {"x": config.size("conv_dim", default=hidden_size(config))})


@understands("conv_kernel_size sconv_kernel_size number_of_conv_states")
def inkling(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Short convolutions over the keys, the values, and the outputs of attention and of the MLP."""
    heads, dim = heads_of_kind(config, layer)
    sections = {"k": heads * dim, "v": heads * dim, "attention": hidden_size(config), "mlp": hidden_size(config)}
    return _conv(layer, config.size("conv_kernel_size", "sconv_kernel_size"), sections)


@understands("cca_time0 cca_time1")
def zaya(config: ModelConfig, layer: Layer) -> Iterator[Cache]:
    """Two convolutions in a row over the queries and keys, and the half of the values that comes a token late."""
    kernel = config.size("cca_time0", default=2) + config.size("cca_time1", default=2) - 1
    keys = kv_heads(config) * head_dim(config)
    yield from _conv(layer, kernel, {"q": query_heads(config) * head_dim(config), "k": keys})
    yield Cache("delayed_value", (layer.number,), {"channel": max(1, keys // 2)}, layer.dtype, "channel")
