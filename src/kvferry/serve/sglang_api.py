"""Translates between vLLM's dialect of /v1/completions and SGLang's /generate, which takes and gives token ids."""

from typing import Any

import msgspec

from kvferry.engines.rooms import SampledToken
from kvferry.serve.worker_events import LEAST_LOGPROB, Choice, WorkerEvent

_SAME_NAMES = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "ignore_eos")
_HANDOFF_ENDED = (None, 500)
"""The status of an abort from either side, and that of a failed transfer. A request that is turned away has another."""
_PROMPT_MARGIN = 6
"""SGLang's longest prompt is shorter than its longest request by this, and by what it reserves for drafts."""


class ServerInfo(msgspec.Struct):
    """What the front end reads of /server_info."""

    disaggregation_mode: str
    disaggregation_transfer_backend: str
    disaggregation_bootstrap_port: int
    max_req_len: int
    """Less than the model's length if the pool is smaller."""
    max_req_input_len: int | None = None
    speculative_algorithm: str | None = None
    enable_deterministic_inference: bool | None = None
    skip_tokenizer_init: bool = False

    @property
    def num_reserved_tokens(self) -> int:
        """With EAGLE or MTP, the drafts count towards each request's length."""
        if not self.speculative_algorithm or self.max_req_input_len is None:
            return 0
        return max(0, self.max_req_len - self.max_req_input_len - _PROMPT_MARGIN)

    @property
    def ignores_seeds(self) -> bool:
        return bool(self.speculative_algorithm) and not self.enable_deterministic_inference


class _Scored(msgspec.Struct, array_like=True):
    logprob: float | None
    """Null for minus infinity."""
    id: int

    @property
    def value(self) -> float:
        return LEAST_LOGPROB if self.logprob is None else self.logprob


class _FinishReason(msgspec.Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(msgspec.Struct):
    completion_tokens: int = 0
    finish_reason: _FinishReason | None = None
    output_token_logprobs: list[_Scored] = []
    output_top_logprobs: list[list[_Scored] | None] = []


class _Event(msgspec.Struct):
    output_ids: list[int] = []
    meta_info: _MetaInfo = msgspec.field(default_factory=_MetaInfo)
    error: dict[str, Any] | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


def request(body: dict[str, Any]) -> dict[str, Any]:
    """It always streams. Of `kv_transfer_params`, SGLang takes the room and where to find it."""
    sampling = {name: body[name] for name in _SAME_NAMES}
    sampling |= {"max_new_tokens": body["max_tokens"], "top_k": body["top_k"] or -1}
    if body["logit_bias"]:
        sampling["logit_bias"] = body["logit_bias"]
    if "seed" in body:
        sampling["sampling_seed"] = body["seed"]
    fields = {"input_ids": body["prompt"], "sampling_params": sampling, "stream": True}
    if "logprobs" in body:
        fields |= {"return_logprob": True, "top_logprobs_num": body["logprobs"]}
    params = body.get("kv_transfer_params", {})
    return fields | {name: value for name, value in params.items() if name.startswith("bootstrap_")}


class EventReader:
    """Reads one request's stream. An event repeats all earlier tokens, unless the server streams incrementally."""

    def __init__(self) -> None:
        self._num_tokens = 0

    def __call__(self, data: bytes) -> WorkerEvent:
        event = _decode_event(data)
        if event.error is not None:
            return WorkerEvent(error=event.error if isinstance(event.error, dict) else {"message": event.error})
        meta = event.meta_info
        reason = meta.finish_reason
        if reason and reason.type == "abort":
            error = {"message": reason.message or "it was aborted", "code": reason.status_code}
            return WorkerEvent(error=error | {"handoff_ended": reason.status_code in _HANDOFF_ENDED})
        num_new = meta.completion_tokens - self._num_tokens
        self._num_tokens = meta.completion_tokens
        tokens = [_token(event, index) for index in range(-num_new, 0)]
        return WorkerEvent([Choice.of(tokens, reason.type if reason else None)])


def _token(event: _Event, index: int) -> SampledToken:
    meta = event.meta_info
    if not meta.output_token_logprobs:
        return SampledToken(event.output_ids[index])
    likeliest = meta.output_top_logprobs[index] if meta.output_top_logprobs else None
    top_logprobs = [(row.id, row.value) for row in likeliest or ()]
    return SampledToken(event.output_ids[index], meta.output_token_logprobs[index].value, top_logprobs)
