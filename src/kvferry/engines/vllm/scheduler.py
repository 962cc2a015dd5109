"""The connector's half in vLLM's scheduler: turns the life of each request into commands for the workers."""

import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry.engines.ticket import Ticket, TicketError, TicketIssuer
from kvferry.engines.vllm.commands import StepCommands, logger
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.identity import RequestIdentity

BlockIds = Sequence[Sequence[int]]


@dataclass
class _RequestState:
    """What remains to do for one request. Kept apart from its kv_transfer_params, which a client writes."""

    num_tokens_to_offer: int | None = None
    ticket: Ticket | None = None
    refusal: str | None = None
    loading: bool = False
    partial_blocks: set[int] = field(default_factory=set)


class ConnectorScheduler:
    address: str  # rank 0's, known once the workers have started
    block_pool: Any

    def __init__(self, vllm_config: Any, groups: list[KVCacheGroup], tickets: TicketIssuer) -> None:
        self._config = vllm_config.kv_transfer_config
        self._prefix_caching = vllm_config.cache_config.enable_prefix_caching
        self._groups = groups
        self._tickets = tickets
        self._identity = RequestIdentity(vllm_config)
        # Decode must compute the last prompt token to sample from it. With full attention it just overwrites that
        # position. But state cannot step back, and a window has already dropped the oldest token that it needs.
        # A drafter with several modules also reads ahead.
        num_for_cache = 0 if all(group.kind == "full" for group in groups) else 1
        self._num_left_to_decode = max(num_for_cache, vllm_config.num_prefill_lookahead_tokens - 1)
        self._states: dict[str, _RequestState] = {}
        self._arrived: list[_RequestState] = []
        self._offers: dict[str, dict[str, Any]] = {}
        self._commands = StepCommands()
        self._prefills: dict[str, bool] = {}  # those that may be offered, and whether a step has listed them

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_prefill"):
            state = self._redeem(request, params)
            self._states[request.request_id] = state
            self._arrived.append(state)
        elif params.get("do_remote_decode"):
            self._states[request.request_id] = _RequestState(num_tokens_to_offer=self._prepare_prefill(request))
            self._prefills[request.request_id] = False

    def num_external_tokens(self, request: Any, num_computed: int) -> int | None:
        """How many tokens a load would add to `num_computed`, or None to be asked again later."""
        state = self._states.get(request.request_id)
        if state is None:
            return 0
        if state.refusal:
            return int(request.num_tokens - num_computed)
        if state.ticket:
            return max(state.ticket.num_tokens - num_computed, 0)
        # The first of n samples loads the prompt. The others wait to find it in the prefix cache.
        index, parent_id = _split_sample_id(request.request_id)
        first = self._states.get(f"0_{parent_id}") if index and self._prefix_caching else None
        if first and (first.ticket or first.loading):
            return None
        return 0

    def allocated(self, request: Any, block_ids: BlockIds, num_external: int) -> None:
        """The request has its blocks: start its load, or decline an offer that it does not need."""
        state = self._states.get(request.request_id)
        if state is None:
            return
        self._evict_partial_blocks(state)
        state.loading = num_external > 0
        ticket = state.ticket
        if state.refusal and state.loading:
            self._commands.refusals[request.request_id] = state.refusal
        elif ticket and state.loading:
            start = ticket.num_tokens - num_external
            offer = {"id": ticket.id, "source": ticket.source, "source_dp_rank": ticket.dp_rank}
            self._add_transfer(request, "receive", block_ids, ticket.num_tokens, start=start, **offer)
            for group, ids in zip(self._groups, block_ids, strict=True):
                block = group.partial_block(ids, start, ticket.num_tokens)
                if block is not None:
                    state.partial_blocks.add(block)
        elif ticket:
            self._commands.declines.append(ticket)
        state.ticket = None
        state.refusal = None

    def finish(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the request's blocks until its offer ends, and the answer's kv_transfer_params."""
        kept, params = self._finish(request, block_ids)
        if self._prefills.pop(request.request_id, False) and not kept:
            self._commands.forget.append(request.request_id)
        return kept, params

    def _finish(self, request: Any, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        state = self._states.pop(request.request_id, _RequestState())
        self._evict_partial_blocks(state)
        if state.ticket:
            self._commands.declines.append(state.ticket)
            state.ticket = None
        if state.loading:
            self._commands.cancels.append(request.request_id)
        num_tokens = state.num_tokens_to_offer
        if num_tokens is None or request.status.name not in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
            return False, None
        if not num_tokens or (self._num_left_to_decode and request.num_computed_tokens != num_tokens):
            return False, {"do_remote_prefill": False, "do_remote_decode": False}
        # An answer has room for one ticket, so n samples of a prompt share one offer.
        _, parent_id = _split_sample_id(request.request_id)
        if parent_id in self._offers:
            return False, dict(self._offers[parent_id])
        id = uuid.uuid4().hex
        prompt = request.all_token_ids[:num_tokens]
        params = self._tickets.issue(id, self.address, prompt, context=self._identity.context(request, num_tokens))
        self._offers[parent_id] = dict(params)
        self._add_transfer(request, "send", block_ids, num_tokens, id=id)
        return True, params

    def offers_ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            _, parent_id = _split_sample_id(request_id)
            self._offers.pop(parent_id, None)

    def take_commands(self, scheduled: Iterable[str] = ()) -> StepCommands:
        """The commands since the last call. A request that got no blocks in the step of its arrival holds its offer."""
        commands = self._commands
        commands.holds = [state.ticket for state in self._arrived if state.ticket]
        if self._prefills:
            commands.computing = [request_id for request_id in scheduled if request_id in self._prefills]
            self._prefills.update(dict.fromkeys(commands.computing, True))
        self._commands = StepCommands()
        self._arrived = []
        return commands

    def _redeem(self, request: Any, params: dict[str, Any]) -> _RequestState:
        ticket = None
        try:
            if not self._config.is_kv_consumer:
                raise TicketError(f"this server's kv_role is {self._config.kv_role}, so it loads nothing")
            index, _ = _split_sample_id(request.request_id)
            if index:
                self._tickets.verify(params)
                return _RequestState()
            ticket = self._tickets.redeem(params)
            ticket.check_prompt(request.all_token_ids[:], self._identity.context(request, ticket.num_tokens))
            if ticket.num_tokens > request.num_prompt_tokens - self._num_left_to_decode:
                raise TicketError(f"prefill must leave the last {self._num_left_to_decode} prompt token(s) to decode")
        except TicketError as error:
            if ticket:
                self._commands.declines.append(ticket)
            return _RequestState(refusal=str(error))
        return _RequestState(ticket=ticket)

    def _prepare_prefill(self, request: Any) -> int:
        """How many tokens to offer. The request is cut short if decode must compute the last ones."""
        if not self._config.is_kv_producer:
            logger.warning("Request %s asks for an offer, but kv_role is %s", request.request_id, self._config.kv_role)
            return 0
        num_tokens: int = request.num_prompt_tokens - self._num_left_to_decode
        if num_tokens <= 0 or request.skip_reading_prefix_cache:  # prompt log-probabilities: decode would load nothing
            return 0
        if self._num_left_to_decode:
            for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
                whole = getattr(request, name)
                if whole is not None:
                    setattr(request, name, whole[:num_tokens])
            del request._all_token_ids[num_tokens:]
            request.num_prompt_tokens = num_tokens
            request.max_tokens = 1
        return num_tokens

    def _add_transfer(self, request: Any, kind: str, block_ids: BlockIds, num_tokens: int, **arguments: object) -> None:
        pairs = zip(self._groups, block_ids, strict=True)
        blocks = {group.name: group.block_table(ids, num_tokens) for group, ids in pairs}
        arguments |= {"blocks": blocks, "tokens": num_tokens}
        self._commands.transfers.append((request.request_id, kind, arguments))

    def _evict_partial_blocks(self, state: _RequestState) -> None:
        """Take partly loaded blocks out of vLLM's prefix cache, where a shorter hit would read all of one."""
        if state.partial_blocks:
            self.block_pool.evict_blocks(state.partial_blocks)
            state.partial_blocks = set()


def _split_sample_id(request_id: str) -> tuple[int, str]:
    """Which of a request's n samples this is, and the request's own id. vLLM names them `index_id`."""
    match = re.fullmatch(r"([0-9]{1,9})_(.+)", request_id, re.DOTALL)
    return (int(match[1]), match[2]) if match else (0, request_id)
