"""Prefill's end of a request: one streaming send of the whole prompt. Decode skips the prefix that it has."""

import time
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

from kvferry import PeerCancelledError
from kvferry.engines.rooms import transfer_id
from kvferry.engines.sglang.hand_off import HTTP_ADDRESS, HandOff
from kvferry.engines.sglang.pools import PAGED

_RENEW_S = 0.25


class Sender(HandOff, BaseKVSender):  # type: ignore[misc]
    _next_send_wait_event: Any = None  # SGLang sets it while a forward pass may still write the next pages
    _num_sent = 0
    _is_awaited = False
    _renewed_at = 0.0

    def __init__(self, mgr: Any, bootstrap_room: int, **_: object) -> None:
        super().__init__(mgr, bootstrap_room)
        terms = {"blocks": {}, "tokens": self._num_tokens, "streaming": True, "track_group": mgr.has_stages}
        with self._failing():
            self._transfer = mgr.transceiver.send(transfer_id(bootstrap_room), tag=self._tag, **terms, **self._origin())

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._row = aux_index

    def send(self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int = 0) -> None:
        manager, tables, aux = self.kv_mgr, None, None
        event, self._next_send_wait_event = self._next_send_wait_event, None
        self._num_sent += num_kv_tokens
        if self._num_sent == self._num_tokens:
            tables = manager.pools.state_tables(state_indices, self._num_tokens)
            aux = manager.metadata.aux(self._row) | manager.identity.of(self._req.lora_id).aux(manager.rank)
            aux[HTTP_ADDRESS] = manager.http_address
        self._advance(tokens=self._num_sent, append={PAGED: kv_indices}, blocks=tables, aux=aux, stream=event)

    def poll(self) -> Any:
        state = self._state()
        if not self._transfer or state == KVPoll.Failed or self._num_sent == self._num_tokens:
            return state
        self._is_awaited = self._is_awaited or self.kv_mgr.transceiver.receivers_waiting(self._transfer.id)
        if self._is_awaited and time.monotonic() > self._renewed_at + _RENEW_S:  # waiting its turn is no stall
            self._renewed_at = time.monotonic()
            self._advance(tokens=0)
        return KVPoll.WaitingForInput if self._is_awaited else KVPoll.Bootstrapping

    # Only the first stage is asked, and its answer frees the pages of all. With `track_group`, it ends last.
    poll_pp_consensus = poll_pp_release = poll

    def failed_by_requested_abort(self) -> bool:
        error = self._transfer and self._transfer.error
        return self._failure == ABORT_REASON_REQUEST or isinstance(error, PeerCancelledError)

    def get_transfer_metric(self) -> Any:
        return self._transfer and KVTransferMetric(self._transfer.stats.copy_s, None, self._transfer.stats.nbytes)

    def _advance(self, **progress: Any) -> None:
        if self._transfer:
            with self._failing():
                self._transfer.advance(**progress)
