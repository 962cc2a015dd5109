"""What a request's two ends share. An exception would stop SGLang's scheduler, so each keeps its error for `poll`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

from kvferry import KVFerryError, Status, Transfer
from kvferry.engines.rooms import prompt_tag

log = logging.getLogger("kvferry")

HTTP_ADDRESS = "sglang.http"  # in `aux`: prefill's host and port
_POLLS = {Status.PENDING: KVPoll.Transferring, Status.DONE: KVPoll.Success}


class HandOff:
    _transfer: Transfer | None = None
    _failure: str | None = None
    _tag = b""

    def __init__(self, mgr: Any, bootstrap_room: int) -> None:
        self.kv_mgr, self.bootstrap_room, self._req = mgr, bootstrap_room, mgr.newest_request
        # A request that decode has retracted needs the cache of its answer too, but for the last token.
        prompt: Any = np.concatenate([self._req.origin_input_ids, self._req.output_ids[:-1]])
        self._num_tokens = len(prompt)
        try:
            self._tag = prompt_tag(prompt, mgr.identity.context(self._req))
        except (AttributeError, KeyError, TypeError, ValueError) as error:  # a client wrote these fields
            self._note_failure(f"the request's adapter or embeddings are unusable: {error!r}")

    def abort(self) -> None:
        self._failure = self._failure or ABORT_REASON_REQUEST
        self.clear()

    def clear(self) -> None:
        if self._transfer:
            self._transfer.cancel()
            self._transfer.wait()  # for a read that cannot be stopped, since SGLang frees the pages next
        self.kv_mgr.transceiver.poll()  # or its list would grow

    def failure_exception(self) -> None:
        reason = self._failure or (self._transfer and self._transfer.error)
        self.clear()  # not every path calls both
        raise KVTransferError(self.bootstrap_room, str(reason or "another rank failed"), not reason)

    def _state(self) -> Any:
        if self._failure:
            return KVPoll.Failed
        return _POLLS.get(self._transfer.status, KVPoll.Failed) if self._transfer else KVPoll.WaitingForInput

    def _origin(self) -> dict[str, Any]:
        """What ties a transfer to SGLang's log and to its trace."""
        trace, headers = self._req.time_stats.trace_ctx, dict[str, str]()
        if trace.tracing_enable:
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            TraceContextTextMapPropagator().inject(headers, trace.root_span_context)
        return {"request_id": self._req.rid, "traceparent": headers.get("traceparent")}

    def _fail(self, reason: str) -> None:
        self._note_failure(reason)
        self.clear()

    def _note_failure(self, reason: str) -> None:
        """The library logs a transfer that it has failed itself."""
        if self._state() != KVPoll.Failed:
            log.warning("hand-off %r failed: %s (request_id %.256r)", str(self.bootstrap_room), reason, self._req.rid)
        self._failure = self._failure or reason

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except KVFerryError as error:
            self._fail(str(error))
