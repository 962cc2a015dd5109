"""What a worker says of its prefix cache."""

from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

_VLLM_INFO = "vllm:cache_config_info{"


@dataclass(frozen=True)
class PrefixCache:
    max_tokens: int | None = None
    """None if it does not say."""
    obstacle: str | None = None
    """Why a request cannot count on finding an earlier one's prefix there."""


NO_PREFIX_CACHE = PrefixCache(obstacle="it keeps no prefix cache")


def of_vllm(metrics: str) -> PrefixCache:
    """From the page at its `/metrics`, which has a line for each data-parallel engine. Raises ValueError."""
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(_VLLM_INFO))
    engines = [sample.labels for family in text_string_to_metric_families(lines) for sample in family.samples]
    if any(labels.get("enable_prefix_caching") == "False" for labels in engines):
        return NO_PREFIX_CACHE
    sizes = [labels.get("kv_cache_size_tokens", "") for labels in engines]
    max_tokens = sum(int(size) for size in sizes if size.isdecimal()) or None
    if len(engines) > 1:
        return PrefixCache(max_tokens, f"vLLM chooses among its {len(engines)} data-parallel engines' caches")
    return PrefixCache(max_tokens)
