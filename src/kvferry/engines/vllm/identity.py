"""The scheduler's part of a cache's identity: a request's media and adapter, and the age of its oldest block."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from kvferry.engines.fingerprint import as_bytes
from kvferry.engines.ticket import Ticket, TicketError
from kvferry.engines.vllm.wrapping import wrap


class Origin(NamedTuple):
    """What a worker needs to tell what a request's cache was made with."""

    lora_request: Any = None
    step: int = 0
    """Of an offer: the step in which its oldest block was computed, or an earlier one."""


class RequestIdentity:
    """Lives in the scheduler, and numbers its steps from 1."""

    def __init__(self, vllm_config: Any) -> None:
        self.step = 0
        self._vllm_config = vllm_config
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

    def context(self, request: Any, num_tokens: int) -> bytes:
        """All but the token ids that decides the cache of the first `num_tokens` tokens.

        Without its processor cache, this server or its peer may number the media, so then their contents count.
        """
        by_content = self._has_media_data(request) and self._lacks_processor_cache()
        return _context(request, num_tokens, by_content=by_content)

    def check_prompt(self, request: Any, ticket: Ticket) -> None:
        """Raise TicketError unless the ticket is for this request, whichever way prefill has named its media."""
        prompt = request.all_token_ids[:]
        has_data = self._has_media_data(request)
        is_numbered = has_data and self._numbers_media()
        if has_data and not is_numbered:
            with suppress(TicketError):
                return ticket.check_prompt(prompt, _context(request, ticket.num_tokens, by_content=False))
        try:
            return ticket.check_prompt(prompt, _context(request, ticket.num_tokens, by_content=has_data))
        except TicketError as error:
            if is_numbered:
                raise TicketError(f"{error}, or prefill lacks this server's --mm-processor-cache-gb 0") from None
            raise

    def _has_media_data(self, request: Any) -> bool:
        """A cache may hold an item back, or give its address. With an encoder elsewhere, it may hold only its sizes."""
        items = [feature.data for feature in request.mm_features]
        if not items or any(item is None or "address" in item for item in items):
            return False
        return not self._vllm_config.ec_transfer_config

    def _lacks_processor_cache(self) -> bool:
        return bool(self._vllm_config.model_config.multimodal_config.mm_processor_cache_gb == 0)

    def _numbers_media(self) -> bool:
        """With both its caches off, vLLM names an image by a counter of its own process, and not by a hash."""
        return self._lacks_processor_cache() and not self._vllm_config.cache_config.enable_prefix_caching

    def _reset_prefix_cache(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        is_empty = reset(*args, **kwargs)
        if is_empty:
            self._cached_since = None
        return is_empty


def _context(request: Any, num_tokens: int, *, by_content: bool) -> bytes:
    parts = []
    for feature in request.mm_features:
        name = _hash_item(feature.data) if by_content else feature.identifier
        parts.append(f"{feature.mm_position.offset}:{name}")
    if request.lora_request:
        parts.append(f"lora:{request.lora_request.lora_name}")
    if request.prompt_embeds is not None:
        parts.append(hashlib.sha256(request.prompt_embeds[:num_tokens].float().numpy().tobytes()).hexdigest())
    return "\0".join(parts).encode(errors="replace")


def _hash_item(fields: Any) -> str:
    return ",".join(f"{name}={_hash_data(fields[name].data)}" for name in sorted(fields))


def _hash_data(data: Any) -> str:
    """Of all the bytes of a tensor, or of nested lists of them."""
    import torch

    if isinstance(data, list | tuple):
        return f"[{','.join(map(_hash_data, data))}]"
    if not isinstance(data, torch.Tensor):
        return repr(data)
    content = as_bytes(data.cpu()).numpy()
    return f"{list(data.shape)}{hashlib.sha256(content).hexdigest()}"
