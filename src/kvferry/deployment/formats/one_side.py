"""What `--context` or `--generation` is given: a TensorRT-LLM worker's own file, or a worker's command line."""

import os
from pathlib import Path

from kvferry.deployment.formats.command_line import section_of_command, split_words
from kvferry.deployment.section import Section
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError

_WHOLE_FILE_KEYS = ("context_servers", "generation_servers", "worker_config", "roles", "resources", "base")


def section_of(role: str, text: str) -> Section:
    """Raises UsageError if the file or the command line is malformed."""
    if os.path.exists(text) or (len(text.split()) == 1 and not text.startswith("-")):
        return _from_file(role, text)
    return section_of_command(role, split_words(role, text))


def _from_file(role: str, path: str) -> Section:
    keys = load_yaml(Path(path))
    for key, value in keys.items():
        if key in _WHOLE_FILE_KEYS or (key == "backend" and isinstance(value, dict)):
            raise UsageError(f"{path} has {key}, so it describes a whole deployment; give it without --{role}")
        if "-" in key:
            raise UsageError(
                f"{path} has {key}, and TensorRT-LLM's keys have no dashes; if the file is vLLM's or SGLang's, "
                f"name the engine, as in --{role} 'vllm serve --config {path}'"
            )
    model = keys.pop("model", None)
    return Section(role, "trtllm", path, keys, separator=": ", model=str(model) if model else None)
