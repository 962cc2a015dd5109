"""Which of NIXL's plugins the two sides use, from their settings, the engines' variables and `--nixl-plugin`."""

import re

from kvferry.deployment.schema import Reader

PLUGIN_VARIABLE = "TRTLLM_NIXL_KVCACHE_BACKEND"
DEFAULT_PLUGIN = "UCX"
BACKENDS_WITH_PLUGIN = ("auto", "nixl")


def plugin_name(text: str) -> str:
    """As NIXL spells it."""
    return text.strip().upper()


def read_plugin(reader: Reader, path: str, text: str) -> str:
    """The name that was written at `path`. Whether that plugin is installed shows when a rank starts."""
    if not re.fullmatch(r"\w+", plugin_name(text), re.ASCII):
        reader.error(path, f"must be the name of one NIXL plugin, such as UCX or LIBFABRIC, but is {text[:60]!r}")
    return plugin_name(text)
