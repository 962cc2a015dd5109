"""When the GPU has finished a request's last step.

Under async scheduling a request's offer reaches the workers with the second step after its own. By then the stream
holds another request's whole prefill, so an offer waits for an event instead of for the stream.
"""

from collections.abc import Callable, Iterable
from typing import Any


class StepEvents:
    """`record` returns an event that passes once all the work queued so far is done, or None if there is no queue."""

    def __init__(self, record: Callable[[], Any] = lambda: None) -> None:
        self._record = record
        self._computing: set[str] = set()
        self._events: dict[str, Any] = {}

    def begin_step(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._events.pop(request_id, None)
            self._computing.add(request_id)

    def end_step(self) -> None:
        """Call once all the step's writes to the cache are queued. A drafter's follow the sampled token."""
        if self._computing:
            self._events.update(dict.fromkeys(self._computing, self._record()))
            self._computing.clear()

    def take(self, request_id: str) -> Any:
        """The request's `stream` for `send`. Without an event it is None, which waits for the whole stream."""
        self._computing.discard(request_id)
        return self._events.pop(request_id, None)
