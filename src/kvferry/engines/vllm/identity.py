"""The scheduler's part of a cache's identity: a request's adapter, and the age of its oldest block."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from kvferry.engines.wrapping import wrap


class Origin(NamedTuple):
    """What a worker needs to tell what a request's cache was made with."""

    lora_request: Any = None
    step: int = 0
    """Of an offer: the step in which its oldest block was computed, or an earlier one."""


class RequestIdentity:
    """Lives in the scheduler, and numbers its steps from 1."""

    def __init__(self) -> None:
        self.step = 0
        self._cached_since: int | None = None  # the first step that computed since the prefix cache was reset

    def bind(self, cache_manager: Any) -> None:
        wrap(cache_manager, "reset_prefix_cache", self._reset_prefix_cache)

    def begin_step(self, computes: bool) -> None:
        self.step += 1
        if self._cached_since is None and computes:
            self._cached_since = self.step

    def oldest_step(self, request: Any) -> int:
        """For a request that begins or resumes in this step. A prefix hit may be as old as the prefix cache."""
        return (self._cached_since or 0) if request.num_computed_tokens else self.step

    def oldest_cached_step(self) -> int:
        """For a request that arrives now, whatever it will find in the prefix cache."""
        return self._cached_since or self.step + 1

    def _reset_prefix_cache(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        is_empty = reset(*args, **kwargs)
        if is_empty:
            self._cached_since = None
        return is_empty


def prompt_context(request: Any, num_tokens: int) -> bytes:
    """What decides the cache of the first `num_tokens` tokens, besides their ids and the media."""
    parts = []
    if request.lora_request:
        parts.append(f"lora:{request.lora_request.lora_name}")
    if request.prompt_embeds is not None:
        parts.append(hashlib.sha256(request.prompt_embeds[:num_tokens].float().numpy().tobytes()).hexdigest())
    return "\0".join(parts).encode(errors="replace")
