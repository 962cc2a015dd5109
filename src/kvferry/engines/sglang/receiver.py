"""Decode's end of a request: a hold until it has pages, then one receive."""

import json
import random
from contextlib import suppress
from http.client import HTTPConnection
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll

from kvferry import UsageError
from kvferry.engines.rooms import MAX_ROOM, transfer_id
from kvferry.engines.sglang.hand_off import HTTP_ADDRESS, HandOff
from kvferry.engines.sglang.pools import PAGED

_CONNECT_S = 2.0


class Receiver(HandOff, BaseKVReceiver):  # type: ignore[misc]
    _recompute: HTTPConnection | None = None

    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self._source = bootstrap_addr
        if self._req.output_ids:  # it is to be recomputed, and a room serves once. All ranks draw the same one.
            self.bootstrap_room = random.Random(f"{bootstrap_room} {self._req.retraction_count}").randint(1, MAX_ROOM)

    def init(self, prefill_dp_rank: int) -> None:
        with self._failing():
            self.kv_mgr.transceiver.hold(transfer_id(self.bootstrap_room), self._source)

    def send_metadata(self, pages: Any, row: int, state_indices: Any = None, decode_prefix_len: int = 0) -> None:
        if self._failure:
            return
        manager, self._row = self.kv_mgr, row
        blocks = manager.pools.state_tables(state_indices, self._num_tokens)
        blocks[PAGED] = np.concatenate([np.full(decode_prefix_len // manager.kv_args.page_size, -1), pages])
        wanted = {"blocks": blocks, "tokens": self._num_tokens, "tag": self._tag, "start": decode_prefix_len}
        source = {"source": self._source, "source_dp_rank": self._req.disagg_prefill_dp_rank} | self._origin()
        with self._failing():
            self._transfer = manager.transceiver.receive(transfer_id(self.bootstrap_room), **source, **wanted)

    def poll(self) -> Any:
        state = self._state()
        if self._transfer and state == KVPoll.Success:
            manager, aux = self.kv_mgr, self._transfer.aux
            self._req.kvferry_prefill = aux.get(HTTP_ADDRESS)
            if mismatch := manager.identity.of(self._req.lora_id).mismatch(aux, manager.rank):
                self._fail(mismatch.reason)
            with self._failing():
                manager.metadata.write(self._row, aux, self._req)
        return KVPoll.Failed if self._failure else state

    def clear(self) -> None:
        if not self._transfer:
            with suppress(UsageError):  # then nothing was held
                self.kv_mgr.transceiver.decline(transfer_id(self.bootstrap_room), self._source)
        if self._recompute:
            self._recompute.close()
        super().clear()

    def ask_to_recompute(self, payload: dict[str, Any]) -> None:
        """After an update of the weights. It dials what prefill said under the key, and never what a client said."""
        if not self._req.kvferry_prefill:
            return self._fail("only an SGLang prefill can be asked to recompute a request")
        host, port = self._req.kvferry_prefill
        self._recompute = HTTPConnection(host, port, timeout=_CONNECT_S)
        body = json.dumps(payload | {"bootstrap_room": self.bootstrap_room})
        try:  # the answer comes only after the transfer
            self._recompute.request("POST", "/generate", body, {"Content-Type": "application/json"})
        except OSError as error:
            self._fail(f"cannot ask prefill to recompute the request: {error}")
