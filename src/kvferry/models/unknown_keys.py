"""Finds the keys of a config that could shape the cache, and that the model's family does not understand.

Such a key can be judged only by its name. In a known family it passes unless its name is suspect. In any other family
it is refused unless its name is a usual one.
"""

import re
from collections.abc import Iterator
from typing import Any

from kvferry.models.families import UNKNOWN, Family
from kvferry.models.model_config import ModelConfig
from kvferry.models.patterns import has_window


def _any_of(text: str) -> re.Pattern[str]:
    return re.compile("|".join(text.split()))


def _with_word(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{_any_of(text).pattern})(?:_|$)")


def _with_ending(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|_)(?:{_any_of(text).pattern})$")


_EVERY_FAMILY = """
    num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads hidden_size n_embd n_embed d_model
    layer_types sliding_window use_sliding_window num_nextn_predict_layers num_mtp_modules num_mtp_layers
    quantization quantization_config compression_config"""
_WITH_STATE = "layers_block_type hybrid_override_pattern mamba_ssm_cache_dtype mamba_ssm_dtype"
_EVERY_DRAFT = "mtp_num_hidden_layers mtp_layer_types mtp_layers_block_type mtp_hybrid_override_pattern"

_HARMLESS = _any_of(r"""
    _(name_or_path|commit_hash|from_model_config|num_labels|attn_implementation.*) architectures model_type auto_map
    (torch_)?dtype transformers_version transformers\.js_config stand_in for_llm_compressor use_cache
    cache_implementation is_decoder is_causal return_dict.* prefix ignore_index
    output_(attentions|hidden_states|scores|past) chunk_size_(feed_forward|lm_head) num_beam_groups
    (encoder_)?no_repeat_ngram_size (use_)?flash_att.* q_lora_rank (n|topk)_group use_grouped_topk num_dense_layers
    first_k_dense_replace decoder_sparse_step shared_intermediate_size parallel_attn use_parallel_block
    add_bias_linear scale_(attn_.*|depth) reorder_and_upcast_attn dim_model_base (use_)?mtp(_.*)?""")
_HARMLESS_IF_KNOWN = _any_of(r"""
    _.* use_(cache_kernel|mamba_kernels|mem_eff_path|logn_attn) prefix_dense_intermediate_size .*_per_layer_input
    activation_sparsity_pattern attn_temperature_tuning attn_res_block_size attn_uses_sequence_id adapter_rank
    use_shared_attention_adapter mla_(use|scale)_.* (mamba|linear)_(dt|a_log)_(min|max|limit|init_floor)
    linear_lower_bound""")
_HARMLESS_ENDING = _with_ending(r"""
    bias eps epsilon dropout(_prob|_rate)? pdrop layerdrop theta (layer)?norms? scale scaling scalar multipliers?
    softcapping act activation token_ids? token_index implementation impl fp32 gate (alpha|beta)(_factor)?
    rope_interleave""")
_CACHE_WORD = _with_word(r"""
    kv\w* key_value cache[ds]? windows? sliding r?swa mamba\d? ssm cross mla hybrid recurren\w+ compress\w* indexer
    sinks? (linear|sparse|local|global)_att\w+ (meta|mem|memory|prefix|register|virtual)_tokens pre_seq_len forget""")
_OTHER_PART = _with_word(r"""
    rope rotary mrope yarn moe experts? router routed routing mlp ffn ff swiglu vision visual image img video audio
    speech mm vit anyres vocab logits? lm_head loss init initializer norm layernorm rmsnorm ln dropout gate embd embed
    embeddings? tokenizer""")
_MAYBE_CACHE_WORD = _with_word(r"""
    attn attention n?heads? headdim keys? values? query layers? blocks? depth mqa gqa cla yoco dsa nsa kda gdn cca lru
    rnn rwkv linear lightning delta s?conv(\dd|olution)? states? mem memory chunk\w* local global loops? cycles?
    recursi\w+ repeats? ut shared? sharing reuse groups? latent lora rank index\w* sparse k?pool\w* pattern interval
    period prefix channels evict\w* encoder decoder bidirectional dim""")
_SIZE_WORD = _with_word("n?heads? dim width layers")
_POSITION_WORD = _with_word("first start from offset idx")
_USUAL = _any_of(r"""
    .*intermediate_size n_inner (\w+_)?max_((seq|sequence|model|context|new|target)_)?(length|len|positions?|tokens)
    .*seq_length n_positions n_ctx pretraining_tp
    ep_size bf16 fp16 scoring_func topk_method seq_aux id2label label2id min_length top_[kp] typical_p temperature
    .*_penalty do_sample num_beams num_return_sequences gradient_checkpointing activation_function unsloth_.*
    name_or_path (mm|vit|vision|visual|image|img|video|audio|speech|moe|lm_head)_.* .*shared_expert.* .*expert_groups?
    num_local_experts (partial_)?rotary_.* layer_?norm_.* (no_|layer_)?rope_(layers|theta|local_base_freq)
    no_rope_layer_interval .*_(norm_type|scale_factor) (embedding|mlp|ffn|rope)_(dim|groups?)""")
# The objects around a nested language model describe the other towers, so fewer words are suspect there.
_OUTER_WORD = _with_word(r"kv\w* cross encoder_decoder sliding r?swa mamba\d? ssm sparse_attention")
_DRAFT_WORD = _with_word("n?heads? layers? layer_ids attn attention")
_GENERATES = re.compile(r"(CausalLM|LMHeadModel|ConditionalGeneration)$")


def refuse_unknown_keys(config: ModelConfig, family: Family) -> None:
    """Raises UsageError, naming them, if there are any."""
    found = list(_suspects(config, family, config.keys, "", _understood(config, family)))
    for level in config.levels[1:]:
        found += [key for key in level if level[key] and key not in config.keys and _OUTER_WORD.search(key)]
    if config.get("cache_implementation") == "quantized":
        found.append("cache_implementation")
    _refuse(config, family, found)
    if config.get("is_causal") is False:
        raise config.error("describes a model without a cache: is_causal is false")
    is_nested = len(config.levels) > 1
    if family is UNKNOWN and not is_nested and config.architecture and not _GENERATES.search(config.architecture):
        raise config.error(f"has architectures = {config.architecture}, which is not known to generate text")


def refuse_unknown_draft_keys(config: ModelConfig, family: Family) -> None:
    """The same for the `mtp_` keys, which matter only where there are draft layers."""
    understood = _EVERY_DRAFT.split()
    if family.draft:
        understood += family.draft.keys.split()
    if config.get("mtp_transformer_layers") == 1:
        understood.append("mtp_transformer_layers")
    names = [key for key, value in config.keys.items() if value and key.startswith("mtp_") and key not in understood]
    _refuse(config, family, [name for name in names if _is_suspect(name, _DRAFT_WORD)])


def _refuse(config: ModelConfig, family: Family, keys: list[str]) -> None:
    if not keys:
        return
    whose = f"model_type {config.model_type or 'unset'}"
    if family is UNKNOWN:
        whose += ", which it does not know"
    raise config.error(f"has keys whose effect on the cache kvferry cannot work out ({whose}): {', '.join(keys)}")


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
        keys.update(["max_window_layers", "sliding_window_pattern", "_sliding_window_pattern"])
    return keys


def _suspects(
    config: ModelConfig, family: Family, keys: dict[str, Any], prefix: str, understood: set[str]
) -> Iterator[str]:
    for key, value in keys.items():
        path, name = prefix + key, key.lower()
        if path in understood or _is_off(name, value) or _HARMLESS.fullmatch(name):
            continue
        if isinstance(value, dict) and any(known.startswith(f"{path}.") for known in understood):
            yield from _suspects(config, family, value, f"{path}.", understood)
        elif family is UNKNOWN:
            if not _is_usual(name):
                yield path
        elif _is_suspect(name, _MAYBE_CACHE_WORD):
            yield path
        elif _HARMLESS_IF_KNOWN.fullmatch(name) or _is_usual(name) or _OTHER_PART.search(name):
            continue
        elif isinstance(value, dict):
            inner_names = [inner for inner in value if value[inner] and not _HARMLESS.fullmatch(inner)]
            yield from (f"{path}.{inner}" for inner in inner_names if _CACHE_WORD.search(inner))
        elif isinstance(value, list) and len(value) == config.get("num_hidden_layers"):
            yield path


def _is_off(name: str, value: object) -> bool:
    """Null, false, empty or 0, unless the 0 may be the number of a layer."""
    is_layer_zero = type(value) is int and _POSITION_WORD.search(name) and "layer" in name
    return not value and not is_layer_zero


def _is_suspect(name: str, maybe_cache_word: re.Pattern[str]) -> bool:
    """Whether the name concerns the cache, or may do and names no other part of the model."""
    if _HARMLESS_IF_KNOWN.fullmatch(name) or _HARMLESS_ENDING.search(name):
        return False
    if _CACHE_WORD.search(name):
        return True
    return bool(maybe_cache_word.search(name)) and not _OTHER_PART.search(name)


def _is_usual(name: str) -> bool:
    """Whether the name has no effect on the cache in any family."""
    if _CACHE_WORD.search(name):
        return False
    if _HARMLESS_ENDING.search(name) and not _SIZE_WORD.search(name):
        return True
    if _USUAL.fullmatch(name):
        return True
    return bool(_OTHER_PART.search(name)) and not _MAYBE_CACHE_WORD.search(name)
