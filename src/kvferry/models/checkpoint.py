"""Reads the files that describe a checkpoint: a preset, a folder, a config.json or a hub id."""

import difflib
import json
import os
import re
from http import HTTPStatus
from importlib.resources import files
from pathlib import Path
from typing import Any

from kvferry.errors import UsageError
from kvferry.models.model_config import ModelConfig
from kvferry.models.quantization import QUANT_FILE

PRESETS: dict[str, dict[str, Any]] = json.loads(files(__package__).joinpath("presets.json").read_text())
_MAX_BYTES = 10_000_000


def load_config(model: str) -> ModelConfig:
    """Reads config.json, and hf_quant_config.json where it lies beside it. Raises UsageError."""
    if not model:
        raise _not_found(model, "its name is empty")
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path / "config.json"):
        path /= "config.json"
    elif model.lower() in PRESETS:
        return ModelConfig(model.lower(), PRESETS[model.lower()])
    elif os.path.isdir(path):
        raise UsageError(f"the folder {model} has no config.json")
    elif not os.path.isfile(path):
        return _from_hub(model)
    beside = path.with_name(QUANT_FILE)
    quant_document = _read(beside, model) if os.path.lexists(beside) else None
    return ModelConfig(model, _read(path, model), quant_document)


def _read(path: Path, model: str) -> Any:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise UsageError(f"cannot read the {path.name} of {model[:200]}: it is not valid JSON ({error})") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the {path.name} of {model[:200]}: {error}") from None


def _from_hub(model: str) -> ModelConfig:
    document = _read(_download(model), model)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        path = hf_hub_download(model, QUANT_FILE)
    except Exception as error:
        # The client's cache records that a file does not exist, so that is known offline too.
        if _is_404(error) or try_to_load_from_cache(model, QUANT_FILE) is not None:
            return ModelConfig(model, document)
        notice = (
            f"warning: the hub did not say whether {model} has an {QUANT_FILE} ({type(error).__name__}); "
            "if it does, the cache may be FP8"
        )
        return ModelConfig(model, document, notices=(notice,))
    return ModelConfig(model, document, _read(Path(path), model))


def _is_404(error: Exception) -> bool:
    """The client wraps the 404 of a mirror that lacks the hub's own headers in another error."""
    responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
    return any(response is not None and response.status_code == HTTPStatus.NOT_FOUND for response in responses)


def _download(model: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise _not_found(model, "it is not a preset, a folder or a hub id (owner/name)")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise _not_found(model, "it is not a folder, and hub ids need `pip install huggingface_hub`") from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise _not_found(model, f"it is not a folder, and the hub gave no config ({type(error).__name__})") from None


def _not_found(model: str, why: str) -> UsageError:
    letters = re.sub(r"[\W_]", "", model.lower())
    inside = [name for name in PRESETS if re.sub(r"\W", "", name) in letters]
    near = sorted(inside, key=len, reverse=True) or difflib.get_close_matches(model.lower().split("/")[-1], PRESETS, 1)
    hint = f" Did you mean the preset {near[0]}?" if near else ""
    return UsageError(f"cannot find the model {model!r}: {why}.{hint} The presets are {', '.join(PRESETS)}.")
