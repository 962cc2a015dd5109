"""Decode's side of the scheduler: a request with a ticket loads its prompt, recomputes it, or is refused.

Only a ticket that shows a fault of the deployment is refused: it is missing or not signed with our key, or this server
does not load. A genuine ticket that is of no use is an ordinary event, so the request recomputes, unless that would
take media which only prefill was given.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvferry.engines.ticket import Media, Ticket, TicketError, TicketIssuer
from kvferry.engines.vllm import last_token, media, tracing, versions
from kvferry.engines.vllm.commands import StepCommands, logger
from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup, partial_blocks, receive_arguments
from kvferry.engines.vllm.identity import Origin, prompt_context
from kvferry.engines.vllm.request_ids import is_later_prompt


class _Recompute(NamedTuple):
    cause: str  # a label of the metric
    reason: str


_NO_OFFER = _Recompute("no_offer", "prefill offered nothing")
_LATER_PROMPT = _Recompute("later_prompt", "vLLM returns a ticket only for the first prompt of a call")
_USED = _Recompute("used", "the ticket was already used")
_PROMPT_LOGPROBS = _Recompute("prompt_logprobs", "prompt log-probabilities need every token computed")
_NO_MEDIA = "it would have to compute from media that only prefill was given"
_EXPECTED = (_NO_OFFER, _LATER_PROMPT, _USED, _PROMPT_LOGPROBS)


@dataclass
class _Claim:
    """An offer, and the requests here that came with its ticket: n samples, or a call and its repeats."""

    ticket: Ticket
    expired: _Recompute | None
    """As of its first request. From then on, the claim keeps the offer alive."""
    request_ids: set[str] = field(default_factory=set)
    loader: str | None = None
    """The request that loads it, from when it has blocks until they are in the prefix cache."""
    spent: bool = False


@dataclass
class _Load:
    """Kept apart from the request's kv_transfer_params, which a client writes."""

    request: Any
    claim: _Claim | None = None
    refusal: str | None = None
    recompute: _Recompute | None = None
    num_computed: int = 0
    """The prefix hit, when vLLM last asked."""
    loading: bool = False
    partial_blocks: set[int] = field(default_factory=set)
    """Kept out of the prefix cache, since a shorter hit would read what the load has left unwritten."""


class Loads:
    cache_manager: Any

    def __init__(self, vllm_config: Any, groups: list[KVCacheGroup], tickets: TicketIssuer) -> None:
        self.recomputes: list[str] = []
        """The cause for each request that has begun to recompute, until the connector takes them."""
        self._vllm_config = vllm_config
        self._config = vllm_config.kv_transfer_config
        self._prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self._groups = groups
        self._tickets = tickets
        self._num_needed = last_token.num_needed_by_decode(vllm_config, groups)
        self._loads: dict[str, _Load] = {}
        self._claims: dict[tuple[str, str], _Claim] = {}
        self._new_claims: list[_Claim] = []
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
            load.recompute = _NO_OFFER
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
        claim = load.claim = self._claim(ticket)
        if claim:
            claim.request_ids.add(request.request_id)
        load.recompute = self._match(request, ticket) or (claim.expired if claim else _USED)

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

    def allocated(self, request: Any, block_ids: BlockIds, num_external: int, commands: StepCommands) -> None:
        """The request has blocks: to load into if `num_external`, else to compute in."""
        request_id = request.request_id
        load = self._loads.get(request_id)
        if load is None:
            return
        claim = load.claim
        if not num_external:
            if claim and claim.spent and not load.loading:
                load.recompute = load.recompute or _USED
            if load.recompute:
                self._count(request_id, load.recompute)
            self._end(load, commands)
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

    def step(self, commands: StepCommands) -> None:
        """A request that got no blocks in the step of its arrival holds its offer."""
        if self._new_claims:
            commands.holds = [claim.ticket for claim in self._new_claims if not claim.spent]
            self._new_claims = []

    def missed(self, reasons: Mapping[str, str], commands: StepCommands) -> None:
        commands.releases.extend(reasons)
        for request_id, reason in reasons.items():
            if load := self._loads.get(request_id):
                load.recompute = _Recompute("offer_gone", reason)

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
            elif load.partial_blocks:  # vLLM would cache them next, and other requests may be scheduled before this one
                self.cache_manager.cache_blocks(load.request, load.request.num_computed_tokens)
                self.cache_manager.block_pool.evict_blocks(load.partial_blocks)

    def finish(self, request: Any, commands: StepCommands) -> None:
        self._media_ends.pop(request.request_id, None)
        if load := self._loads.get(request.request_id):
            if load.loading:
                commands.cancels.append(request.request_id)
            self._end(load, commands)

    def _num_to_load(self, request: Any, num_computed: int) -> int | None:
        load = self._loads.get(request.request_id)
        if load is None or load.recompute:
            return 0
        if load.refusal:
            return int(request.num_tokens - num_computed)
        claim = load.claim
        if claim is None or load.loading:
            return 0
        if not claim.spent:
            load.num_computed = num_computed
            return max(claim.ticket.num_tokens - num_computed, 0)
        return None if claim.loader and self._prefix_caching else 0  # wait, and find the prompt in the prefix cache

    def _match(self, request: Any, ticket: Ticket) -> _Recompute | None:
        """Why the offer is of no use to this request, if it is not."""
        try:
            ticket.check_prompt(request.all_token_ids[:], prompt_context(request, ticket.num_tokens))
            if ticket.media and (not request.mm_features or request.request_id in self._media_ends):
                self._adopt(request, ticket.media)
            else:
                media.check(request, ticket.media, self._vllm_config)
        except TicketError as error:
            return _Recompute("other_prompt", str(error))
        if ticket.num_tokens > request.num_prompt_tokens - self._num_needed:
            return _Recompute("other_cache", "prefill offers the last token too, which this cache cannot compute again")
        return _PROMPT_LOGPROBS if versions.skips_loads(request) else None

    def _adopt(self, request: Any, prefills_media: Media) -> None:
        """The request has only the tokens of its media, which are the same for any image of that size."""
        media.add_salt(request, prefills_media)
        # With M-RoPE, the position of every later token depends on the media's shapes.
        lacks_positions = not request.mm_features and self._vllm_config.model_config.uses_mrope
        self._media_ends[request.request_id] = request.num_prompt_tokens if lacks_positions else prefills_media.end

    def _expiry(self, ticket: Ticket) -> _Recompute | None:
        try:
            self._tickets.check_fresh(ticket)
        except TicketError as error:
            return _Recompute("expired", str(error))
        return None

    def _claim(self, ticket: Ticket) -> _Claim | None:
        """None if requests that are gone have used the ticket."""
        if ticket.offer not in self._claims and self._tickets.use(ticket):
            self._claims[ticket.offer] = _Claim(ticket, self._expiry(ticket))
            self._new_claims.append(self._claims[ticket.offer])
        return self._claims.get(ticket.offer)

    def _end(self, load: _Load, commands: StepCommands) -> None:
        """Forget the request. The last to leave an offer that nobody has loaded declines it."""
        request_id = load.request.request_id
        del self._loads[request_id]
        if load.partial_blocks:  # its first step may have filled one, and so cached it
            self.cache_manager.block_pool.evict_blocks(load.partial_blocks)
        claim = load.claim
        if claim is None:
            return
        claim.request_ids.remove(request_id)
        if claim.loader == request_id:
            claim.loader = None
        if not claim.request_ids:
            del self._claims[claim.ticket.offer]
            if not claim.spent:
                claim.spent = True
                commands.declines.append(claim.ticket)

    def _count(self, request_id: str, recompute: _Recompute) -> None:
        if recompute.cause != "offer_gone":  # of which the workers have warned
            level = logging.INFO if recompute in _EXPECTED else logging.WARNING
            logger.log(
                level, "Request %s computes what the prefix cache lacks of its prompt: %s", request_id, recompute.reason
            )
        self.recomputes.append(recompute.cause)
