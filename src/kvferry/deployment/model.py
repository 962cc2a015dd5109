"""What the engines' rules ask about a model."""

from dataclasses import dataclass

from kvferry.models.geometry import Cache, Geometry
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import PRESETS

_EXPERT_KEYS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts", "ffn_config.moe_num_experts")
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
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
        """Whether it is known to have no experts. A preset holds only what shapes the cache, so it is never."""
        return not self.is_preset and not self.config.get(*_EXPERT_KEYS)

    @property
    def num_mtp_modules(self) -> int | None:
        """None for a preset, which does not say."""
        return None if self.is_preset else self._count(*_MTP_KEYS) or 0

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
