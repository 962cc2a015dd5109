"""The token that prefill has sampled, for a decode engine that never runs the prompt."""

import inspect
from typing import Any

from kvferry.engines.rooms import SampledToken


def read(request: Any) -> SampledToken | None:
    """Call it from `request_finished`. None if the request has sampled nothing."""
    sampled = request.all_token_ids[request.num_prompt_tokens :]
    if not sampled:
        return None
    num_top = request.sampling_params.logprobs
    # vLLM keeps no log-probabilities of an earlier step. -1 asks for the whole vocabulary's, which no offer can carry.
    if num_top is None or num_top < 0 or len(sampled) > 1:
        return SampledToken(sampled[0])
    runner_output = _output_of_this_step()
    if runner_output is None or not runner_output.logprobs:
        return SampledToken(sampled[0])
    logprobs_lists = runner_output.logprobs.slice_request(runner_output.req_ids.index(request.request_id), 1)
    # The sampled token's column comes before those of the likeliest, of which the batch may have asked for more.
    ids = logprobs_lists.logprob_token_ids[0][: 1 + num_top].tolist()
    values = logprobs_lists.logprobs[0][: 1 + num_top].tolist()
    return SampledToken(sampled[0], values[0], list(zip(ids[1:], values[1:], strict=True)))


def _output_of_this_step() -> Any:
    """The argument of the scheduler's call that has led here. vLLM does not hand it to a connector."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "update_from_output":
            return frame.f_locals.get("model_runner_output")
        frame = frame.f_back
    return None
