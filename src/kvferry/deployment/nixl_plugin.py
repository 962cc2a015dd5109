"""Which of NIXL's plugins the two sides use, from their settings, the engines' variables and `--nixl-plugin`."""

import os
import re
from typing import NamedTuple

from kvferry.deployment.description import Side
from kvferry.deployment.schema import Reader

PLUGIN_VARIABLE = "TRTLLM_NIXL_KVCACHE_BACKEND"
DEFAULT_PLUGIN = "UCX"
BACKENDS_WITH_PLUGIN = ("auto", "nixl")
PLUGIN_FLAG = "--nixl-plugin"
PLUGIN_KEY = "cache_transceiver_config.nixl_plugin"


class ChosenPlugin(NamedTuple):
    name: str = DEFAULT_PLUGIN
    notices: tuple[str, ...] = ()
    is_inherited: bool = False


class _Choice(NamedTuple):
    """A plugin's name as it was written, and where."""

    text: str
    path: str
    role: str = ""
    """Empty if it is for both sides."""
    is_variable: bool = False

    @property
    def plugin(self) -> str:
        return plugin_name(self.text)


def plugin_name(text: str) -> str:
    """As NIXL spells it."""
    return text.strip().upper()


def read_plugin(reader: Reader, path: str, text: str) -> str:
    """The name that was written at `path`. Whether that plugin is installed shows when a rank starts."""
    if not re.fullmatch(r"\w+", plugin_name(text), re.ASCII):
        reader.error(path, f"must be the name of one NIXL plugin, such as UCX or LIBFABRIC, but is {text[:60]!r}")
    return plugin_name(text)


def choose_plugin(
    reader: Reader, sides: list[Side], backend: str, override: str | None, is_backend_overridden: bool
) -> ChosenPlugin:
    """Errors go to `reader`."""
    levels = [level for level in _choices_by_precedence(sides, override) if level]
    if not levels:
        return ChosenPlugin()
    winners, *overridden = levels
    if backend not in BACKENDS_WITH_PLUGIN:
        return ChosenPlugin(notices=_without_nixl(reader, winners, backend, is_backend_overridden))
    first, *others = winners
    is_inherited = first.is_variable and not first.role
    plugin = first.plugin if is_inherited else read_plugin(reader, first.path, first.text)
    for other in others:
        if other.plugin != plugin:
            reader.error(other.path, f"the two sides must use one NIXL plugin, but name {plugin} and {other.plugin}")
    notices = [
        f"{first.path} overrides {choice.path}, which names {choice.plugin}"
        for level in overridden
        for choice in level
        if choice.plugin != plugin
    ]
    if plugin == DEFAULT_PLUGIN:
        return ChosenPlugin(plugin, tuple(dict.fromkeys(notices)), is_inherited)
    usage = "; backend auto uses it only between hosts" if backend == "auto" else ""
    notices.append(f"NIXL's plugin is {plugin}, from {first.path}{usage}")
    naming = {choice.role for level in levels for choice in level if choice.plugin == plugin}
    if len(sides) > 1 and naming == {first.role} and first.role:
        notices.append(f"warning: only the {first.role} side names {plugin}; both need it, and get it here")
    return ChosenPlugin(plugin, tuple(dict.fromkeys(notices)), is_inherited)


def _choices_by_precedence(sides: list[Side], override: str | None) -> list[list[_Choice]]:
    """The flag, the sides' settings, the variables that are written for their workers, and this shell's."""
    flag = [] if override is None else [_Choice(override, PLUGIN_FLAG)]
    settings, written, inherited = [], [], []
    for side in sides:
        if text := side.servers.cache_transceiver_config.nixl_plugin:
            settings.append(_Choice(text, side.path_of(PLUGIN_KEY), side.role))
        for variable in filter(None, (side.plugin_variable, PLUGIN_VARIABLE)):
            if text := side.environment.get(variable):
                written.append(_Choice(text, f"{side.path} {variable}", side.role, is_variable=True))
            if text := os.environ.get(variable, "").strip():
                inherited.append(_Choice(text, variable, is_variable=True))
    return [flag, settings, written, inherited]


def _without_nixl(reader: Reader, choices: list[_Choice], backend: str, is_backend_overridden: bool) -> tuple[str, ...]:
    """A flag or a setting contradicts the backend. A variable only has no effect, as in TensorRT-LLM."""
    notices = []
    for choice in choices:
        is_flag = choice.path == PLUGIN_FLAG
        if choice.plugin == DEFAULT_PLUGIN and not is_flag:
            continue
        if is_flag or not (choice.is_variable or is_backend_overridden):
            text = f"names NIXL's plugin {choice.plugin}, but the backend is {backend}; make that NIXL, or remove this"
            reader.error(choice.path, text)
        else:
            notices.append(f"warning: {choice.path} names {choice.plugin}, but backend {backend} does not use NIXL")
    return tuple(dict.fromkeys(notices))
