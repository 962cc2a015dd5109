"""Prefill's side of the scheduler: from a request that asks for an offer, to its ticket and the offer's end."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from kvferry.engines import rooms
from kvferry.engines.ticket import FIELD, NO_OFFER, Ticket, TicketError, TicketIssuer
from kvferry.engines.vllm import first_token, last_token, media, tracing, versions
from kvferry.engines.vllm.commands import StepCommands, logger
from kvferry.engines.vllm.groups import BlockIds, KVCacheGroup, send_arguments
from kvferry.engines.vllm.identity import Origin, RequestIdentity, prompt_context
from kvferry.engines.vllm.request_ids import is_later_prompt, parent_of
from kvferry.engines.vllm.streams import Streams
from kvferry.engines.vllm.window_pins import WindowPins


@dataclass
class _Prefill:
    """Kept apart from the request's kv_transfer_params, which a client writes."""

    request: Any
    num_tokens: int
    obstacle: str | None
    """Why there will be no offer."""
    listed: bool = False
    """Whether a step has named it in `computing`."""
    oldest_step: int = 0
    num_preemptions: int | None = None
    """The request's, when `oldest_step` was taken."""


class Offers:
    cache_manager: Any

    def __init__(
        self,
        vllm_config: Any,
        groups: list[KVCacheGroup],
        tickets: TicketIssuer,
        identity: RequestIdentity,
        streams: Streams,
        commands: StepCommands,
    ) -> None:
        self.pins = WindowPins(groups)
        self._vllm_config = vllm_config
        self._config = vllm_config.kv_transfer_config
        self._groups = groups
        self._tickets = tickets
        self._identity = identity
        self._streams = streams
        self._commands = commands
        self._num_left = last_token.num_left_by_prefill(vllm_config, groups)
        self._cuts_prompts = last_token.must_cut_prompt(groups)
        self._prefills: dict[str, _Prefill] = {}
        self._parents: dict[str, tuple[str, float]] = {}  # of each open offer, by the request that keeps its blocks
        self._params: dict[tuple[str, float], dict[str, Any]] = {}  # of each open offer, by parent

    @property
    def num_open(self) -> int:
        return len(self._parents)

    def add(self, request: Any, params: Mapping[str, Any], address: str) -> None:
        num_tokens = request.num_prompt_tokens - self._num_left
        obstacle = self._obstacle(request, num_tokens)
        ticket = self._open_ticket(request, params, address)
        if ticket and not self._tickets.use(ticket):
            ticket, obstacle = None, "another request has its open ticket"
        if self._cuts_prompts and not obstacle:
            _cut_prompt(request, num_tokens)
            versions.drop_stale_hashes(request, self._vllm_config, self.cache_manager.block_pool)
        if ticket:
            self._streams.add(request, ticket, num_tokens, obstacle)
            return
        if not obstacle:
            self.pins.add(request, num_tokens)
        self._prefills[request.request_id] = _Prefill(request, num_tokens, obstacle)

    def step(self, scheduled: Iterable[str]) -> None:
        if not self._prefills:
            return
        commands = self._commands
        for request_id in self._prefills.keys() & scheduled:
            prefill = self._prefills[request_id]
            if not prefill.obstacle:
                if prefill.num_preemptions != prefill.request.num_preemptions:
                    prefill.num_preemptions = prefill.request.num_preemptions
                    prefill.oldest_step = self._identity.oldest_step(prefill.request)
                prefill.listed = True
                commands.computing.append(request_id)
        self.pins.step(commands.computing)

    def finish(
        self, request: Any, block_ids: BlockIds, address: str, *, has_answer: bool
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether vLLM must keep the request's blocks until its offer ends, and the answer's kv_transfer_params."""
        if request in self._streams:
            return False, self._streams.finish(request, has_answer=has_answer, is_cut=self._cuts_prompts)
        request_id = request.request_id
        prefill = self._prefills.pop(request_id, None)
        if prefill is None:
            return False, None
        params = None
        if has_answer:
            # An answer has room for one ticket, so the n samples of a prompt share one offer.
            params = self._params.get(parent_of(request)) or self._offer(prefill, block_ids, address)
        kept = request_id in self._parents
        if kept:
            self.pins.keep(request_id)
        else:
            self.pins.remove(request_id)
            if prefill.listed:
                self._commands.forget.append(request_id)
        return kept, params and dict(params)

    def ended(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if request_id in self._parents:
                del self._params[self._parents.pop(request_id)]
                self.pins.remove(request_id)

    def _open_ticket(self, request: Any, params: Mapping[str, Any], address: str) -> Ticket | None:
        """The one to stream under, if any. A request with one that is of no use here makes an ordinary offer."""
        if not params.get(FIELD) or is_later_prompt(request):
            return None
        try:
            ticket = self._tickets.read(params)
            self._tickets.check_fresh(ticket)
            if not ticket.is_open or ticket.source != address:
                raise TicketError("the ticket is not an open one with this engine's present source")
        except TicketError as error:
            logger.warning("Request %s does not stream: %s", request.request_id, error)
            return None
        return ticket

    def _obstacle(self, request: Any, num_tokens: int) -> str | None:
        if not self._config.is_kv_producer:
            logger.warning("Request %s asks for an offer, but kv_role is %s", request.request_id, self._config.kv_role)
            return "this server only loads"
        if is_later_prompt(request):
            return "vLLM returns a ticket only for the first prompt of a call"
        if versions.skips_loads(request):
            return "prompt log-probabilities need every token computed"
        if num_tokens <= 0:
            return "decode must compute all of so short a prompt"
        if self._cuts_prompts and media.end_of_media(request) > num_tokens:
            return "the prompt cannot be cut inside its media"
        return None

    def _offer(self, prefill: _Prefill, block_ids: BlockIds, address: str) -> dict[str, Any]:
        request, num_tokens = prefill.request, prefill.num_tokens
        obstacle = prefill.obstacle
        num_beyond = request.num_computed_tokens - num_tokens
        if not obstacle and (num_beyond < 0 or (num_beyond and self._cuts_prompts)):
            obstacle = f"its cache holds {request.num_computed_tokens} tokens, not {num_tokens}"  # as after preemption
        if obstacle:
            return _no_offer(request, obstacle)
        tables = self.pins.tables(request.request_id, block_ids, num_tokens)
        if tables is None:
            return _no_offer(request, "its cache no longer holds the prompt's window")
        id = rooms.transfer_id(rooms.new_room())
        tag = rooms.prompt_tag(request.all_token_ids[:num_tokens], prompt_context(request, num_tokens))
        params = self._tickets.issue(id, address, num_tokens, tag, media=media.describe(request, self._vllm_config))
        aux = {}
        # A tag does not cover media, and only a ticket does.
        if not self._num_left and not request.mm_features and (token := first_token.read(request)):
            aux[rooms.FIRST_TOKEN] = msgspec.to_builtins(token)
            params |= rooms.offer_fields(id, address)
        arguments = send_arguments(self._groups, tables, num_tokens)
        arguments |= {"id": id, "tag": tag, "aux": aux, "traceparent": tracing.traceparent(request)}
        self._commands.transfers.append((request.request_id, "send", arguments))
        self._commands.origins[request.request_id] = Origin(request.lora_request, prefill.oldest_step)
        parent = self._parents[request.request_id] = parent_of(request)
        self._params[parent] = params
        return params


def _no_offer(request: Any, reason: str) -> dict[str, Any]:
    logger.info("Request %s offers nothing: %s", request.request_id, reason)
    return NO_OFFER


def _cut_prompt(request: Any, num_tokens: int) -> None:
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        whole = getattr(request, name)
        if whole is not None:
            setattr(request, name, whole[:num_tokens])
    del request._all_token_ids[num_tokens:]
    request.num_prompt_tokens = num_tokens
    request.max_tokens = 1
