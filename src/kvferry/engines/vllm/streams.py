"""Prefill's side of the scheduler for a request with an open ticket, whose cache crosses while it is computed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvferry.engines import rooms
from kvferry.engines.ticket import FIRST_TOKEN_FIELD, NO_OFFER, Ticket, TicketIssuer
from kvferry.engines.vllm import media, tracing
from kvferry.engines.vllm.commands import Chunk, SideEnd, SideStart, StepCommands, logger
from kvferry.engines.vllm.groups import KVCacheGroup, common_block_size, send_arguments, slots_of
from kvferry.engines.vllm.identity import Origin, RequestIdentity, prompt_context
from kvferry.engines.vllm.notices import notice_id, stream_id
from kvferry.engines.vllm.side_transfers import SideTransfers
from kvferry.engines.vllm.window_pins import cut_to_windows


@dataclass
class _Stream:
    request: Any
    ticket: Ticket
    num_tokens: int
    attempt: int = 0
    notice: int = 0
    send: int | None = None
    """From the attempt's first chunk on."""
    num_preemptions: int = 0
    """The request's, at that chunk."""
    is_complete: bool = False
    """Whether the last chunk has been scheduled. Until then no receive can end as done, so no block needs a pin."""
    is_dropped: bool = False


class Streams:
    cache_manager: Any

    def __init__(
        self,
        vllm_config: Any,
        groups: Sequence[KVCacheGroup],
        tickets: TicketIssuer,
        identity: RequestIdentity,
        side: SideTransfers,
        commands: StepCommands,
    ) -> None:
        self._vllm_config = vllm_config
        self._groups = groups
        self._tickets = tickets
        self._identity = identity
        self._side = side
        self._commands = commands
        self._block_size = common_block_size([group for group in groups if group.kind in ("full", "chunk")])
        self._streams: dict[str, _Stream] = {}
        self._under_way: dict[str, _Stream] = {}  # between their first chunk and their last

    def __contains__(self, request: Any) -> bool:
        return request.request_id in self._streams

    def add(self, request: Any, ticket: Ticket, num_tokens: int, obstacle: str | None) -> None:
        """`obstacle` is why there will be no offer."""
        stream = self._streams[request.request_id] = _Stream(request, ticket, num_tokens)
        stream.notice = self._post_notice(stream)
        if obstacle:
            logger.info("Request %s offers nothing: %s", request.request_id, obstacle)
            self._commands.notices[stream.notice] = NO_OFFER
            stream.is_dropped = True

    def step(self, scheduled: Mapping[str, int]) -> None:
        for stream in list(self._under_way.values()):
            if stream.request.num_preemptions != stream.num_preemptions:
                self._cancel_attempt(stream)
                stream.notice = self._post_notice(stream)
        for request_id in self._streams.keys() & scheduled.keys():
            stream = self._streams[request_id]
            if not stream.is_complete and not stream.is_dropped:
                self._send_chunk(stream, scheduled[request_id])

    def finish(self, request: Any, *, has_answer: bool, is_cut: bool) -> dict[str, Any] | None:
        """The answer's kv_transfer_params. Pins keep the blocks, so vLLM may free the request."""
        stream = self._streams.pop(request.request_id)
        if not (has_answer and stream.is_complete):
            self._drop(stream)
        return NO_OFFER | {FIRST_TOKEN_FIELD: not is_cut} if has_answer else None

    def _post_notice(self, stream: _Stream) -> int:
        arguments = {"id": notice_id(stream.ticket, stream.attempt), "streaming": True}
        return self._side.start(SideStart("notice", stream.request.request_id, arguments), self._on_end(stream))

    def _begin(self, stream: _Stream) -> int:
        """Post the attempt's send, and tell decode of it."""
        request, num_tokens = stream.request, stream.num_tokens
        id = stream_id(stream.ticket, stream.attempt)
        tag = rooms.prompt_tag(request.all_token_ids[:num_tokens], prompt_context(request, num_tokens))
        described = media.describe(request, self._vllm_config)
        self._commands.notices[stream.notice] = self._tickets.issue(
            id, stream.ticket.source, num_tokens, tag, media=described
        )
        stream.num_preemptions = request.num_preemptions
        self._under_way[request.request_id] = stream
        arguments = {"id": id, "tokens": num_tokens, "tag": tag, "streaming": True}
        arguments["traceparent"] = tracing.traceparent(request)
        origin = Origin(request.lora_request, self._identity.oldest_step(request))
        return self._side.start(SideStart("stream", request.request_id, arguments, origin), self._on_end(stream))

    def _send_chunk(self, stream: _Stream, num_scheduled: int) -> None:
        request, num_tokens = stream.request, stream.num_tokens
        if stream.send is None:
            stream.send = self._begin(stream)
        num_computed = request.num_computed_tokens + num_scheduled
        block_ids = self.cache_manager.get_block_ids(request.request_id)
        tables, has_gap = cut_to_windows(self.cache_manager, self._groups, block_ids, num_tokens)
        blocks = send_arguments(self._groups, tables, num_tokens)["blocks"]
        if num_computed < request.num_prompt_tokens:
            # A drafter has only guessed at the chunk's last tokens, and vLLM may move a block that is not full.
            num_settled = min(num_computed - self._vllm_config.num_prefill_lookahead_tokens, num_tokens - 1)
            num_ready = max(num_settled, 0) // self._block_size * self._block_size
            self._commands.chunks[stream.send] = Chunk(blocks, num_scheduled, num_ready, is_last=False)
        elif has_gap:
            logger.info("Request %s offers nothing: its cache does not hold the prompt's window", request.request_id)
            self._drop(stream)
        else:
            self._commands.chunks[stream.send] = Chunk(blocks, num_scheduled, num_tokens, is_last=True)
            self._side.pin(stream.send, slots_of(blocks))
            self._side.expect_end(stream.send)
            stream.is_complete = True
            del self._under_way[request.request_id]

    def _on_end(self, stream: _Stream) -> functools.partial[None]:
        return functools.partial(self._ended, stream, stream.attempt)

    def _ended(self, stream: _Stream, attempt: int, end: SideEnd) -> None:
        """Decode may have given up at a notice before the current one, but an earlier send was cancelled here."""
        if end.outcome != "done" and (end.outcome != "cancelled" or attempt == stream.attempt):
            self._drop(stream)

    def _cancel_attempt(self, stream: _Stream) -> None:
        self._side.cancel(stream.send)
        self._under_way.pop(stream.request.request_id, None)
        stream.send = None
        stream.attempt += 1

    def _drop(self, stream: _Stream) -> None:
        """No attempt follows. Decode learns it from a cancelled notice: this one, or if it has that, the next."""
        if stream.is_dropped:
            return
        stream.is_dropped = True
        self._side.cancel(stream.notice)
        if stream.send is not None:
            self._cancel_attempt(stream)
            self._side.cancel(self._post_notice(stream))
