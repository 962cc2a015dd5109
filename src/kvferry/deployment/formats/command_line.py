"""A worker's `vllm serve` or `sglang serve` line, as it is pasted from a script or a guide."""

import re
import shlex
from pathlib import Path

from kvferry.deployment.engines.flags import num_values, spelled
from kvferry.deployment.engines.sglang_flags import SglangFlags
from kvferry.deployment.engines.vllm_flags import VllmFlags
from kvferry.deployment.section import Section
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError

_FLAGS = {"vllm": VllmFlags, "sglang": SglangFlags}
_PROGRAM = re.compile(r"(\S*/)?(?P<command>vllm|sglang) serve|-m (dynamo\.)?(?P<module>vllm|sglang)[\w.]*")
"""Two words. What comes before them may set variables or wrap the program, as `env`, `nohup` and `python` do."""
_COMMENT = re.compile(r"(^|\s)#.*")
_CONTINUATION = re.compile(r"\\\s*\n|(?<=\s)\\\s")
"""A backslash that ends a line, or that did before the lines were joined."""
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_SHELL_VARIABLE = re.compile(r"\$(\{[^}]*\}|\w+|@)")
_FLAG = re.compile(r"--?[A-Za-z]")
_END_OF_COMMAND = re.compile(r"[&|;]|\d?>")
_DASHES = ("\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}")


def split_words(role: str, text: str) -> list[str]:
    """As a shell would, but that nothing is expanded. Raises UsageError for a quote that is left open."""
    text = _CONTINUATION.sub(" ", _COMMENT.sub("", text))
    lexer = shlex.shlex(text, posix=True, punctuation_chars="&|;")
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would also begin a comment inside a word.
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"--{role} is not a command line: {error}") from None


def section_of_command(role: str, words: list[str]) -> Section:
    """From the words of `VARIABLE=value vllm serve MODEL --flag value`, or of the same for SGLang."""
    engine, start = _find_program(role, words)
    assignments = filter(None, map(_ASSIGNMENT.fullmatch, words[:start]))
    environment = {assignment[1]: assignment[2] for assignment in assignments}
    positional, keys = _split_flags(role, engine, words[start:])
    if len(positional) > 1:
        raise UsageError(f"--{role} has {positional[1]!r} where a flag should be")
    config = keys.pop("config", None)
    if config is not None:
        from_file = {key.replace("-", "_"): value for key, value in load_yaml(Path(str(config))).items()}
        keys = from_file | keys
    model = positional[0] if positional else keys.get("model_path", keys.get("model"))
    variables = dict.fromkeys(match[0] for match in _SHELL_VARIABLE.finditer(" ".join(words[start:])))
    warning = f"warning: --{role} has shell variables, which are not expanded: {', '.join(variables)}"
    return Section(
        role,
        engine,
        f"--{role}",
        keys,
        separator=" ",
        environment=environment,
        model=str(model) if model else None,
        notices=(warning,) if variables else (),
    )


def _find_program(role: str, words: list[str]) -> tuple[str, int]:
    """The engine, and the index of its first argument."""
    found = []
    for index in range(len(words)):
        program = _PROGRAM.fullmatch(" ".join(words[index : index + 2]))
        if program:
            found.append((program["command"] or program["module"], index + 2))
    if not found:
        raise UsageError(f"--{role} is neither a file nor a command line that begins `vllm serve` or `sglang serve`")
    if len(found) > 1:
        raise UsageError(f"--{role} has {len(found)} commands; give the one that starts a {role} worker")
    return found[0]


def _split_flags(role: str, engine: str, words: list[str]) -> tuple[list[str], dict[str, object]]:
    """The words that no flag takes, and the flags as a YAML file would have them. The last of a name counts."""
    positional: list[str] = []
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    most_values: int | None = 0
    for word in words:
        if _END_OF_COMMAND.match(word):
            break
        if word.startswith(_DASHES):
            raise UsageError(f"--{role} has {word!r}, which begins with a typographic dash; type --")
        if _FLAG.match(word):
            name, equals, value = word.partition("=")
            name = name[2:].replace("-", "_") if name.startswith("--") else name
            values = [value] if equals else []
            most_values = 1 if equals else num_values(name, _FLAGS[engine])
            flags.pop(name, None)
            flags[name] = values
        elif len(values) == most_values:
            positional.append(word)
        else:
            values.append(word)
    for name, values in flags.items():
        if not values and num_values(name, _FLAGS[engine]) == 1:
            raise UsageError(f"--{role} has {spelled(name)} without a value")
    return positional, {name: _value(values) for name, values in flags.items()}


def _value(values: list[str]) -> object:
    if not values:
        return "true"
    return values[0] if len(values) == 1 else values
