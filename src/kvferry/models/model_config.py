"""Checked access to a config.json."""

from typing import Any

from kvferry.errors import UsageError

_LARGEST = 2**24
_DTYPES = ("bfloat16", "float16", "float32")
# What transformers assumes where a published config leaves a key out.
_DEFAULTS = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {"sliding_window_pattern": 6, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "gpt_oss": {"sliding_window_pattern": 2},
    "qwen3_next": {"full_attention_interval": 4},
    "deepseek_v32": {"index_head_dim": 128},
}


class ModelConfig:
    """The language model's keys, also where a multimodal config nests them."""

    def __init__(self, name: str, document: object) -> None:
        self.name = name
        if not isinstance(document, dict):
            raise self.error("must be a JSON object")
        text = document.get("text_config")
        keys = document | text if isinstance(text, dict) else document
        self.model_type = str(keys.get("model_type"))
        self._keys: dict[str, Any] = _DEFAULTS.get(self.model_type, {}) | keys
        architectures = document.get("architectures")
        self.architecture = str(architectures[0]) if architectures and isinstance(architectures, list) else None

    def error(self, text: str) -> UsageError:
        return UsageError(f"the config.json of {self.name} {text}")

    def get(self, *keys: str) -> Any:
        """The first of the keys that is set, or None. A dot reaches into a nested object."""
        for key in keys:
            value: Any = self._keys
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None and value != "auto":
                return value
        return None

    def size(self, *keys: str, default: int | None = None) -> int:
        value = self.get(*keys)
        if value is None and default is None:
            raise self.error(f"lacks {keys[0]}")
        value = default if value is None else value
        if type(value) is not int or not 0 < value <= _LARGEST:
            raise self.error(f"has {keys[0]} = {value!r:.40}, where a positive whole number is needed")
        return value

    def sequence(self, *keys: str) -> list[Any] | None:
        """A list of names or numbers, or a pattern's letters."""
        value = self.get(*keys)
        if value is None:
            return None
        if not isinstance(value, list | str) or not all(isinstance(item, str | int) for item in value):
            raise self.error(f"has a {keys[0]} that is not a flat list")
        return list(value)

    @property
    def dtype(self) -> str:
        """The dtype of activations, and so of an unquantised cache."""
        dtype = self.get("dtype", "torch_dtype")
        return str(dtype) if dtype in _DTYPES else "bfloat16"

    @property
    def cache_quantisation(self) -> str | None:
        """`fp8` or `nvfp4`, where the checkpoint asks for a quantised cache."""
        bits = self.get("quantization_config.kv_cache_scheme.num_bits")
        name = str(self.get("quantization_config.kv_cache_quant_algo") or bits).lower()
        return {"fp8": "fp8", "8": "fp8", "nvfp4": "nvfp4", "4": "nvfp4"}.get(name)
