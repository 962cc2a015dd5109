"""The model families whose cache is known. To add one, add a line to _TABLE.

Most need only their `model_type` there. A new kind of cache also needs a rule in attention.py or recurrent.py, and a
new way to say which layer is which needs one in patterns.py.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvferry.models import attention, patterns, recurrent
from kvferry.models.model_config import ModelConfig
from kvferry.models.patterns import HYBRID, always, full_every, listed, numbered
from kvferry.models.rule import CacheRule, GroupRule, Kind, PatternRule

_ALL_FULL = always(Kind.FULL)


@dataclass(frozen=True)
class Family:
    """How to read the configs of some model types. `Family()` is Llama."""

    pattern: PatternRule = patterns.uniform
    """The kind of each layer, where the config has no `layer_types`."""
    paged: CacheRule | None = attention.grouped_query
    """What an attention layer caches."""
    state: CacheRule | None = None
    """What a recurrent layer caches."""
    history: GroupRule | None = None
    """What an attention layer caches at another rate than once a token."""
    draft: PatternRule | None = _ALL_FULL
    """The kind of each MTP layer, unless the config lists it. None: the config must."""
    shares_caches: bool = False
    """The last `num_kv_shared_layers` layers read earlier layers' caches, and have none."""
    ends_with_full: bool = False
    """The last layer has full attention, whatever the config says."""
    layer_names: Mapping[str, Kind] = field(default_factory=dict)
    """The family's own entries of `layer_types`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What the family's config class assumes for a key that is left out."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The family's own name for a usual key."""
    ignores: str = ""
    """Keys that look as if they shaped the cache, and in this family do not. They are not read."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Keys that are understood at one value alone."""
    notice: str = ""
    """What the geometry leaves out."""

    def but(self, *, heads: int = 0, dim: int = 0, window: int = 0, **defaults: Any) -> "Family":
        """The same with more defaults: of `num_key_value_heads`, `head_dim`, `sliding_window` and any other key."""
        usual = {"num_key_value_heads": heads, "head_dim": dim, "sliding_window": window}
        return replace(self, defaults={**self.defaults, **{key: n for key, n in usual.items() if n}, **defaults})


# A multimodal config leaves out whatever equals its language model's defaults.
_7B: dict[str, Any] = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
_GEMMA_2B: dict[str, Any] = {"num_hidden_layers": 26, "num_attention_heads": 8}
_ONE_MTP: dict[str, Any] = {"num_nextn_predict_layers": 1}
_DSA_LAYER = {"deepseek_sparse_attention": Kind.FULL}
_V4_LAYERS = dict.fromkeys(["compressed_sparse_attention", "heavily_compressed_attention"], Kind.SLIDING)
_MLA_KEYS = "kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"

LLAMA = Family()
GPT = Family(paged=attention.multi_head)
MLA = Family(paged=attention.latent)
DSA = Family(paged=attention.sparse_latent, layer_names=_DSA_LAYER).but(index_head_dim=128)
QWEN2 = Family(patterns.upper_layers_slide, ignores="dual_chunk_attention_config").but(
    window=4096, use_sliding_window=False
)
GEMMA4 = Family(
    full_every(6),
    attention.gemma4,
    shares_caches=True,
    ends_with_full=True,
    only={"use_bidirectional_attention": "vision"},
).but(heads=4, dim=256)
GATED_DELTA = Family(full_every(4, "full_attention_interval", others=Kind.RECURRENT), state=recurrent.gated_delta)
LFM2 = Family(
    numbered("full_attn_idxs", Kind.FULL, Kind.RECURRENT, unset=Kind.FULL),
    state=recurrent.short_conv,
    ignores="num_heads block_dim block_ff_dim block_multiple_of block_auto_adjust_ff_dim block_use_swiglu",
).but(heads=8)
BART_DECODER = replace(
    GPT,
    spellings={"num_hidden_layers": "decoder_layers", "num_attention_heads": "decoder_attention_heads"},
    ignores="""encoder_layers encoder_attention_heads share_encoder_decoder_embeddings use_weighted_layer_sum
        prompt_mid_dim num_hidden_layers num_attention_heads""",
).but(is_encoder_decoder=True)

_TABLE: dict[str, Family] = {
    # Plain attention
    "llama": LLAMA.but(**_7B),
    "apertus arcee aria_text cohere diffllama flex_olmo granite granitemoe granitemoeshared hyperclovax": LLAMA,
    "chameleon jais2 nanochat olmo olmo2 olmoe phi": LLAMA,
    "baichuan bailing_moe deepseek exaone internlm internlm2 internlm3 minicpm orion": LLAMA,
    "aquila molmo skywork solar telechat voxtral_realtime_text xverse": LLAMA,
    "arctic": Family(ignores="enc_index"),
    "ernie4_5_moe_vl": Family(ignores="spatial_conv_size temporal_conv_size"),
    "grok-1": Family(ignores="max_attn_value"),
    "minicpmo minicpmv": Family(ignores="query_num chunk_input"),
    "phi3small": Family(  # Its sparse layers mask blocks of tokens, and still cache them.
        ignores="""dense_attention_every_n_layers blocksparse_block_size blocksparse_num_local_blocks
            blocksparse_triton_kernel_block_size blocksparse_homo_head_pattern"""
    ),
    "nemotron qwen": Family(spellings={"head_dim": "kv_channels"}),
    "phi3 phi3_v phi4mm": Family(only={"full_attn_mod": 1}),
    "bitnet": LLAMA.but(heads=5),
    "doge": Family(ignores="keep_window_size"),
    "ernie4_5 glm glm4": LLAMA.but(heads=2, dim=128),
    "ernie4_5_moe ernie4_5_vl_moe_text qwen3_omni_moe_text": LLAMA.but(heads=4),
    "gemma": Family(ignores="use_bidirectional_attention").but(heads=16, dim=256),
    "glm4_moe": LLAMA.but(heads=8, **_ONE_MTP),
    "glm4v_text": LLAMA.but(heads=2),
    "helium": LLAMA.but(heads=20, dim=128),
    "hunyuan hunyuan_v1_dense hunyuan_v1_moe": Family(
        spellings={"head_dim": "attention_head_dim"}, ignores=f"cla_share_factor {_MLA_KEYS} pool_type"
    ),
    "hy_v3 ministral3 seed_oss solar_open": LLAMA.but(heads=8, dim=128),
    "jetmoe": Family(spellings={"head_dim": "kv_channels"}).but(heads=16, dim=128),
    "emu3_text_model glm4v_moe_text mixtral phi4_multimodal phimoe": LLAMA.but(heads=8),
    "minimax_m2": Family(listed("attn_type_list", {1: Kind.FULL}, unset=Kind.FULL)).but(heads=8, dim=128),
    "qwen3_vl_text": LLAMA.but(heads=32, dim=128),
    "qwen3_vl_moe_text": LLAMA.but(heads=16),
    "stablelm stablelm_epoch": Family(ignores="head_dim num_heads").but(heads=32),
    "starcoder2": LLAMA.but(heads=2),
    # Plain attention under other keys
    "biogpt bloom codegen ctrl git gpt2 gpt-sw3 gpt_neox gpt_neox_japanese gptj jais opt persimmon": GPT,
    "chatglm": Family(paged=attention.chatglm, spellings={"head_dim": "kv_channels"}),
    "dbrx": Family(spellings={"num_key_value_heads": "attn_config.kv_n_heads"}, ignores="head_dim").but(heads=1),
    "falcon gpt_bigcode RefinedWebModel": Family(paged=attention.multi_query, ignores="pad_key_length"),
    "RefinedWeb": Family(spellings={"num_key_value_heads": "n_head_kv"}),
    "step3_text": Family(spellings={"num_key_value_heads": "num_attention_groups"}, ignores="share_q_dim").but(
        heads=1, dim=256
    ),
    "gpt_neo": replace(  # Its local layers mask old tokens, and still cache them.
        GPT, spellings={"num_attention_heads": "num_heads"}, ignores="attention_types attention_layers window_size"
    ),
    "hrm_text": Family(patterns.hrm, ignores="num_key_value_heads prefix_lm").but(dim=128),
    "mpt": replace(GPT, only={"attn_config.attn_type": "multihead_attention", "attn_config.sliding_window_size": -1}),
    "xglm": replace(GPT, spellings={"num_attention_heads": "attention_heads"}),
    "bart blenderbot blenderbot-small marian mbart mvp pegasus plbart whisper": BART_DECODER,
    "trocr": BART_DECODER.but(is_encoder_decoder=False),
    "prophetnet": replace(
        BART_DECODER,
        spellings={"num_hidden_layers": "num_decoder_layers", "num_attention_heads": "num_decoder_attention_heads"},
        ignores="num_encoder_layers num_encoder_attention_heads num_hidden_layers num_attention_heads",
    ),
    "bigbird_pegasus": replace(
        BART_DECODER, ignores=f"{BART_DECODER.ignores} attention_type block_size num_random_blocks"
    ),
    "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert roberta "
    "roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod": replace(
        GPT, pattern=patterns.encoder_used_as_decoder, ignores="attention_type block_size num_random_blocks"
    ),
    # Sliding windows
    "afmoe": Family(full_every(4, "global_attn_every_n_layers"), ignores="num_limited_groups").but(
        dim=128, window=1024
    ),
    "cohere2": Family(
        full_every(4, "sliding_window_pattern"),
        only={"layer_switch": 4, "order_of_interleaved_layers": "local_attn_first"},
    ).but(window=4096),
    "cohere2_moe": Family(
        patterns.only_layer_types, ignores="prefix_dense_sliding_window_pattern sliding_window_pattern"
    ).but(dim=128, window=4096),
    "cohere_compass_text": Family(always(Kind.FULL)).but(window=4096),
    "cwm": Family(full_every(4, first=True)).but(heads=8, dim=128, window=8192),
    "dots1": Family(patterns.upper_layers_slide).but(heads=32, window=4096),
    "exaone4 exaone_moe": Family(full_every(4, "sliding_window_pattern"), draft=None, ignores="sliding_windows").but(
        heads=32, window=4096
    ),
    "gemma2 vaultgemma": Family(full_every(2), ignores="sliding_window_size use_bidirectional_attention").but(
        heads=4, dim=256, window=4096, **_GEMMA_2B
    ),
    "gemma3 gemma3_text": Family(full_every(6, "sliding_window_pattern")).but(
        heads=4, dim=256, window=4096, **_GEMMA_2B
    ),
    "gpt_oss": Family(full_every(2)).but(heads=8, dim=64, window=128),
    "granite_swa": Family(full_every(4, first=True)).but(heads=4, window=128),
    "granitemoe_swa": Family(full_every(4, first=True)).but(window=128),
    "laguna": Family(always(Kind.FULL), ignores="num_attention_heads_per_layer").but(heads=8, dim=128, window=512),
    "llama4 llama4_text": Family(patterns.rope_layers_slide, spellings={"sliding_window": "attention_chunk_size"}).but(
        heads=8, dim=128, attention_chunk_size=8192
    ),
    "mellum": Family(always(Kind.FULL)).but(heads=4, dim=128, window=1024),
    "mimo qwen2": QWEN2.but(heads=32),
    "ministral": LLAMA.but(heads=8, window=4096),
    "mistral": LLAMA.but(heads=8, window=4096, **_7B),
    "modernbert-decoder": replace(
        GPT, pattern=patterns.only_layer_types, ignores="global_attn_every_n_layers local_attention"
    ),
    "moshi": Family(ignores="depth_decoder_config").but(window=3000),
    "olmo3": Family(full_every(4)).but(window=4096),
    "qwen2_moe": replace(QWEN2, pattern=patterns.lower_even_layers_slide).but(heads=16),
    "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": QWEN2.but(heads=8),
    "qwen2_5_omni_text": QWEN2.but(heads=4, window=32768),
    "qwen3": QWEN2.but(heads=32, dim=128),
    "qwen3_moe": replace(QWEN2, pattern=patterns.uniform, ignores="dual_chunk_attention_config max_window_layers").but(
        heads=4
    ),
    "smollm3": Family(always(Kind.FULL)).but(heads=4, use_sliding_window=False),
    "step3p5 step3p7": Family(
        patterns.only_layer_types,
        attention.step,
        draft=None,
        spellings={"num_key_value_heads": "num_attention_groups"},
        ignores="num_sliding_attention_heads att_impl_type",
    ).but(heads=8, dim=128),
    # Layers that differ in heads or width, or share a cache
    "gemma3n gemma3n_text": Family(full_every(5), shares_caches=True, ignores="laurel_rank").but(
        heads=2, dim=256, window=512, num_kv_shared_layers=15
    ),
    "mllama mllama_text_model": Family(
        numbered("cross_attention_layers", Kind.NOTHING, Kind.FULL),
        notice="only a text prompt's cache is checked, not the images' keys and values in cross_attention_layers",
    ).but(heads=8),
    "gemma4 gemma4_text": GEMMA4.but(window=512),
    "gemma4_unified gemma4_unified_text": GEMMA4.but(window=1024),
    "mimo_v2 mimo_v2_flash": Family(
        listed("hybrid_layer_pattern", {0: Kind.FULL, 1: Kind.SLIDING}),
        attention.wider_when_sliding,
        draft=always(Kind.SLIDING),
        spellings={"sliding_window": "sliding_window_size"},
        ignores="attention_chunk_size hybrid_block_size attention_projection_layout",
    ).but(heads=4, dim=192, window=128, v_head_dim=128, **_ONE_MTP),
    "nemotron-nas": Family(patterns.nemotron_nas, attention.nemotron_nas),
    # MLA and sparse indexers
    "axk1 glm4_moe_lite mistral4 youtu": MLA,
    "minicpm3": replace(
        MLA, notice="this is MiniCPM3's latent cache; vLLM keeps whole keys and values, which are larger"
    ),
    "sarvam_mla": replace(MLA, ignores="q_head_dim"),
    "deepseek_v2": MLA.but(kv_lora_rank=512, qk_rope_head_dim=64),
    "deepseek_v3 kimi_k2": Family(paged=attention.sparse_latent).but(**_ONE_MTP),
    "axk2 glm_moe_dsa": DSA,
    "deepseek_v32": DSA.but(**_ONE_MTP),
    "hy_v4": DSA.but(index_topk_freq=4),
    "deepseek_v4": Family(
        always(Kind.SLIDING),
        attention.deepseek_v4,
        history=attention.compressed_history,
        draft=always(Kind.SLIDING),
        layer_names=_V4_LAYERS,
    ).but(**_ONE_MTP),
    "longcat_flash longcat_flash_ngram": Family(
        paged=attention.two_latents,
        spellings={"num_hidden_layers": "num_layers"},
        ignores="num_hidden_layers",
        only={"attention_method": "MLA"},
    ).but(**_ONE_MTP),
    "minimax_m3 minimax_m3_vl minimax_m3_vl_text": Family(
        patterns.minimax_m3,
        attention.minimax_m3,
        draft=always(Kind.FULL | Kind.INDEXED),
        layer_names={"minimax_m3_sparse": Kind.FULL | Kind.INDEXED},
    ).but(heads=4, dim=128),
    # Mamba
    "mamba falcon_mamba": Family(
        always(Kind.RECURRENT),
        None,
        recurrent.mamba1,
        spellings={"mamba_d_inner": "intermediate_size"},
        ignores="num_key_value_heads head_dim",
    ),
    "jamba": Family(patterns.jamba, state=recurrent.mamba1).but(heads=8),
    "zamba": Family(patterns.zamba, attention.zamba, recurrent.mamba1).but(heads=16),
    "mamba2": Family(
        always(Kind.RECURRENT),
        None,
        recurrent.mamba2,
        spellings={"mamba_n_heads": "num_heads", "mamba_d_head": "head_dim"},
        ignores="num_key_value_heads",
    ),
    "bamba": Family(
        numbered("attn_layer_indices", Kind.FULL, Kind.RECURRENT, unset=Kind.RECURRENT), state=recurrent.mamba2
    ).but(heads=8),
    "falcon_h1": Family(always(HYBRID), state=recurrent.mamba2, ignores="mamba_use_mlp").but(heads=8, mamba_d_ssm=1024),
    "granitemoehybrid": Family(always(Kind.RECURRENT), state=recurrent.mamba2),
    "nemotron_h": Family(
        patterns.only_layer_types,
        state=recurrent.mamba2,
        spellings={"head_dim": "attention_head_dim"},
        ignores="num_query_groups",
    ).but(heads=8, dim=128),
    "zamba2": Family(
        patterns.only_layer_types, attention.zamba, recurrent.mamba2, ignores="hybrid_layer_ids num_mem_blocks"
    ),
    # Linear attention
    "olmo_hybrid": GATED_DELTA,
    "qwen3_next qwen3_5_moe qwen3_5_moe_text": GATED_DELTA.but(heads=2, dim=256, **_ONE_MTP),
    "qwen3_5 qwen3_5_text": GATED_DELTA.but(heads=4, dim=256, **_ONE_MTP),
    "kimi_linear": Family(
        numbered("linear_attn_config.kda_layers", Kind.RECURRENT, Kind.FULL, base=1), attention.latent, recurrent.kda
    ),
    "glm5_next glm5_next_text": Family(
        full_every(4, others=Kind.RECURRENT),
        attention.latent,
        recurrent.kda,
        attention.pooled_indexer,
        layer_names=_DSA_LAYER,
        ignores="linear_attn_config.kda_layers",
    ).but(index_kpool=16),
    "minimax minimax_m1 minimax_text_01": Family(
        listed("attn_type_list", {0: Kind.RECURRENT, 1: Kind.FULL}), state=recurrent.lightning
    ).but(heads=8),
    # Short convolutions
    "lfm2 lfm2_moe": LFM2,
    "inkling_text": Family(
        numbered("local_layer_ids", Kind.SLIDING | Kind.RECURRENT, HYBRID),
        attention.wider_when_sliding,
        recurrent.inkling,
        draft=numbered("mtp_local_layer_ids", Kind.SLIDING | Kind.RECURRENT, HYBRID, unset=HYBRID),
        spellings={"sliding_window": "sliding_window_size", "mtp_local_layer_ids": "mtp_config.local_layer_ids"},
        ignores="shared_expert_sink",
    ).but(heads=8, dim=128, swa_num_key_value_heads=16, swa_head_dim=128),
    "zaya": Family(always(HYBRID), state=recurrent.zaya).but(heads=2, dim=128),
}
FAMILIES = {model_type: family for names, family in _TABLE.items() for model_type in names.split()}

REFUSED = {
    "cpmant": "it caches a learned prompt before the request's own tokens",
    "openai-gpt": "it has no cache",
    "xlm": "its cache is not one of transformers' usual ones",
}
"""Model types whose keys would pass for plain attention's, and why that would be wrong."""

UNKNOWN = Family(always(Kind.FULL), attention.grouped_query_or_latent, layer_names=_DSA_LAYER)
"""For any other model type. It applies only to a config of which every key is understood."""


def family_of(config: ModelConfig) -> Family:
    """By `model_type` or, failing that, by the architecture's name. Raises UsageError for a type in REFUSED."""
    if config.model_type in REFUSED:
        raise config.error(f"has model_type {config.model_type}, which is not covered: {REFUSED[config.model_type]}")
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type]
    stem = _letters((config.language_architecture or "").removesuffix("ForCausalLM"))
    return next((family for name, family in FAMILIES.items() if _letters(name) == stem), UNKNOWN)


def _letters(name: str) -> str:
    return re.sub(r"[-_]", "", name.lower())
