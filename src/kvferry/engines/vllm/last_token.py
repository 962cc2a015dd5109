"""How much of a prompt decode must compute itself, since it samples from the last token."""

from collections.abc import Sequence
from typing import Any

from kvferry.engines.vllm.groups import KVCacheGroup, can_step_back


def must_cut_prompt(groups: Sequence[KVCacheGroup]) -> bool:
    """Whether prefill must stop where its offer ends: state and rings hold nothing of an earlier moment."""
    return any(group.kind in ("state", "ring") or group.replayed for group in groups)


def num_left_by_prefill(vllm_config: Any, groups: Sequence[KVCacheGroup]) -> int:
    """How many of a prompt's last tokens an offer leaves out. A drafter of several modules has guessed at them."""
    # Without vLLM's hybrid cache manager this side keeps all tokens of a window model, but decode may not.
    whole = can_step_back(groups) and not has_window(vllm_config.model_config)
    return int(max(0 if whole else 1, vllm_config.num_prefill_lookahead_tokens - 1))


def num_needed_by_decode(vllm_config: Any, groups: Sequence[KVCacheGroup]) -> int:
    """How many tokens an offer must leave out. A drafter needs none: what it lacks costs only accepted drafts."""
    if must_cut_prompt(groups):
        return 1
    only_drafter_has_window = vllm_config.speculative_config and not has_window(vllm_config.model_config)
    return 0 if can_step_back(groups) or only_drafter_has_window else 1


def has_window(model_config: Any) -> bool:
    return bool(model_config.get_sliding_window() or model_config.attention_chunk_size)
