"""Decode's side of the scheduler for the next turn: offers a prompt and its answer, until it needs the blocks."""

import functools
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvferry.engines import rooms
from kvferry.engines.ticket import TicketIssuer
from kvferry.engines.vllm import prefixes
from kvferry.engines.vllm.commands import SideEnd, SideStart, logger
from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup, send_arguments, slots_of
from kvferry.engines.vllm.identity import Origin, RequestIdentity
from kvferry.engines.vllm.request_ids import is_later_prompt, parent_of
from kvferry.engines.vllm.side_transfers import SideTransfers
from kvferry.engines.vllm.window_pins import cut_to_windows
from kvferry.engines.wrapping import wrap
from kvferry.vllm_settings import TurnSettings


@dataclass
class _Offer:
    number: int
    params: dict[str, Any]
    block_ids: list[int]
    expires: float


class TurnOffers:
    """`max_offers` leaves room among the workers' transfers."""

    def __init__(
        self,
        vllm_config: Any,
        settings: TurnSettings,
        max_offers: int,
        groups: Sequence[KVCacheGroup],
        tickets: TicketIssuer,
        identity: RequestIdentity,
        side: SideTransfers,
    ) -> None:
        self._vllm_config = vllm_config
        self._settings = settings
        self._max_offers = max_offers
        self._groups = groups
        self._tickets = tickets
        self._identity = identity
        self._side = side
        self._has_state = any(group.kind == "state" for group in groups)
        self._is_on = settings.bidirectional_kv_xfer
        if self._is_on and (obstacle := self._lasting_obstacle()):
            logger.warning("This server keeps nothing for the next turn, despite bidirectional_kv_xfer: %s", obstacle)
            self._is_on = False
        self._origins: dict[str, Origin] = {}  # of each unfinished request that may be offered
        self._offers: dict[tuple[str, float], _Offer] = {}  # by parent, oldest first
        self._num_offers_of: Counter[int] = Counter()  # by block
        self._leaving: dict[int, _Offer] = {}  # cancelled, and not yet ended on all workers
        self._num_to_give_up = 1
        self._is_short = False
        self._has_unpinned_early = False

    def bind(self, cache_manager: Any) -> None:
        self._cache_manager = cache_manager
        if self._is_on:
            self._max_blocks = self._settings.decoder_kv_blocks_fraction * cache_manager.block_pool.num_gpu_blocks
            wrap(cache_manager, "allocate_slots", self._allocate_slots)
            wrap(cache_manager, "reset_prefix_cache", self._reset_prefix_cache)

    @property
    def is_freeing(self) -> bool:
        return bool(self._leaving)

    def add(self, request: Any) -> None:
        if self._is_on and request.prompt_embeds is None and not is_later_prompt(request):
            self._origins[request.request_id] = Origin(request.lora_request, self._identity.oldest_cached_step())

    def finish(self, request: Any, block_ids: BlockIds, address: str, *, has_answer: bool) -> dict[str, Any] | None:
        """The answer's kv_transfer_params. Pins keep the blocks, so vLLM may free the request."""
        origin = self._origins.pop(request.request_id, None)
        if origin is None or not has_answer:
            return None
        # An answer has room for one ticket, so the n samples of a prompt share one offer.
        offer = self._offers.get(parent_of(request)) or self._offer(request, block_ids, address, origin)
        return dict(offer.params) if offer else None

    def step(self) -> None:
        while self._offers and next(iter(self._offers.values())).expires <= time.monotonic():
            self._give_up_oldest()
        if not self._is_short and not self._leaving:
            self._num_to_give_up = 1
        self._is_short = False

    def _lasting_obstacle(self) -> str | None:
        if any(group.kind == "ring" or group.replayed or group.forgets_answer for group in self._groups):
            return "its cache of an answer is not what prefill would compute, or cannot be continued"
        if self._has_state and self._vllm_config.speculative_config:
            return "speculation leaves recurrent state beyond the answer's end"
        return None

    def _offer(self, request: Any, block_ids: BlockIds, address: str, origin: Origin) -> _Offer | None:
        # The last token has no cache yet, unless a further step is in flight. State is then beyond it.
        num_tokens = request.num_computed_tokens if self._has_state else request.num_tokens - 1
        tables, has_gap = cut_to_windows(self._cache_manager, self._groups, block_ids, num_tokens)
        if has_gap or not 0 < num_tokens <= min(request.num_computed_tokens, request.num_tokens):
            logger.info("Request %s keeps nothing: its cache does not end where its answer does", request.request_id)
            return None
        arguments = send_arguments(self._groups, tables, num_tokens)
        slots = slots_of(arguments["blocks"])
        if len(slots) > self._max_blocks:
            logger.info("Request %s keeps nothing: it exceeds decoder_kv_blocks_fraction", request.request_id)
            return None
        id, ttl_s = rooms.transfer_id(rooms.new_room()), self._settings.decoder_kv_blocks_ttl
        digests = prefixes.digest(request, id, num_tokens, self._vllm_config)
        tag = hashlib.sha256(b"turn" + digests).digest()
        parent = parent_of(request)
        start = SideStart("turn", request.request_id, arguments | {"id": id, "tag": tag, "keep_s": ttl_s}, origin)
        number = self._side.start(start, functools.partial(self._ended, parent))
        self._side.pin(number, slots)
        params = self._tickets.issue_turn(id, address, num_tokens, tag, digests, ttl_s)
        offer = self._offers[parent] = _Offer(number, params, slots, time.monotonic() + ttl_s)
        self._num_offers_of.update(slots)
        while len(self._num_offers_of) > self._max_blocks or len(self._offers) > self._max_offers:
            self._give_up_oldest()
        return offer

    def _give_up_oldest(self) -> None:
        offer = self._remove(next(iter(self._offers)))
        self._leaving[offer.number] = offer
        self._side.cancel(offer.number)

    def _remove(self, parent: tuple[str, float]) -> _Offer:
        offer = self._offers.pop(parent)
        for block_id in offer.block_ids:
            self._num_offers_of[block_id] -= 1
            if not self._num_offers_of[block_id]:
                del self._num_offers_of[block_id]
        return offer

    def _ended(self, parent: tuple[str, float], end: SideEnd) -> None:
        if self._leaving.pop(end.number, None) is None:
            self._remove(parent)
        if not self._leaving:
            self._has_unpinned_early = False

    def _allocate_slots(self, allocate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """vLLM does not say how many blocks it lacks, so each round gives up twice as many offers as the last."""
        blocks = None if self._has_unpinned_early else allocate(*args, **kwargs)
        if blocks is None:
            self._is_short = True
            if self._offers and not self._leaving:
                for _ in range(min(self._num_to_give_up, len(self._offers))):
                    self._give_up_oldest()
                self._num_to_give_up = 2 * len(self._leaving)
        return blocks

    def _reset_prefix_cache(self, reset: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """A reset needs all blocks free now. So none is given out again until the workers have cancelled."""
        while self._offers:
            self._give_up_oldest()
        if self._leaving and self._has_all_used_blocks():
            self._has_unpinned_early = True
            for number in self._leaving:
                self._side.unpin(number)
        return reset(*args, **kwargs)

    def _has_all_used_blocks(self) -> bool:
        block_pool = self._cache_manager.block_pool
        num_pins = Counter(block_id for offer in self._leaving.values() for block_id in offer.block_ids)
        return all(block.is_null or block.ref_cnt == num_pins[block.block_id] for block in block_pool.blocks)
