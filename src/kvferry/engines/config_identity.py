"""The part of a model's config that decides what its cache holds.

It is taken from the checkpoint's own file, since each engine, and each release of one, edits its copy in its own way.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvferry.errors import UsageError

_MAX_TEXT = 200
# A key that is not known counts, so that a new model is refused too often rather than too seldom.
_IRRELEVANT = re.compile(
    r"""_.*|transformers_version|auto_map|name_or_path|tokenizer_class|(torch_)?dtype|use_cache|return_dict.*
    |output_(attentions|hidden_states|router_logits|scores)|(bos|eos|pad|sep|decoder_start)_token_id
    |id2label|label2id|num_labels|problem_type|tie_word_embeddings
    |.*dropout|.*_pdrop|initializer_range|.*aux_loss.*|pretraining_tp|ep_size|num_logits_to_keep
    |max_model_len|(model_)?max_length|do_sample|temperature|top_p|repetition_penalty
    |(.*_)?(mtp|nextn|eagle|draft)(_.*)?""",
    re.VERBOSE,
)


def read_config(folder: Path | None, name: str = "config.json") -> dict[str, Any]:
    """Empty if there is no such file. Raises UsageError for one that cannot be read."""
    if folder is None or not (folder / name).exists():
        return {}
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read {folder / name}: {error}") from error


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override replaces a value, but is merged into a config within the config, such as `text_config`."""
    merged = dict(config)
    for key, value in overrides.items():
        is_nested = _is_config(key, value) and _is_config(key, config.get(key))
        merged[key] = with_overrides(config[key], value) if is_nested else value
    return merged


def relevant(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key that may bear on the cache, as in `text_config.rope_theta`, with its value as text."""
    values = _standard_rope(config)
    if not _scales_by_length(values):
        values.pop("max_position_embeddings", None)
    embeds_ngrams = any("ngram" in key for key in values)  # which do not reach back past an end of text
    for key, value in values.items():
        if _IRRELEVANT.fullmatch(key) and not (embeds_ngrams and key == "eos_token_id"):
            continue
        if _is_config(key, value):
            yield from relevant(value, f"{prefix}{key}.")
        else:
            yield prefix + key, as_text(value)


def as_text(value: object) -> str:
    """JSON in which 10000 and 10000.0 are the same. The end of a long text is replaced by a hash."""
    plain = json.loads(json.dumps(value, default=_plain), parse_float=_number)
    text = json.dumps(plain, sort_keys=True)
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[: _MAX_TEXT - 40]}... ({hashlib.sha256(text.encode()).hexdigest()[:32]})"


def _is_config(key: str, value: object) -> bool:
    return isinstance(value, dict) and key.endswith("_config") and key != "quantization_config"


def _standard_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling for those of transformers 4 and 5. Where two spellings disagree, both stay."""
    values = dict(config)
    for name in ("rope_parameters", "rope_scaling"):
        rope = values.pop(name, None) or {}
        if not isinstance(rope, dict):
            values[name] = rope
            continue
        rope = dict(rope)
        if "type" in rope and rope.setdefault("rope_type", rope["type"]) == rope["type"]:
            del rope["type"]
        if rope.get("rope_type") == "default":
            del rope["rope_type"]
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in rope and values.setdefault(key, rope[key]) == rope[key]:
                del rope[key]
        if rope and values.setdefault("rope_parameters", rope) != rope:
            values[name] = rope
    return values


def _scales_by_length(config: Mapping[str, Any]) -> bool:
    """Whether the rotation depends on `max_position_embeddings`, which is otherwise only a limit."""
    rope = repr([config.get("rope_parameters"), config.get("rope_scaling")])
    if "yarn" in rope:
        return "original_max_position_embeddings" not in rope or "'factor'" not in rope
    return any(kind in rope for kind in ("dynamic", "long_factor", "fope"))


def _plain(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return re.sub(r" at 0x\w+", "", str(value))


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
