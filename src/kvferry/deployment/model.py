"""What the engines' rules ask about a model."""

import re
from dataclasses import dataclass

from kvferry.models.geometry import Cache, Geometry
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import PRESETS

_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_ROPES_THAT_EXTEND = ("linear", "dynamic")


@dataclass(frozen=True)
class Model:
    """A config, and the cache that one side keeps for it."""

    config: ModelConfig
    geometry: Geometry

    @property
    def _caches(self) -> list[Cache]:
        return [cache for group in self.geometry.groups for cache in group.caches]

    @property
    def has_mla(self) -> bool:
        return any(cache.role == "latent" for cache in self._caches)

    @property
    def has_indexer(self) -> bool:
        return any(cache.role == "indexer_k" for cache in self._caches)

    @property
    def has_state(self) -> bool:
        return any(group.state for group in self.geometry.groups)

    @property
    def mixes_windows_with_full_attention(self) -> bool:
        return {bool(group.window) for group in self.geometry.groups if not group.state} == {True, False}

    @property
    def is_compressed(self) -> bool:
        return any(group.tokens_per_entry > 1 for group in self.geometry.groups)

    @property
    def kv_head_counts(self) -> list[int]:
        """The numbers of KV heads that its attention layers have. Empty under MLA."""
        return sorted({cache.axes["head"] for cache in self._caches if cache.role == "key" and "head" in cache.axes})

    @property
    def num_query_heads(self) -> int | None:
        return self._count("num_attention_heads", "n_head")

    @property
    def is_dense(self) -> bool:
        """Whether it is known to have no experts. A preset does not say, and MLA's families have them by default."""
        if self.is_preset or self.has_mla:
            return False
        names = [self.config.model_type, *(key for key, value in self.config.keys.items() if value)]
        return not any(_EXPERTS.search(name) for name in names) and not self.config.get("ffn_config.moe_num_experts")

    @property
    def is_preset(self) -> bool:
        return self.config.name in PRESETS

    @property
    def max_length(self) -> int | None:
        """The longest sequence that vLLM allows, if the config gives one."""
        length = self._count("model_max_length") or self._count(*_LENGTH_KEYS)
        kind = self.config.get("rope_parameters.rope_type", "rope_scaling.rope_type", "rope_scaling.type")
        factor = self.config.get("rope_parameters.factor", "rope_scaling.factor")
        if length and kind in _ROPES_THAT_EXTEND and isinstance(factor, int | float):
            return length if "gemma3" in self.config.model_type else int(length * factor)
        return length

    def _count(self, *keys: str) -> int | None:
        value = self.config.get(*keys)
        return value if isinstance(value, int) and value > 0 else None
