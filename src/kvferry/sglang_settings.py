"""The name and the settings of the SGLang backend. The readers of deployment files and `serve` follow them too."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from kvferry.config import TransceiverConfig
from kvferry.errors import UsageError

BACKEND = "kvferry"
"""The value of `--disaggregation-transfer-backend`."""
VARIABLE = "KVFERRY_SGLANG_CONFIG"

_KEYS = {field.name for field in dataclasses.fields(TransceiverConfig)} | {"model_identity"}


def read_variable(environment: Mapping[str, str]) -> dict[str, Any]:
    """Raises UsageError unless it is unset, or a JSON object of known settings. Their values are not checked."""
    try:
        given = {**json.loads(environment.get(VARIABLE) or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"{VARIABLE} must be a JSON object: {error}. On a command line, put it in single quotes"
        ) from None
    if unknown := given.keys() - _KEYS:
        raise UsageError(f"{VARIABLE} has no setting {', '.join(sorted(unknown))}; it takes {', '.join(sorted(_KEYS))}")
    return given
