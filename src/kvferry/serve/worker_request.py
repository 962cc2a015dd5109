"""A completion request to one worker, in its engine's terms."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec

from kvferry.serve import sglang_api
from kvferry.serve.http import ApiError
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import HandoffEnded, WorkerError, WorkerEvent

_decode_event = msgspec.json.Decoder(WorkerEvent).decode


async def complete(worker: WorkerClient, body: dict[str, Any]) -> AsyncGenerator[WorkerEvent, None]:
    """Post a completion request, and yield its events. Closing the generator ends the request on the worker.

    Raises a 400 if the worker refuses the request, and WorkerError for any other failure.
    """
    read: Callable[[bytes], WorkerEvent]
    if worker.sglang:
        path, body, read = "/generate", sglang_api.request(body), sglang_api.EventReader()
    else:
        body = body | {"model": worker.model.id, "return_token_ids": True, "return_tokens_as_token_ids": True}
        path, read = "/v1/completions", _decode_event
    async with aclosing(worker.post(path, body)) as answers:
        async for status, data in answers:
            try:
                event = read(data)
            except msgspec.DecodeError as error:
                raise WorkerError(f"the {worker} failed: {error}") from error
            yield _checked(worker, event, status)


def _checked(worker: WorkerClient, event: WorkerEvent, status: int) -> WorkerEvent:
    if event.error is None and status == 200:
        return event
    error = event.error or {}
    message = str(error.get("message", f"status {status}"))
    if status == 400 or error.get("code") == 400:
        raise ApiError(400, message)
    kind = HandoffEnded if error.get("handoff_ended") else WorkerError
    raise kind(f"the {worker} failed: {message}")
