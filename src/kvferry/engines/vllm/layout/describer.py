"""A layer's cache tensor as Buffers."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from kvferry import Buffer
from kvferry.engines.names import Place, TensorParallel
from kvferry.engines.vllm.layout.backends import Layout, layout_of
from kvferry.engines.vllm.layout.layer import Layer, UnknownLayout
from kvferry.engines.vllm.layout.numbering import Name, Numbering
from kvferry.engines.vllm.layout.state import state


@dataclass(frozen=True)
class LayerDescriber:
    """Describes one worker's caches. `modules` are the model's attention and state layers by name."""

    modules: Mapping[str, Any]
    model_config: Any
    num_blocks: int
    tp_rank: int = 0
    tp_size: int = 1
    conv_dim_first: bool = False
    speculative_config: Any = None
    in_model: Collection[str] = ()
    """The names of those modules that are parts of the model itself."""

    def place(self, name: str) -> Place:
        return self._numbering.place(Name.parse(name), name in self.in_model)

    def buffers(self, name: str, spec: Any, cache: Any) -> list[Buffer]:
        """Their token axis counts rows of `spec.tokens_per_state` tokens. Raises UnknownLayout, alike on all ranks."""
        layout = self._layout(name, spec)
        if cache.ndim != 4 or cache.shape[0] % self.num_blocks:
            raise UnknownLayout(name, f"its shape is {tuple(cache.shape)}, for {self.num_blocks} blocks")
        layer = Layer(
            name=name,
            module=self.modules[name],
            spec=spec,
            pages=cache.unflatten(0, (self.num_blocks, -1)),
            tp=TensorParallel(self.tp_rank, self.tp_size),
            total_kv_heads=partial(self._total_kv_heads, name),
            conv_dim_first=self.conv_dim_first,
        )
        place = replace(self.place(name), prefix=self._role_prefix(name))
        return [view.at(place) for view in layout(layer)]

    def _layout(self, name: str, spec: Any) -> Layout:
        module = self.modules.get(name)
        if module is not None and hasattr(spec, "mamba_type"):
            return state
        if module is None or not hasattr(module, "get_attn_backend"):
            raise UnknownLayout(name, "it has no attention backend")
        backend = module.get_attn_backend()
        layout = layout_of(backend)
        if layout is None:
            # A model's own backend cannot be swapped for another.
            hint = "" if backend.__module__.startswith("vllm.models.") else "another --attention-backend"
            raise UnknownLayout(name, f"its backend is {backend.__name__}", hint)
        return layout

    def _role_prefix(self, name: str) -> str:
        """Empty for most caches, so that their roles are those of other engines."""
        place = self.place(name)
        if Name.parse(name).is_in_encoder:
            return place.prefix
        prefix = place.prefix if self._cache_counts[self._cache_kind(name)] > 1 else ""
        # One kind of drafter has no use for another's cache.
        if place.is_draft and self.speculative_config:
            return f"{self.speculative_config.method}.{prefix}"
        return prefix

    def _cache_kind(self, name: str) -> tuple[int, bool, object]:
        """Equal for caches of one layer that have the same roles, as LongCat's two attentions."""
        place, module = self.place(name), self.modules[name]
        layout = layout_of(module.get_attn_backend()) if hasattr(module, "get_attn_backend") else None
        return place.layer, place.is_draft, layout or type(module)

    def _total_kv_heads(self, name: str) -> int:
        """From the config, since a layer knows only its own rank's."""
        place, config = self.place(name), self.model_config
        num_layers = config.get_total_num_hidden_layers()
        number = place.layer - num_layers if place.is_draft else place.layer % num_layers
        if place.is_draft:
            config = getattr(self.speculative_config, "draft_model_config", None) or config
        if Name.parse(name).is_in_encoder:
            raise UnknownLayout(name, "the number of its encoder's KV heads is not known")
        total: int = config.model_arch_config[number].total_num_kv_heads
        # vLLM's summary of the config leaves out that some models give their window layers other heads.
        text_config = getattr(config, "hf_text_config", None)
        other_layers = getattr(text_config, "attention_other_setting", None) or {}
        if other_layers.get("num_attention_groups", total) != total:
            raise UnknownLayout(name, "the number of KV heads differs from layer to layer")
        if getattr(self.modules[name], "sliding_window", None):
            return getattr(text_config, "swa_num_key_value_heads", None) or total
        return total

    @cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self.modules, self.model_config.get_total_num_hidden_layers())

    @cached_property
    def _cache_counts(self) -> Counter[tuple[int, bool, object]]:
        return Counter(self._cache_kind(name) for name in self.modules if not Name.parse(name).is_in_encoder)
