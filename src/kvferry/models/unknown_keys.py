"""Finds the keys of a config that could shape the cache, and that the model's family does not understand.

Such a key can be judged only by its name. In order, it is: harmless by its whole name or its ending; suspect for a word
that always concerns the cache; harmless for a word that names another part of the model; suspect for a word that may
concern the cache, or for a list with an entry a layer. In a family that is not known, what remains is suspect too.
"""

import re
from collections.abc import Iterator
from typing import Any

from kvferry.models.families import UNKNOWN, Family
from kvferry.models.model_config import ModelConfig
from kvferry.models.patterns import has_window


def _any_of(text: str) -> str:
    return f"(?:{'|'.join(text.split())})"


def _with_word(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_){_any_of(text)}(?:_|$)")


_EVERY_FAMILY = """
    num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads hidden_size n_embd n_embed d_model
    layer_types sliding_window use_sliding_window num_nextn_predict_layers num_mtp_modules num_mtp_layers
    quantization_config compression_config"""
_WITH_STATE = "layers_block_type hybrid_override_pattern mamba_ssm_cache_dtype mamba_ssm_dtype"

_HARMLESS_NAMES = r"""
    _.* architectures model_type auto_map (torch_)?dtype transformers_version transformers\.js_config stand_in
    quantization for_llm_compressor use_cache cache_implementation is_decoder return_dict.* prefix ignore_index
    output_(attentions|hidden_states|scores|past) chunk_size_(feed_forward|lm_head) num_beam_groups
    (encoder_)?no_repeat_ngram_size (use_)?flash_att.* use_(cache_kernel|mamba_kernels|mem_eff_path|logn_attn)
    q_lora_rank (n|topk)_group use_grouped_topk num_dense_layers first_k_dense_replace decoder_sparse_step
    shared_intermediate_size prefix_dense_intermediate_size .*_per_layer_input activation_sparsity_pattern
    parallel_attn use_parallel_block add_bias_linear scale_(attn_.*|depth) reorder_and_upcast_attn dim_model_base
    attn_temperature_tuning attn_res_block_size attn_uses_sequence_id adapter_rank use_shared_attention_adapter
    mla_(use|scale)_.* (mamba|linear)_(dt|a_log)_(min|max|limit|init_floor) linear_lower_bound (use_)?mtp(_.*)?"""
_HARMLESS_ENDINGS = r"""
    bias eps epsilon dropout(_prob|_rate)? pdrop layerdrop theta (layer)?norms? scale scaling scalar multipliers?
    softcapping act activation token_ids? token_index implementation impl fp32 gate (alpha|beta)(_factor)?
    rope_interleave"""
_HARMLESS = re.compile(f"{_any_of(_HARMLESS_NAMES)}|(?:.*_)?{_any_of(_HARMLESS_ENDINGS)}")
_CACHE_WORD = _with_word(r"""
    kv\w* key_value cache[ds]? windows? sliding swa mamba\d? ssm cross mla hybrid recurren\w+ compress\w* indexer
    sinks? (linear|sparse|local|global)_att\w+ (meta|mem|memory|prefix|register)_tokens""")
_OTHER_PART = _with_word(r"""
    rope rotary mrope yarn moe experts? router routed routing mlp ffn ff swiglu vision visual image img video audio
    speech vocab logits? lm_head loss init initializer norm layernorm rmsnorm ln dropout gate embd embed embeddings?
    tokens? tokenizer""")
_MAYBE_CACHE_WORD = _with_word(r"""
    attn attention n?heads? headdim keys? values? query layers? blocks? depth mqa gqa cla yoco dsa nsa kda gdn cca lru
    rnn rwkv linear lightning delta s?conv(\dd|olution)? states? mem memory chunk\w* local global loops? cycles?
    recursi\w+ repeats? ut shared? sharing reuse groups? latent lora rank index\w* sparse k?pool\w* pattern interval
    period prefix channels evict\w* encoder decoder bidirectional dim""")
_USUAL = re.compile(
    _any_of(r"""
    .*intermediate_size n_inner .*max_.*(length|len|positions?) .*seq_length n_positions n_ctx pretraining_tp ep_size
    bf16 fp16 scoring_func topk_method seq_aux id2label label2id min_length top_k temperature num_beams
    num_return_sequences gradient_checkpointing activation_function unsloth_.* name_or_path""")
)
# The objects around a nested language model describe the other towers, so fewer words are suspect there.
_OUTER_WORD = _with_word(r"kv\w* cross encoder_decoder sliding mamba\d? ssm sparse_attention")
_NOT_A_DECODER = re.compile(r"For(MaskedLM|\w+Classification|QuestionAnswering|PreTraining)$")


def refuse_unknown_keys(config: ModelConfig, family: Family) -> None:
    """Raises UsageError, naming them, if there are any."""
    found = list(_suspects(config, family, config.keys, "", _understood(config, family)))
    for level in config.levels[1:]:
        found += [key for key in level if level[key] and key not in config.keys and _OUTER_WORD.search(key)]
    if found:
        whose = f"model_type {config.model_type or 'unset'}{', which it does not know' if family is UNKNOWN else ''}"
        raise config.error(f"has keys whose effect on the cache kvferry cannot work out ({whose}): {', '.join(found)}")
    if family is UNKNOWN and _NOT_A_DECODER.search(config.architecture or ""):
        raise config.error(f"has architectures = {config.architecture}, which does not generate text")


def _understood(config: ModelConfig, family: Family) -> set[str]:
    keys = {*_EVERY_FAMILY.split(), *family.ignores.split(), *family.spellings, *family.spellings.values()}
    for rule in (family.pattern, family.paged, family.state, family.history):
        if rule:
            keys.update(rule.keys.split())
    keys.update(key for key, value in family.only.items() if config.get(key) == value)
    if family.state:
        keys.update(_WITH_STATE.split())
    if family.shares_caches:
        keys.add("num_kv_shared_layers")
    if config.get("layer_types") is not None or not has_window(config):
        keys.update(["max_window_layers", "sliding_window_pattern"])
    return keys


def _suspects(
    config: ModelConfig, family: Family, keys: dict[str, Any], prefix: str, understood: set[str]
) -> Iterator[str]:
    for key, value in keys.items():
        path, name = prefix + key, key.lower()
        if not value or path in understood or _HARMLESS.fullmatch(name):
            continue
        if isinstance(value, dict) and any(known.startswith(f"{path}.") for known in understood):
            yield from _suspects(config, family, value, f"{path}.", understood)
        elif _CACHE_WORD.search(name):
            yield path
        elif _OTHER_PART.search(name):
            continue
        elif _MAYBE_CACHE_WORD.search(name):
            yield path
        elif family is UNKNOWN:
            if not isinstance(value, float) and not _USUAL.fullmatch(name):
                yield path
        elif isinstance(value, dict):
            yield from (f"{path}.{inner}" for inner in value if value[inner] and _CACHE_WORD.search(inner))
        elif isinstance(value, list) and len(value) == config.get("num_hidden_layers") and not _USUAL.fullmatch(name):
            yield path
