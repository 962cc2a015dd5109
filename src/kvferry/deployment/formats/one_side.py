"""What `--context` or `--generation` is given: a TensorRT-LLM worker's own file, or a worker's command line."""

import os
import re
import shlex
from pathlib import Path

from kvferry.deployment.section import Section
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError

_PROGRAM = re.compile(
    r"""(\S*/)?(?P<command>vllm|sglang)\ serve
    | (\S*/)?python[\d.]*\ -m\ (dynamo\.)?(?P<module>vllm|sglang)[\w.]*""",
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z]")
_END_OF_COMMAND = re.compile(r"[&|;]|\d?>")
_DASHES = ("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")
_WHOLE_FILE_KEYS = ("context_servers", "generation_servers", "worker_config", "roles", "resources")


def section_of(role: str, text: str) -> Section:
    """Raises UsageError if the file or the command line is malformed."""
    if os.path.exists(text) or (len(text.split()) == 1 and not text.startswith("-")):
        return _from_file(role, text)
    try:
        words = shlex.split(re.sub(r"\\\s*\n", " ", text))
    except ValueError as error:
        raise UsageError(f"--{role} is not a command line: {error}") from None
    return section_of_command(role, words)


def section_of_command(role: str, words: list[str]) -> Section:
    """From the words of `VARIABLE=value vllm serve MODEL --flag value`, or of the same for SGLang."""
    environment, words = {}, list(words)
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        environment[assignment[1]] = assignment[2]
        del words[0]
    length = 3 if words[1:2] == ["-m"] else 2
    program = _PROGRAM.fullmatch(" ".join(words[:length]))
    if program is None:
        raise UsageError(f"--{role} is neither a file nor a command line that begins `vllm serve` or `sglang serve`")
    positional, keys = _split_flags(role, words[length:])
    if len(positional) > 1:
        raise UsageError(f"--{role} has {positional[1]!r} where a flag should be")
    config = keys.pop("config", None)
    if config is not None:
        from_file = {key.replace("-", "_"): value for key, value in load_yaml(Path(str(config))).items()}
        keys = from_file | keys
    model = positional[0] if positional else keys.get("model_path", keys.get("model"))
    engine = program["command"] or program["module"]
    return Section(role, engine, f"--{role}", keys, " ", environment=environment, model=str(model) if model else None)


def _from_file(role: str, path: str) -> Section:
    keys = load_yaml(Path(path))
    for key in _WHOLE_FILE_KEYS:
        if key in keys:
            raise UsageError(f"{path} has {key}, so it describes a whole deployment; give it without --{role}")
    model = keys.pop("model", None)
    return Section(role, "trtllm", path, keys, ": ", model=str(model) if model else None)


def _split_flags(role: str, words: list[str]) -> tuple[list[str], dict[str, object]]:
    """The words before the first flag, and the flags as a YAML file would have them. The last of a name counts."""
    positional: list[str] = []
    flags: dict[str, list[str]] = {}
    values = positional
    for word in words:
        if _END_OF_COMMAND.match(word):
            break
        if word.startswith(_DASHES):
            raise UsageError(f"--{role} has {word!r}, which begins with a typographic dash; type --")
        if _FLAG.match(word):
            name, equals, value = word.partition("=")
            name = name[2:].replace("-", "_") if name.startswith("--") else name
            values = [value] if equals else []
            flags.pop(name, None)
            flags[name] = values
        else:
            values.append(word)
    return positional, {name: _value(values) for name, values in flags.items()}


def _value(values: list[str]) -> object:
    if not values:
        return "true"
    return values[0] if len(values) == 1 else values
