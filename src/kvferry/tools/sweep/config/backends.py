"""Reads a config's `combinations`: the backends, each with the NIXL plugin that is chosen for it."""

import os

from kvferry.deployment.nixl_plugin import (
    BACKENDS_WITH_PLUGIN,
    DEFAULT_PLUGIN,
    PLUGIN_FLAG,
    PLUGIN_VARIABLE,
    plugin_name,
    read_plugin,
)
from kvferry.deployment.schema import Reader
from kvferry.errors import UsageError
from kvferry.tools.sweep.config.keys import MatrixEntry
from kvferry.tools.sweep.plan import EnvironmentSet, join_backend, swept_variables
from kvferry.tools.synthetic.rank_host import check_backend


def read_backends(
    entries: tuple[MatrixEntry, ...],
    sets: tuple[EnvironmentSet, ...],
    override: str | None,
    reader: Reader,
    notices: list[str],
) -> tuple[str, ...]:
    """For `Plan.backends`. The plugin is `override`, or else the entry's, or else the set's or the shell's variable."""
    forced = "" if override is None else read_plugin(reader, PLUGIN_FLAG, override)
    backends, plugins = [], []
    for index, entry in enumerate(entries):
        path = f"test_matrix.combinations[{index}]"
        name = _backend_name(entry, path, reader, notices)
        written = entry.nixl_plugin and read_plugin(reader, f"{path}.nixl_plugin", entry.nixl_plugin)
        if name in BACKENDS_WITH_PLUGIN:
            if forced and written not in ("", forced):
                notices.append(f"{PLUGIN_FLAG} {forced} overrides the file's nixl_plugin {written}")
            plugins.append(forced or written)
            backends.append(join_backend(name, forced or written or _inherited_plugin(sets, reader, notices)))
        elif name:
            if written:
                reader.error(f"{path}.nixl_plugin", f"is a setting of the NIXL backend, not of {name.upper()}")
            backends.append(name)
    if forced and not plugins:
        reader.error(PLUGIN_FLAG, "is a setting of the NIXL backend, which is not among test_matrix.combinations")
    _check_variable(sets, plugins, reader, notices)
    return tuple(dict.fromkeys(backends))


def _backend_name(entry: MatrixEntry, path: str, reader: Reader, notices: list[str]) -> str:
    """Empty only if `reader` holds an error."""
    if entry.runtime == "CPP":
        notices.append("runtime CPP: kvferry has one runtime, so each backend runs once, labelled kvferry")
    if entry.backend is None:
        return ""
    if entry.backend.lower() == "default":
        notices.append("backend DEFAULT is NIXL, as in TensorRT-LLM")
        return "nixl"
    try:
        return check_backend(entry.backend.lower())
    except UsageError as error:
        reader.error(f"{path}.backend", str(error))
        return ""


def _shell_variable(sets: tuple[EnvironmentSet, ...]) -> str:
    return "" if PLUGIN_VARIABLE in swept_variables(sets) else os.environ.get(PLUGIN_VARIABLE, "")


def _inherited_plugin(sets: tuple[EnvironmentSet, ...], reader: Reader, notices: list[str]) -> str:
    """The shell's choice becomes part of the combination, so that a rerun cannot mix the results of two plugins."""
    plugin = read_plugin(reader, PLUGIN_VARIABLE, _shell_variable(sets) or DEFAULT_PLUGIN)
    if plugin == DEFAULT_PLUGIN:
        return ""
    notices.append(f"NIXL's plugin is {plugin}, because {PLUGIN_VARIABLE} says so in this shell")
    return plugin


def _check_variable(sets: tuple[EnvironmentSet, ...], plugins: list[str], reader: Reader, notices: list[str]) -> None:
    """`plugins` has the plugin that each combination over NIXL names, or an empty string where it names none."""
    values = {plugin_name(_shell_variable(sets))}
    for index, env_set in enumerate(sets):
        if value := env_set.env.get(PLUGIN_VARIABLE):
            values.add(read_plugin(reader, f"ucx_env_sweep[{index}].env.{PLUGIN_VARIABLE}", value))
    values.discard("")
    if values and not plugins:
        notices.append(f"{PLUGIN_VARIABLE} has no effect, since NIXL is not among the combinations")
    elif any(plugin and values - {plugin} for plugin in plugins):
        notices.append(f"{PLUGIN_VARIABLE} has no effect on a combination for which a plugin is named")
