"""The receiving side of the scheduler: a request with a ticket loads its prompt, recomputes it, or is refused.

Only a ticket that shows a fault of the deployment is refused: it is missing or not signed with our key, or this server
does not load. A genuine ticket that is of no use is an ordinary event, so the request recomputes, unless that would
take media which only prefill was given. A turn's ticket, on prefill, is never refused.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvferry.engines.ticket import TURN_FIELD, Media, Ticket, TicketError, TicketIssuer
from kvferry.engines.vllm import last_token, media, tracing, turn_match, versions
from kvferry.engines.vllm.claims import NO_OFFER, Claim, Claims, Recompute
from kvferry.engines.vllm.commands import StepCommands, logger
from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup, partial_blocks, receive_arguments, state_blocks
from kvferry.engines.vllm.identity import Origin, prompt_context
from kvferry.engines.vllm.misses import Miss
from kvferry.engines.vllm.request_ids import is_later_prompt
from kvferry.engines.vllm.side_transfers import SideTransfers

_LATER_PROMPT = Recompute("later_prompt", "vLLM returns a ticket only for the first prompt of a call")
_USED = Recompute("used", "the ticket was already used")
_PROMPT_LOGPROBS = Recompute("prompt_logprobs", "prompt log-probabilities need every token computed")
_NO_MATCH = Recompute("no_match", "it shares nothing that can be loaded with the last turn")
_NO_MEDIA = "it would have to compute from media that only prefill was given"
_EXPECTED = (NO_OFFER, _LATER_PROMPT, _USED, _PROMPT_LOGPROBS, _NO_MATCH)


@dataclass
class _Load:
    """Kept apart from the request's kv_transfer_params, which a client writes."""

    request: Any
    claim: Claim | None = None
    refusal: str | None = None
    recompute: Recompute | None = None
    turn_end: int | None = None
    """Of a turn's load: how many tokens of the offer it can use."""
    num_computed: int = 0
    """The prefix hit, when vLLM last asked."""
    loading: bool = False
    is_cancelled: bool = False
    """Whether prefill has cancelled the offer during the load."""
    partial_blocks: set[int] = field(default_factory=set)
    """Kept out of the prefix cache, since a shorter hit would read what the load has left unwritten."""


class Loads:
    cache_manager: Any
    vllm_scheduler: Any

    def __init__(
        self,
        vllm_config: Any,
        groups: list[KVCacheGroup],
        tickets: TicketIssuer,
        turn_threshold: int,
        side: SideTransfers,
        commands: StepCommands,
    ) -> None:
        self.records: list[dict[str, Any]] = []
        """For vLLM's metrics, until the connector takes them."""
        self._turn_threshold = turn_threshold
        self._commands = commands
        self._vllm_config = vllm_config
        self._config = vllm_config.kv_transfer_config
        self._prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self._groups = groups
        self._tickets = tickets
        self._num_needed = last_token.num_needed_by_decode(vllm_config, groups)
        self._loads: dict[str, _Load] = {}
        self._claims = Claims(tickets, side, commands, self._noticed)
        self._media_ends: dict[str, int] = {}
        """Of each request that lacks its media, until it ends: it must compute no earlier token, even if preempted."""

    @property
    def num_open(self) -> int:
        return len(self._loads)

    def add(self, request: Any, params: Mapping[str, Any]) -> None:
        load = self._loads[request.request_id] = _Load(request)
        if media.has_placeholders(request):
            self._media_ends[request.request_id] = media.end_of_media(request)
        if not params.get("do_remote_prefill"):
            load.recompute = NO_OFFER
            return
        if not self._config.is_kv_consumer:
            load.refusal = f"this server's kv_role is {self._config.kv_role}, so it loads nothing"
            return
        try:
            ticket = self._tickets.read(params)
        except TicketError as error:
            load.refusal = str(error)
            return
        if is_later_prompt(request):
            load.recompute = _LATER_PROMPT  # and leaves the offer alone: the first prompt may be on another engine
            return
        load.claim = self._claims.join(ticket, request.request_id)
        self._judge(load, load.claim.ticket if load.claim else ticket)

    def add_turn(self, request: Any, params: Mapping[str, Any]) -> None:
        load = self._loads[request.request_id] = _Load(request, turn_end=0)
        try:
            ticket = self._tickets.read(params, TURN_FIELD)
            if ticket.prefixes is None:
                raise TicketError(f"{TURN_FIELD} is not the ticket of a turn")
        except TicketError as error:
            load.recompute = Recompute("invalid", str(error))
            return
        if is_later_prompt(request):
            load.recompute = _LATER_PROMPT
            return
        load.claim = self._claims.join(ticket, request.request_id)
        load.turn_end = turn_match.num_loadable(request, ticket, self._groups, self._vllm_config)
        unusable = _PROMPT_LOGPROBS if versions.skips_loads(request) else None if load.turn_end else _NO_MATCH
        load.recompute = (load.claim.recompute if load.claim else _USED) or unusable

    def num_external_tokens(self, request: Any, num_computed: int) -> int | None:
        num_external = self._num_to_load(request, num_computed)
        media_end = self._media_ends.get(request.request_id)
        if media_end is None or num_external is None:
            return num_external
        if media_end <= min(num_computed + num_external, request.num_tokens - 1):
            return num_external
        del self._media_ends[request.request_id]  # vLLM's failure policy decides from here on
        load = self._loads.setdefault(request.request_id, _Load(request))
        load.refusal = f"{_NO_MEDIA}: {load.recompute.reason}" if load.recompute else _NO_MEDIA
        load.recompute = None
        return self._num_to_load(request, num_computed)

    def allocated(self, request: Any, block_ids: BlockIds, num_external: int) -> None:
        """The request has blocks: to load into if `num_external`, else to compute in."""
        request_id, commands = request.request_id, self._commands
        load = self._loads.get(request_id)
        if load is None:
            return
        claim = load.claim
        if not num_external:
            if claim and claim.spent and not load.loading:
                load.recompute = load.recompute or _USED
            self._count(load)
            self._end(load)
            return
        load.loading = True
        if load.refusal:
            commands.refusals[request_id] = load.refusal
            load.refusal = None
        elif claim:
            claim.spent, claim.loader = True, request_id
            ticket = claim.ticket
            start = load.num_computed  # vLLM may take fewer tokens than the ticket has
            arguments = receive_arguments(self._groups, block_ids, start, ticket.num_tokens, start + num_external)
            arguments |= {"id": ticket.id, "source": ticket.source, "tag": ticket.tag, "source_dp_rank": ticket.dp_rank}
            arguments["traceparent"] = tracing.traceparent(request)
            commands.transfers.append((request_id, "receive", arguments))
            commands.origins[request_id] = Origin(request.lora_request)
            load.partial_blocks = partial_blocks(self._groups, block_ids, start, ticket.num_tokens)
            if load.turn_end is not None:
                commands.optional.append(request_id)
                load.partial_blocks |= state_blocks(self._groups, block_ids, start + num_external)

    def step(self) -> None:
        self._claims.step()

    def missed(self, misses: Mapping[str, Miss]) -> None:
        self._commands.releases.extend(misses)
        for request_id, miss in misses.items():
            if load := self._loads.get(request_id):
                load.recompute = Recompute("offer_gone", miss.reason)
                load.is_cancelled |= miss.is_cancelled

    def ended(self, request_ids: Iterable[str]) -> None:
        """No worker writes to these requests' blocks any more. One that missed its offer starts again from nothing."""
        for request_id in request_ids:
            load = self._loads.get(request_id)
            if load is None or not load.loading:
                continue
            if load.recompute:
                self.cache_manager.free(load.request)
                load.request.num_computed_tokens = 0
                load.partial_blocks = set()
                if load.is_cancelled and load.claim and load.claim.given.is_open:
                    # vLLM would reserve blocks for it meanwhile, which the prompts that prefill does first may need.
                    self.vllm_scheduler._inflight_prefills.discard(load.request)
                    self._claims.await_next_attempt(load.claim)
                    self._loads[request_id] = _Load(load.request, load.claim)
            elif load.partial_blocks:  # vLLM would cache them next, and other requests may be scheduled before this one
                self.cache_manager.cache_blocks(load.request, load.request.num_computed_tokens)
                self.cache_manager.block_pool.evict_blocks(load.partial_blocks)

    def finish(self, request: Any) -> None:
        self._media_ends.pop(request.request_id, None)
        if load := self._loads.get(request.request_id):
            if load.loading:
                self._commands.cancels.append(request.request_id)
                if load.claim:
                    self._claims.abandon(load.claim)
            self._end(load)

    def _num_to_load(self, request: Any, num_computed: int) -> int | None:
        load = self._loads.get(request.request_id)
        if load is None or load.recompute:
            return 0
        if load.refusal:
            return int(request.num_tokens - num_computed)
        claim = load.claim
        if claim is None or load.loading:
            return 0
        if claim.ticket.is_open:
            return None  # prefill has not begun
        if not claim.spent:
            load.num_computed = num_computed
            if load.turn_end is None:
                return max(claim.ticket.num_tokens - num_computed, 0)
            return load.turn_end - num_computed if load.turn_end - num_computed >= self._turn_threshold else 0
        return None if claim.loader and self._prefix_caching else 0  # wait, and find the prompt in the prefix cache

    def _noticed(self, claim: Claim) -> None:
        for request_id in claim.request_ids:
            self._judge(self._loads[request_id], claim.ticket)

    def _judge(self, load: _Load, ticket: Ticket) -> None:
        claim = load.claim
        mismatch = None if ticket.is_open else self._match(load.request, ticket)
        load.recompute = mismatch or (claim.recompute if claim else _USED)
        load.refusal = claim.refusal if claim else None

    def _match(self, request: Any, ticket: Ticket) -> Recompute | None:
        """Why the offer is of no use to this request, if it is not."""
        try:
            ticket.check_prompt(request.all_token_ids[:], prompt_context(request, ticket.num_tokens))
            if ticket.media and (not request.mm_features or request.request_id in self._media_ends):
                self._adopt(request, ticket.media)
            else:
                media.check(request, ticket.media, self._vllm_config)
        except TicketError as error:
            return Recompute("other_prompt", str(error))
        if ticket.num_tokens > request.num_prompt_tokens - self._num_needed:
            return Recompute("other_cache", "prefill offers the last token too, which this cache cannot compute again")
        return _PROMPT_LOGPROBS if versions.skips_loads(request) else None

    def _adopt(self, request: Any, prefills_media: Media) -> None:
        """The request has only the tokens of its media, which are the same for any image of that size."""
        media.add_salt(request, prefills_media)
        # With M-RoPE, the position of every later token depends on the media's shapes.
        lacks_positions = not request.mm_features and self._vllm_config.model_config.uses_mrope
        self._media_ends[request.request_id] = request.num_prompt_tokens if lacks_positions else prefills_media.end

    def _end(self, load: _Load) -> None:
        """Forget the request."""
        del self._loads[load.request.request_id]
        if load.partial_blocks:  # its first step may have filled one, and so cached it
            self.cache_manager.block_pool.evict_blocks(load.partial_blocks)
        if load.claim:
            self._claims.leave(load.claim, load.request.request_id)

    def _count(self, load: _Load) -> None:
        recompute = load.recompute
        if load.turn_end is not None:
            outcome = recompute.cause if recompute else "loaded" if load.loading else "not_needed"
            self.records.append({"kind": "turn", "outcome": outcome})
        elif recompute:
            self.records.append({"kind": "recompute", "outcome": recompute.cause})
        if recompute and recompute.cause != "offer_gone":  # of which the workers have warned
            level = logging.INFO if recompute in _EXPECTED else logging.WARNING
            line = "Request %s computes what the prefix cache lacks of its prompt: %s"
            logger.log(level, line, load.request.request_id, recompute.reason)
