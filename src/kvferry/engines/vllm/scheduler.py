"""The scheduler's half: turns the life of each request into orders for the workers."""

import hashlib
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry.engines.ticket import Ticket, TicketError, TicketOffice
from kvferry.engines.vllm.groups import Group
from kvferry.engines.vllm.worker import Orders, logger

BlockIds = Sequence[Sequence[int]]


@dataclass
class _Plan:
    """What remains to do for one request. Kept apart from its kv_transfer_params, which a client writes."""

    offer_tokens: int | None = None
    ticket: Ticket | None = None
    refusal: str | None = None
    loading: bool = False
    partial_blocks: set[int] = field(default_factory=set)


class Scheduler:
    address: str  # rank 0's, known once the workers have started
    block_pool: Any

    def __init__(self, vllm_config: Any, groups: list[Group], office: TicketOffice) -> None:
        self._role = vllm_config.kv_transfer_config
        self._prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self._groups = groups
        self._office = office
        # Decode must compute the last prompt token to sample from it. With full attention it just overwrites that
        # position. But state cannot step back, and a window has already dropped the oldest token that it needs.
        # A drafter with several modules also reads ahead.
        stateful = any(group.kind != "full" for group in groups)
        self._left_to_decode = max(int(stateful), vllm_config.num_prefill_lookahead_tokens - 1)
        self._plans: dict[str, _Plan] = {}
        self._arrived: list[_Plan] = []
        self._offers: dict[str, dict[str, Any]] = {}
        self._orders = Orders()

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_prefill"):
            self._plans[request.request_id] = plan = self._redeem(request, params)
            self._arrived.append(plan)
        elif params.get("do_remote_decode"):
            self._plans[request.request_id] = _Plan(offer_tokens=self._prepare_prefill(request))

    def external_tokens(self, request: Any, computed: int) -> int | None:
        """How many tokens a load would add to `computed`, or None to be asked again later."""
        if plan := self._plans.get(request.request_id):
            if plan.refusal:
                return int(request.num_tokens - computed)
            if plan.ticket:
                return max(plan.ticket.tokens - computed, 0)
            # The first of n samples loads the prompt. The others wait to find it in the prefix cache.
            sample, parent = _sample(request.request_id)
            first = self._plans.get(f"0_{parent}") if sample and self._prefix_caching else None
            if first and (first.ticket or first.loading):
                return None
        return 0

    def allocated(self, request: Any, block_ids: BlockIds, external_tokens: int) -> None:
        plan = self._plans.get(request.request_id)
        if plan is None:
            return
        self._forget_partial_blocks(plan)
        plan.loading = external_tokens > 0
        if plan.refusal and plan.loading:
            self._orders.refusals[request.request_id] = plan.refusal
        elif plan.ticket and plan.loading:
            ticket, tokens, start = plan.ticket, plan.ticket.tokens, plan.ticket.tokens - external_tokens
            offer = {"id": ticket.id, "source": ticket.source, "source_dp_rank": ticket.dp_rank}
            self._order(request, "receive", block_ids, tokens, start=start, **offer)
            for group, ids in zip(self._groups, block_ids, strict=True):
                if (block := group.partial_block(ids, start, tokens)) is not None:
                    plan.partial_blocks.add(block)
        elif plan.ticket:
            self._orders.declines.append(plan.ticket)
        plan.ticket = plan.refusal = None

    def finish(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the request's blocks until its offer ends, and the answer's kv_transfer_params."""
        plan = self._plans.pop(request.request_id, _Plan())
        self._forget_partial_blocks(plan)
        if plan.ticket:
            self._orders.declines.append(plan.ticket)
            plan.ticket = None
        if plan.loading:
            self._orders.cancels.append(request.request_id)
        tokens = plan.offer_tokens
        if tokens is None or request.status.name not in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
            return False, None
        if not tokens or (self._left_to_decode and request.num_computed_tokens != tokens):
            return False, {"do_remote_prefill": False, "do_remote_decode": False}
        # An answer has room for one ticket, so n samples of a prompt share one offer.
        parent = _sample(request.request_id)[1]
        if parent in self._offers:
            return False, dict(self._offers[parent])
        id = uuid.uuid4().hex
        params = self._office.issue(id, self.address, request.all_token_ids[:tokens], context=_context(request, tokens))
        self._offers[parent] = dict(params)
        self._order(request, "send", block_ids, tokens, id=id)
        return True, params

    def offers_ended(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._offers.pop(_sample(request)[1], None)

    def take_orders(self) -> Orders:
        """A request that got no blocks in the step of its arrival holds its offer."""
        self._orders.holds = [plan.ticket for plan in self._arrived if plan.ticket]
        orders, self._orders, self._arrived = self._orders, Orders(), []
        return orders

    def _redeem(self, request: Any, params: dict[str, Any]) -> _Plan:
        ticket = None
        try:
            if not self._role.is_kv_consumer:
                raise TicketError(f"this server's kv_role is {self._role.kv_role}, so it loads nothing")
            if _sample(request.request_id)[0]:
                self._office.verify(params)
                return _Plan()
            ticket = self._office.redeem(params)
            ticket.check_prompt(request.all_token_ids[:], _context(request, ticket.tokens))
            if ticket.tokens > request.num_prompt_tokens - self._left_to_decode:
                raise TicketError(f"prefill must leave the last {self._left_to_decode} prompt token(s) to decode")
        except TicketError as error:
            if ticket:
                self._orders.declines.append(ticket)
            return _Plan(refusal=str(error))
        return _Plan(ticket=ticket)

    def _prepare_prefill(self, request: Any) -> int:
        """How many tokens to offer. The request is cut short if decode must compute the last ones."""
        if not self._role.is_kv_producer:
            logger.warning("Request %s asks for an offer, but kv_role is %s", request.request_id, self._role.kv_role)
            return 0
        tokens: int = request.num_prompt_tokens - self._left_to_decode
        if tokens <= 0 or request.skip_reading_prefix_cache:  # prompt log-probabilities: decode would load nothing
            return 0
        if self._left_to_decode:
            for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
                if (whole := getattr(request, name)) is not None:
                    setattr(request, name, whole[:tokens])
            del request._all_token_ids[tokens:]
            request.num_prompt_tokens = tokens
            request.max_tokens = 1
        return tokens

    def _order(self, request: Any, kind: str, block_ids: BlockIds, tokens: int, **arguments: object) -> None:
        blocks = {group.name: group.slots(ids, tokens) for group, ids in zip(self._groups, block_ids, strict=True)}
        self._orders.transfers.append((request.request_id, kind, {"blocks": blocks, "tokens": tokens, **arguments}))

    def _forget_partial_blocks(self, plan: _Plan) -> None:
        """vLLM has just put every loaded block in its prefix cache, where a shorter hit would read all of it."""
        if plan.partial_blocks:
            self.block_pool.evict_blocks(plan.partial_blocks)
            plan.partial_blocks = set()


def _sample(request: str) -> tuple[int, str]:
    """Which of a request's n samples this is, and the request's own id. vLLM names them `index_id`."""
    match = re.fullmatch(r"([0-9]{1,9})_(.+)", request, re.DOTALL)
    return (int(match[1]), match[2]) if match else (0, request)


def _context(request: Any, tokens: int) -> bytes:
    """All but the token ids that decides the cache of the first `tokens` tokens."""
    parts = [f"{item.mm_position.offset}:{item.identifier}" for item in request.mm_features]
    if request.lora_request:
        parts.append(f"lora:{request.lora_request.lora_name}")
    if request.prompt_embeds is not None:
        parts.append(hashlib.sha256(request.prompt_embeds[:tokens].float().numpy().tobytes()).hexdigest())
    return "\0".join(parts).encode(errors="replace")
