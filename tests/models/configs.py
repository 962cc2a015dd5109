"""Small configs, one for each kind of cache, with the bytes of a request worked out from the model's definition."""

from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import CacheOptions, geometry_of

NUM_TOKENS = 100
SIZES = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 8}
PLAIN = SIZES | {"model_type": "llama", "num_key_value_heads": 2, "head_dim": 32}
PLAIN_LAYER = 2 * 2 * 32 * 2 * NUM_TOKENS
MLA = SIZES | {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
MLA_LAYER = 576 * 2 * NUM_TOKENS
V4 = SIZES | {
    "model_type": "deepseek_v4", "head_dim": 512, "index_head_dim": 128, "sliding_window": 16,
    "compress_ratios": [0, 4, 128, 4],
}  # fmt: skip
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}

KINDS = {
    "heads under another key": (
        {"model_type": "chatglm", "num_layers": 3, "num_attention_heads": 16, "kv_channels": 32,
         "multi_query_attention": True, "multi_query_group_num": 2},
        3 * PLAIN_LAYER,
    ),
    "heads in a nested object": (
        {"model_type": "dbrx", "n_layers": 3, "n_heads": 4, "d_model": 128, "attn_config": {"kv_n_heads": 2}},
        3 * PLAIN_LAYER,
    ),
    "falcon's groups": (
        SIZES | {"model_type": "falcon", "new_decoder_architecture": True, "multi_query": True, "num_kv_heads": 4},
        4 * PLAIN_LAYER,
    ),
    "MLA's keys in a model that does not use them": (
        PLAIN | {"model_type": "hunyuan_v1_dense", "use_mla": False, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
        4 * PLAIN_LAYER,
    ),
    "a list in which all layers are full": (
        PLAIN | {"model_type": "minimax_m2", "attn_type_list": [1] * 4},
        4 * PLAIN_LAYER,
    ),
    "wider full layers": (
        PLAIN | ALTERNATING | {"model_type": "gemma4_text", "global_head_dim": 48, "attention_k_eq_v": True,
                               "num_global_key_value_heads": 1},
        2 * (2 * 2 * 32 * 2 * 15) + 2 * (2 * 48 * 2 * NUM_TOKENS),
    ),
    "narrow values and more heads in sliding layers": (
        PLAIN | {"model_type": "mimo_v2_flash", "v_head_dim": 16, "swa_num_key_value_heads": 4, "swa_v_head_dim": 8,
                 "sliding_window": 16, "hybrid_layer_pattern": [0, 1, 1, 1]},
        2 * (32 + 16) * 2 * NUM_TOKENS + 3 * (4 * (32 + 8) * 2 * 15),
    ),
    "other heads in the layers of one type": (
        PLAIN | ALTERNATING | {"model_type": "step3p5", "attention_other_setting": {
            "attention_type": "sliding_attention", "num_attention_groups": 4, "head_dim": 8}},
        2 * PLAIN_LAYER + 2 * (2 * 4 * 8 * 2 * 15),
    ),
    "one wide KV head": (
        SIZES | {"model_type": "step3_text", "num_attention_groups": 1, "head_dim": 64, "share_q_dim": 32},
        4 * PLAIN_LAYER,
    ),
    "falcon's first spelling": (
        {"model_type": "RefinedWeb", "n_layer": 3, "n_head": 4, "n_head_kv": 2, "hidden_size": 128},
        3 * PLAIN_LAYER,
    ),
    "two attentions after an n-gram embedding": (
        {"architectures": ["LongcatFlashNgramForCausalLM"], "num_layers": 3, "kv_lora_rank": 512,
         "qk_rope_head_dim": 64, "ngram_vocab_size_ratio": 8},
        6 * MLA_LAYER,
    ),
    "heads that differ by layer": (
        SIZES | {"model_type": "nemotron-nas", "block_configs": [
            {"attention": {"n_heads_in_group": 2}}, {"attention": {"no_op": True}},
            {"attention": {"n_heads_in_group": 8}}, {"attention": {"replace_with_linear": True}},
        ]},
        (4 + 1) * 2 * 16 * 2 * NUM_TOKENS,
    ),
    "shared caches": (
        PLAIN | ALTERNATING | {"model_type": "gemma3n_text", "num_kv_shared_layers": 2},
        2 * 2 * 32 * 2 * 15 + PLAIN_LAYER,
    ),
    "two attentions in a layer": (
        {"architectures": ["LongcatFlashForCausalLM"], "num_layers": 3, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
        6 * MLA_LAYER,
    ),
    "an indexer beside keys and values": (
        PLAIN | {"model_type": "minimax_m3",
                 "sparse_attention_config": {"sparse_attention_freq": [0, 0, 1, 1], "sparse_index_dim": 64}},
        4 * PLAIN_LAYER + 2 * 64 * 2 * NUM_TOKENS,
    ),
    "a pooled indexer": (
        MLA | {"model_type": "glm5_next_text", "qk_rope_head_dim": 0, "index_head_dim": 128, "index_kpool": 8,
               "linear_num_heads": 4, "linear_head_dim": 8, "linear_conv_kernel_dim": 4},
        512 * 2 * NUM_TOKENS + 12 * 132 + 8 * 2 * 128 * 2 + 3 * (3 * 32 * 3 * 2 + 4 * 8 * 8 * 4),
    ),
    "Mamba1 alone": (
        {"model_type": "falcon_mamba", "num_hidden_layers": 2, "hidden_size": 16, "expand": 16,
         "intermediate_size": 32, "state_size": 8, "conv_kernel": 4},
        2 * (32 * 3 * 2 + 32 * 8 * 4),
    ),
    "Mamba1 with attention": (
        PLAIN | {"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8,
                 "mamba_d_conv": 4},
        2 * PLAIN_LAYER + 2 * (256 * 3 * 2 + 256 * 8 * 4),
    ),
    "short convolutions": (
        PLAIN | {"model_type": "lfm2", "full_attn_idxs": [2], "conv_L_cache": 3},
        PLAIN_LAYER + 3 * 128 * 2 * 2,
    ),
    "convolutions that differ by layer": (
        PLAIN | {"model_type": "inkling_text", "local_layer_ids": [0, 1, 2], "swa_num_key_value_heads": 4,
                 "swa_head_dim": 32, "sliding_window_size": 16, "sconv_kernel_size": 4},
        PLAIN_LAYER + 3 * (2 * 4 * 32 * 2 * 15) + (2 * 64 + 256) * 3 * 2 + 3 * (2 * 128 + 256) * 3 * 2,
    ),
    "lightning attention": (
        PLAIN | {"model_type": "minimax_m1", "attn_type_list": [0, 0, 0, 1]},
        PLAIN_LAYER + 3 * 8 * 32 * 32 * 4,
    ),
    "a delayed value": (PLAIN | {"model_type": "zaya"}, 4 * (PLAIN_LAYER + 10 * 32 * 2 * 2 + 32 * 2)),
}  # fmt: skip


def geometry(document, quant_document=None, **options):
    return geometry_of(ModelConfig("the model", document, quant_document), CacheOptions(**options))
