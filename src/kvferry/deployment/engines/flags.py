"""What vLLM and SGLang have in common: flags, from a command line or a recipe, and how they shard a model."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Literal, TypeVar, get_args

from kvferry.deployment.description import Problems, Setting
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader, same
from kvferry.deployment.section import Section, settings_of
from kvferry.deployment.serving_keys import FloatDtype

T = TypeVar("T")
ModelDtype = Literal["auto", "half", "float16", "bfloat16", "float", "float32"]
_WITH_SUFFIX = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kmKM])")
_SUFFIXES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "context_length")
_FLAGS_WITH_ONE_VALUE = ("config", "host", "port")
"""Common ones that have no field."""


def read_flags(reader: Reader, section: Section, cls: type[T]) -> tuple[T, dict[str, Setting]]:
    """Fills a dataclass whose fields are flags. Its `KEYS` gives the key of `Servers` that a flag stands for.

    Its `UNWRAP` has a function for each flag of whose value only a part is read.
    """
    relative = Reader()
    values = _normalised(relative, section.keys, cls)
    for name, unwrap in getattr(cls, "UNWRAP", {}).items():
        if name in values:
            values[name] = unwrap(values[name])
    flags = relative.read(cls, values)
    for name, text in relative.errors.items():
        text = re.sub(r"mean (\S+)\?", lambda match: f"mean {spelled(match[1])}?", text)
        reader.error(path_of_flag(section, name), text.replace("unknown key", "unknown flag"))
    keys = getattr(cls, "KEYS", {})
    settings = {}
    for name, setting in settings_of(relative, "").items():
        settings[keys.get(name, spelled(name))] = replace(setting, path=path_of_flag(section, name), name=spelled(name))
    return flags, settings


def num_values(flag: str, cls: Any) -> int | None:
    """How many words a flag takes on a command line. None: any number, for all that is known."""
    types = {field.name: field.type for field in fields(cls)}
    name = _full_name(flag, list(types), cls).removeprefix("no_")
    if name in _FLAGS_WITH_ONE_VALUE:
        return 1
    if types.get(name, object) is object:
        return None
    return 0 if bool in (types[name], *get_args(types[name])) else 1


def spelled(name: str) -> str:
    """A field's name as a flag: `--block-size`, `--speculative-config.method`."""
    flag, dot, inner = name.partition(".")
    return name if name.startswith("-") else f"--{flag.replace('_', '-')}{dot}{inner}"


def path_of_flag(section: Section, name: str) -> str:
    """Where the user wrote a flag, or would. A recipe has it without the leading dashes."""
    return section.prefix + (spelled(name).removeprefix("--") if section.in_recipe else spelled(name))


def float_dtype(name: ModelDtype) -> FloatDtype:
    if name == "half":
        return "float16"
    if name == "float":
        return "float32"
    return name


def layer_partition(reader: Reader, section: Section, variable: str, num_stages: int) -> tuple[int, ...]:
    """The layers of each pipeline stage, from a variable such as `31,30`. Empty if it is not set."""
    text = section.environment.get(variable)
    if text is None:
        return ()
    counts = [count.strip() for count in text.split(",")]
    if len(counts) != num_stages or not all(re.fullmatch(r"[1-9]\d{0,5}", count) for count in counts):
        reader.error(f"{section.path} {variable}", f"needs a number of layers for each of the {num_stages} stages")
        return ()
    return tuple(int(count) for count in counts)


def head_problems(flag: str, tp: int, model: Model) -> Problems:
    """Both engines give every rank as many query heads, and either as many KV heads or a copy of one."""
    if model.num_query_heads and model.num_query_heads % tp:
        yield flag, f"the model's {model.num_query_heads} attention heads do not divide among {tp} ranks"
    for num_heads in model.kv_head_counts:
        if num_heads % tp and tp % num_heads:
            yield flag, f"the model's {num_heads} KV heads neither divide among {tp} ranks nor repeat evenly"


def _normalised(reader: Reader, written: Mapping[str, object], cls: Any) -> dict[str, object]:
    """One key for each flag, whatever its spelling, with JSON and `--flag.key` as nested mappings."""
    names = [field.name for field in fields(cls)]
    keys: dict[str, object] = {}
    for flag, value in written.items():
        flag, _, inner = flag.partition(".")
        name = _full_name(flag, names, cls)
        if name.startswith("no_") and name[3:] in [*names, *cls.INERT]:
            if same(value, False):
                continue
            name, value = name[3:], "false"
        if inner:
            value = _with_entry(keys.get(name), inner, value)
        elif name == "max_model_len" and value in ("auto", "-1"):
            # The length then depends on the GPU. The choice is kept as an unknown flag, so that a notice names it.
            keys[f"{name}={value}"] = "true"
            value = None
        elif name in names and isinstance(value, str):
            value = _parsed(reader, name, value)
        keys[name] = value
    return keys


def _with_entry(mapping: object, path: str, value: object) -> dict[str, object]:
    """A copy with a value at a path such as `a.b`."""
    entries = mapping if isinstance(mapping, dict) else {}
    key, _, inner = path.partition(".")
    return entries | {key: _with_entry(entries.get(key), inner, value) if inner else value}


def _full_name(flag: str, names: list[str], cls: Any) -> str:
    """argparse takes any start of a flag that fits only one."""
    name = flag.lower() if flag.startswith("-") else flag.lower().replace("-", "_")
    known = [*names, *cls.ALIASES, *cls.INERT]
    if name not in known and name not in cls.SLIPS:
        longer = [other for other in known if other.startswith(name)]
        shortest = min(longer, key=len, default=name)
        if all(other.startswith(shortest) for other in longer):
            name = shortest
    return str(cls.ALIASES.get(name, name))


def _parsed(reader: Reader, name: str, text: str) -> object:
    number = _WITH_SUFFIX.fullmatch(text)
    if number and name in _TOKEN_COUNTS:
        return str(int(float(number[1]) * _SUFFIXES[number[2]]))
    if not name.endswith("_config"):
        return text
    try:
        return _as_text(json.loads(text))
    except (ValueError, RecursionError) as error:
        reader.error(name, f"is not JSON ({error}); on a command line, put it in single quotes")
        return None


def _as_text(value: object) -> object:
    """JSON as `load_yaml` would return it."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return None if value is None else str(value)
