"""Prefill's side of a request: one streaming send, posted when the request arrives."""

import time
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

from kvferry import PeerCancelledError, Status
from kvferry.engines.sglang.hand_off import HandOff
from kvferry.engines.sglang.pools import PAGED
from kvferry.engines.sglang.receiver import HTTP_ADDRESS

_RENEW_S = 0.25


class Sender(HandOff, BaseKVSender):  # type: ignore[misc]
    """It offers the whole prompt, and leaves it to decode to skip the prefix that it has."""

    _next_send_wait_event: Any = None  # SGLang sets it while a forward pass may still write the next pages
    _num_sent = 0
    _is_awaited = False
    _renewed_at = 0.0

    def _begin(self) -> None:
        send = self.kv_mgr.transceiver.send
        self._transfer = send(self._id, blocks={}, tokens=self._num_tokens, tag=self._tag, streaming=True)

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._row = aux_index

    def send(self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int = 0) -> None:
        manager = self.kv_mgr
        event, self._next_send_wait_event = self._next_send_wait_event, None
        self._num_sent += num_kv_tokens
        if not self._transfer:
            return
        with self._failing():
            tables = aux = None
            if self._num_sent == self._num_tokens:
                tables = manager.pools.state_tables(state_indices, self._num_tokens)
                aux = manager.metadata.aux(self._row) | manager.identity.of(self._req).aux(manager.rank)
                aux[HTTP_ADDRESS] = manager.http_address
            pages = {PAGED: kv_indices}
            self._transfer.advance(tokens=self._num_sent, append=pages, blocks=tables, aux=aux, stream=event)

    def poll(self) -> Any:
        return self._poll(self._transfer and self._transfer.status)

    def poll_pp_consensus(self) -> Any:
        return self.poll()

    def poll_pp_release(self) -> Any:
        """Only the first stage is asked, and its answer frees the pages of all."""
        return self._poll(self._transfer and self._transfer.group_status)

    def failed_by_requested_abort(self) -> bool:
        if self._failure or not self._transfer:
            return bool(self._failure == ABORT_REASON_REQUEST)
        return isinstance(self._transfer.error, PeerCancelledError)

    def get_transfer_metric(self) -> Any:
        stats = self._transfer and self._transfer.stats
        return KVTransferMetric(stats.copy_s, None, stats.nbytes) if stats else KVTransferMetric()

    def _poll(self, status: Status | None) -> Any:
        if self._failure or not self._transfer or status in (Status.FAILED, Status.CANCELLED):
            return KVPoll.Failed
        if self._num_sent == self._num_tokens:
            return KVPoll.Success if status is Status.DONE else KVPoll.Transferring
        self._is_awaited = self._is_awaited or self.kv_mgr.transceiver.receivers_waiting(self._id)
        if not self._is_awaited:
            return KVPoll.Bootstrapping
        if time.monotonic() > self._renewed_at + _RENEW_S:  # waiting its turn is no stall
            self._renewed_at = time.monotonic()
            with self._failing():
                self._transfer.advance(tokens=0)
        return KVPoll.WaitingForInput
