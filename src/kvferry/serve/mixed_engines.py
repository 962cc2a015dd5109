"""What cannot be handed over between SGLang and another engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.deployment.engines.sglang_ferry import mixing_obstacle
from kvferry.deployment.model import Model
from kvferry.engines import rooms
from kvferry.serve.http import ApiError
from kvferry.serve.worker_client import WorkerClient
from kvferry.serve.worker_events import WorkerError

_CHANGING_LOGITS = ("logit_bias", "presence_penalty", "frequency_penalty")


def are_mixed(workers: Sequence[WorkerClient]) -> bool:
    return len({worker.sglang is None for worker in workers}) > 1


def obstacle(model: Model | None) -> str | None:
    """Why the model's cache cannot cross. If it is not known here, the workers refuse for themselves."""
    return None if model is None else mixing_obstacle(model)


def check_request(workers: Sequence[WorkerClient], body: Mapping[str, Any], models_obstacle: str | None) -> None:
    """Raise ApiError if some pair of these workers could not answer as one engine does."""
    if not are_mixed(workers):
        return
    if models_obstacle:
        raise ApiError(501, models_obstacle, "unsupported_model")
    for name in _CHANGING_LOGITS:
        if body.get(name) and "logprobs" in body:
            reason = "SGLang counts it in them, and the other side's engine does not"
            raise ApiError(400, f"{name} is not supported with logprobs: {reason}", "unsupported_parameter", name)


def check_offer(params: Mapping[str, Any] | None) -> None:
    """Raise WorkerError unless an SGLang decode can take the offer of a prefill that answered `params`."""
    if rooms.ROOM_FIELD not in (params or {}):
        raise WorkerError(
            "SGLang needs the cache of the whole prompt and the first token, and prefill offers less: "
            "it has a window, recurrent state or several MTP modules, or its log says why it made no offer"
        )
