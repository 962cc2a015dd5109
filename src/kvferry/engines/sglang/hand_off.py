"""What a request's sender and receiver have in common.

An exception would stop SGLang's scheduler, so an error is kept, and reported by `poll` and `failure_exception`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

from kvferry import KVFerryError, Transfer, UsageError
from kvferry.engines.rooms import MAX_ROOM, prompt_tag, transfer_id


class HandOff:
    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int, **_: object) -> None:
        self.kv_mgr = mgr
        self.bootstrap_addr = bootstrap_addr
        self.bootstrap_room = bootstrap_room
        self._transfer: Transfer | None = None
        self._failure: str | None = None

    def begin(self, req: Any) -> None:
        """Called once, before any other method."""
        self._req = req
        with self._failing():
            if not isinstance(self.bootstrap_room, int) or not 0 < self.bootstrap_room <= MAX_ROOM:
                raise UsageError(f"bootstrap_room must lie between 1 and {MAX_ROOM}, not {self.bootstrap_room}")
            # A request that decode has retracted needs the cache of its answer too, but for the last token.
            prompt = np.array(req.origin_input_ids + req.output_ids[:-1])
            self._num_tokens = len(prompt)
            self._tag = prompt_tag(prompt, self.kv_mgr.identity.context(req))
            self._begin()

    @property
    def _id(self) -> str:
        return transfer_id(self.bootstrap_room)

    def _begin(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        self._fail(ABORT_REASON_REQUEST)

    def clear(self) -> None:
        """SGLang frees the pages next."""
        if self._transfer:
            self._transfer.cancel()
            self._transfer.wait()  # only a read that cannot be stopped is still pending
        self.kv_mgr.transceiver.poll()  # or its list would grow

    def failure_exception(self) -> None:
        reason = self._failure or (self._transfer and self._transfer.error)
        self.clear()  # not every path calls both
        raise KVTransferError(self.bootstrap_room, str(reason or "another rank failed"), not reason)

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self.clear()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except KVFerryError as error:
            self._fail(str(error))
