"""Checked access to a config.json."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from kvferry.errors import UsageError

_LARGEST = 2**24
_NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
_DTYPES = {
    "bfloat16": "bfloat16", "bf16": "bfloat16", "float16": "float16", "fp16": "float16", "half": "float16",
    "float32": "float32", "fp32": "float32", "float": "float32",
}  # fmt: skip


class ModelConfig:
    """The language model's keys, also where a multimodal config nests them.

    `quant_document` is the checkpoint's hf_quant_config.json, if it has one. Every error is a UsageError.
    """

    def __init__(
        self, name: str, document: object, quant_document: object = None, notices: tuple[str, ...] = ()
    ) -> None:
        self.name = name
        self.quant_document = quant_document
        self.notices = notices
        if not isinstance(document, dict):
            raise self.error("must be a JSON object")
        self.levels: list[dict[str, Any]] = [document]
        """The language model's object, then each object around it."""
        while nested := [self.levels[0][key] for key in _NESTS if isinstance(self.levels[0].get(key), dict)]:
            self.levels.insert(0, nested[0])
        self.keys = self.levels[0]
        self._spellings: Mapping[str, str] = {}
        self.model_type = str(self.inherited("model_type") or "")
        self.architecture = _architecture(document)
        named = next((level for level in self.levels if level.get("model_type") or _architecture(level)), document)
        self.language_architecture = _architecture(named)
        """The architecture of the innermost object that says what it is."""

    def with_keys(self, keys: dict[str, Any], spellings: Mapping[str, str] | None = None) -> Self:
        """A copy with other keys. `spellings` maps a usual key to the one that this config has in its place."""
        other = copy.copy(self)
        other.keys = keys
        other._spellings = self._spellings if spellings is None else spellings
        return other

    def error(self, text: str) -> UsageError:
        return UsageError(f"the config.json of {self.name} {text}")

    def inherited(self, *keys: str) -> Any:
        """The first of the keys that is set for the language model or, failing that, further out."""
        return next((level[key] for level in self.levels for key in keys if level.get(key) is not None), None)

    def get(self, *keys: str) -> Any:
        """The first of the keys that is set, or None. A dot reaches into a nested object."""
        return next(iter(self._given(keys).values()), None)

    def size(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """A whole number, under any of its names. Names that are set must agree."""
        given = self._given(keys)
        if not given and default is None:
            raise self.error(f"lacks {self._spellings.get(keys[0], keys[0])}")
        for key, value in given.items():
            if type(value) is not int or not least <= value <= _LARGEST:
                wanted = "a positive whole number" if least else "a whole number"
                raise self.error(f"has {key} = {value!r:.40}, where {wanted} is needed")
        if len(set(given.values())) > 1:
            raise self.error(f"has {' and '.join(f'{key} = {value}' for key, value in given.items())}, which disagree")
        size: int = next(iter(given.values()), default or 0)
        return size

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if value not in (None, True, False):
            raise self.error(f"has {key} = {value!r:.40}, where true or false is needed")
        return default if value is None else bool(value)

    def sequence(self, *keys: str) -> list[Any] | None:
        """A list of names or numbers, or a pattern's letters."""
        for key, value in self._given(keys).items():
            if not isinstance(value, list | str) or not all(isinstance(item, str | int) for item in value):
                raise self.error(f"has a {key} that is not a flat list")
            return list(value)
        return None

    @property
    def dtype(self) -> str:
        """The dtype of activations, and so of an unquantised cache."""
        return self.float_dtype("dtype", "torch_dtype") or "bfloat16"

    def float_dtype(self, *keys: str) -> str | None:
        """The float dtype that one of the keys names, here or further out."""
        value = self.inherited(*keys)
        if value in (None, "auto"):
            return None
        name = str(value).lower().removeprefix("torch.")
        if name not in _DTYPES:
            raise self.error(f"has {' or '.join(keys)} = {value!r:.40}, which is not bfloat16, float16 or float32")
        return _DTYPES[name]

    def _given(self, keys: tuple[str, ...]) -> dict[str, Any]:
        given = {}
        for usual in keys:
            for key in (self._spellings.get(usual, usual), usual):
                value: Any = self.keys
                for part in key.split("."):
                    value = value.get(part) if isinstance(value, dict) else None
                if value is not None and value != "auto":
                    given[key] = value
                    break
        return given


def _architecture(level: dict[str, Any]) -> str | None:
    names = level.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else None
