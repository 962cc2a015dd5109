"""Tiny models that transformers cannot write as vLLM reads them. Their checkpoints are listed tensor by tensor."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

HEAD_DIM = 128


def matrix(rows, columns):
    return torch.randn(rows, columns) / math.sqrt(columns)


def minimax_m3(base):
    """One dense layer, then sparse ones. They attend to 4 blocks of 128, so longer prompts depend on the indexer."""
    hidden, num_layers = base["hidden_size"], base["num_hidden_layers"]
    heads, kv_heads = 32, 2
    is_sparse = [0] + [1] * (num_layers - 1)
    text = base | {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "dense_intermediate_size": base["intermediate_size"],
        "moe_layer_freq": [0] * num_layers,
        "sparse_attention_config": {
            "sparse_attention_freq": is_sparse,
            "sparse_index_dim": HEAD_DIM,
            "sparse_num_index_heads": kv_heads,
            "sparse_topk_blocks": 4,
            "sparse_block_size": 128,
            "sparse_local_block": 1,
        },
    }
    config = {"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForCausalLM"], "text_config": text}

    def attention(number):
        projections = {"q": heads, "k": kv_heads, "v": kv_heads}
        if is_sparse[number]:
            projections |= {"index_q": kv_heads, "index_k": 1}
        weights = {f"{name}_proj.weight": matrix(count * HEAD_DIM, hidden) for name, count in projections.items()}
        weights |= {f"{name}_norm.weight": torch.zeros(HEAD_DIM) for name in projections if name != "v"}
        return weights | {"o_proj.weight": matrix(hidden, heads * HEAD_DIM)}

    return config, decoder(base, attention, plain_norm=0.0)


def kimi_k3(base):
    """Kimi delta attention, and MLA in the last layer."""
    hidden, num_layers = base["hidden_size"], base["num_hidden_layers"]
    heads, mla_heads, latent, rope, taps = 4, 16, 512, 64, 4
    inner = heads * HEAD_DIM
    config = base | {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "num_attention_heads": mla_heads,
        "num_key_value_heads": mla_heads,
        "mla_use_nope": True,
        "kv_lora_rank": latent,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": rope,
        "v_head_dim": HEAD_DIM,
        "linear_attn_config": {
            "kda_layers": list(range(1, num_layers)),  # counted from 1
            "full_attn_layers": [num_layers],
            "num_heads": heads,
            "head_dim": HEAD_DIM,
            "short_conv_kernel_size": taps,
            "use_full_rank_gate": True,
            "gate_lower_bound": -5.0,
        },
    }

    def attention(number):
        if number == num_layers - 1:
            return {
                "q_proj.weight": matrix(mla_heads * (HEAD_DIM + rope), hidden),
                "kv_a_proj_with_mqa.weight": matrix(latent + rope, hidden),
                "kv_a_layernorm.weight": torch.ones(latent),
                "kv_b_proj.weight": matrix(mla_heads * 2 * HEAD_DIM, latent),
                "o_proj.weight": matrix(hidden, mla_heads * HEAD_DIM),
            }
        weights = {f"{name}_proj.weight": matrix(inner, hidden) for name in "qkvg"}
        weights |= {f"{name}_conv1d.weight": matrix(inner, taps) for name in "qkv"}
        return weights | {
            "b_proj.weight": matrix(heads, hidden),
            "f_a_proj.weight": matrix(HEAD_DIM, hidden),
            "f_b_proj.weight": matrix(inner, HEAD_DIM),
            "A_log": torch.zeros(heads),
            "dt_bias": torch.full((inner,), -5.0),  # forgets slowly
            "o_norm.weight": torch.ones(HEAD_DIM),
            "o_proj.weight": matrix(hidden, inner),
        }

    return config, decoder(base, attention, plain_norm=1.0)


def decoder(base, attention, plain_norm):
    """`attention` gives a layer's attention weights. `plain_norm` is the weight with which a norm scales by 1."""
    hidden, inner, vocabulary = base["hidden_size"], base["intermediate_size"], base["vocab_size"]
    weights = {
        "model.embed_tokens.weight": torch.randn(vocabulary, hidden),
        "model.norm.weight": torch.full((hidden,), plain_norm),
        "lm_head.weight": matrix(vocabulary, hidden),
    }
    for number in range(base["num_hidden_layers"]):
        layer = {f"self_attn.{name}": weight for name, weight in attention(number).items()}
        layer |= {
            "input_layernorm.weight": torch.full((hidden,), plain_norm),
            "post_attention_layernorm.weight": torch.full((hidden,), plain_norm),
            "mlp.gate_proj.weight": matrix(inner, hidden),
            "mlp.up_proj.weight": matrix(inner, hidden),
            "mlp.down_proj.weight": matrix(hidden, inner),
        }
        weights |= {f"model.layers.{number}.{name}": weight for name, weight in layer.items()}
    return weights


CHECKPOINTS = {"minimax-m3": minimax_m3, "kda": kimi_k3}


def write_checkpoint(name, base, folder):
    config, weights = CHECKPOINTS[name](base)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    save_file({key: weight.bfloat16() for key, weight in weights.items()}, folder / "model.safetensors")
