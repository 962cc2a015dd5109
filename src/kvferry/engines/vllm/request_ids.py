"""Which of vLLM's requests come from one API call. A client chooses part of each id, so an id is only a hint."""

import os
import re
from typing import Any

_SAMPLE_INDEX = re.compile(r"\A[0-9]+_")
_LATER_PROMPT = re.compile(r"([0-9]+_)?cmpl-.*-[1-9][0-9]{0,3}", re.DOTALL)
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")


def parent_of(request: Any) -> tuple[str, float]:
    """Equal for the n samples of a prompt. vLLM names them `index_id`, and gives them one time of arrival."""
    return _SAMPLE_INDEX.sub("", request.request_id), request.arrival_time


def is_later_prompt(request: Any) -> bool:
    """Whether it is not the first prompt of a completion call, and so has no ticket. vLLM names it `cmpl-id-index`."""
    if request.abort_immediately:  # stands for a whole call that the API server has rejected
        return False
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":  # takes one prompt a call, and appends no index
        return False
    return bool(_LATER_PROMPT.fullmatch(_RANDOM_SUFFIX.sub("", request.request_id)))
