"""Decode's side of a request: a hold until it has pages, then one receive."""

import hashlib
import http.client
import json
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll

from kvferry import Status
from kvferry.engines.rooms import MAX_ROOM
from kvferry.engines.sglang.hand_off import HandOff
from kvferry.engines.sglang.pools import PAGED

HTTP_ADDRESS = "sglang.http"
"""The key in `aux` of prefill's HTTP host and port."""
_CONNECT_S = 2.0


class Receiver(HandOff, BaseKVReceiver):  # type: ignore[misc]
    require_staging = False
    abort_notified = False
    conclude_state = None
    _is_held = False
    _has_arrived = False
    _recompute: http.client.HTTPConnection | None = None

    def _begin(self) -> None:
        if self._req.output_ids:  # it is to be recomputed, and a room serves once
            digest = hashlib.sha256(f"{self.bootstrap_room} {self._req.retraction_count}".encode()).digest()
            self.bootstrap_room = int.from_bytes(digest) % MAX_ROOM + 1
        self.kv_mgr.transceiver.hold(self._id, self.bootstrap_addr)
        self._is_held = True

    def init(self, prefill_dp_rank: int) -> None:
        """`begin` has done all."""

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: Any = None, decode_prefix_len: int | None = None
    ) -> None:
        if self._failure:
            return
        manager, start = self.kv_mgr, decode_prefix_len or 0
        self._row = aux_index
        with self._failing():
            blocks = manager.pools.state_tables(state_indices, self._num_tokens)
            blocks[PAGED] = np.concatenate([np.full(start // manager.kv_args.page_size, -1), kv_indices])
            self._transfer = manager.transceiver.receive(
                self._id,
                source=self.bootstrap_addr,
                blocks=blocks,
                tokens=self._num_tokens,
                tag=self._tag,
                start=start,
                source_dp_rank=self._req.disagg_prefill_dp_rank,
            )
            self._is_held = False

    def poll(self) -> Any:
        status = self._transfer and self._transfer.status
        if self._transfer and status is Status.DONE and not self._has_arrived:
            self._has_arrived = True
            with self._failing():
                self._accept(self._transfer.aux)
        if self._failure or status in (Status.FAILED, Status.CANCELLED):
            return KVPoll.Failed
        if status is None:
            return KVPoll.WaitingForInput
        return KVPoll.Success if status is Status.DONE else KVPoll.Transferring

    def clear(self) -> None:
        if self._is_held:
            self._is_held = False
            self.kv_mgr.transceiver.decline(self._id, self.bootstrap_addr)
        if self._recompute:
            self._recompute.close()
        super().clear()

    def ask_to_recompute(self, payload: dict[str, Any]) -> None:
        """After an update of the weights. It dials what prefill said under the key, and never what a client said."""
        if not self._req.kvferry_prefill:
            self._fail("only an SGLang prefill can be asked to recompute a request")
            return
        self._recompute = http.client.HTTPConnection(*self._req.kvferry_prefill, timeout=_CONNECT_S)
        body = json.dumps(payload | {"bootstrap_room": self.bootstrap_room})
        try:  # the answer comes only after the transfer
            self._recompute.request("POST", "/generate", body, {"Content-Type": "application/json"})
        except OSError as error:
            self._fail(f"cannot ask prefill to recompute the request: {error}")

    def _accept(self, aux: dict[str, Any]) -> None:
        manager = self.kv_mgr
        if mismatch := manager.identity.of(self._req).mismatch(aux, manager.rank):
            self._fail(mismatch.reason)
            return
        manager.metadata.write(self._row, aux, self._req)
        self._req.kvferry_prefill = aux.get(HTTP_ADDRESS)
