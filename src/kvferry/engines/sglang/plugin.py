"""Adds a name to SGLang's closed list of transfer backends.

`register` runs in every process of every server in the environment, before the arguments are parsed. So its hooks act
only on that name, and all else waits until a server builds our manager.
"""

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from kvferry.errors import UsageError

NAME = "kvferry"
VERSIONS = ("1.0.1",)

_LOOK_UP_NAME = "sglang.srt.disaggregation.utils.TransferBackend._missing_"
_LOOK_UP_CLASS = "sglang.srt.disaggregation.utils.get_kv_class"


class BootstrapServer:
    """Does not listen, since prefill's first rank takes the bootstrap port itself."""

    def __init__(self, host: str, port: int) -> None:
        pass


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    add_disagg_transfer_backend_choices([NAME])
    HookRegistry.register(_LOOK_UP_NAME, _look_up_name, HookType.AROUND)
    HookRegistry.register(_LOOK_UP_CLASS, _look_up_class, HookType.AROUND)


def _look_up_name(original: Callable[[object], Any], name: object) -> Any:
    return _backend() if name == NAME else original(name)


@functools.cache
def _backend() -> Any:
    """One more member of the enum. SGLang only logs an error in `register`, so the checks are made here."""
    if version("sglang").partition("+")[0] not in VERSIONS:
        raise UsageError(f"kvferry knows SGLang {', '.join(VERSIONS)}, and not {version('sglang')}")
    from sglang.srt.disaggregation import utils

    member = object.__new__(utils.TransferBackend)
    member._name_, member._value_ = NAME.upper(), NAME
    try:
        took_effect = utils.get_kv_class(member, utils.KVClassType.BOOTSTRAP_SERVER) is BootstrapServer
    except ValueError:
        took_effect = False
    if not took_effect:
        raise UsageError(f"kvferry's hook on {_LOOK_UP_CLASS} has no effect: look for another plug-in that hooks it")
    return member


def _look_up_class(original: Callable[[Any, Any], Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != NAME or class_type.value == "kvargs":
        return original(transfer_backend, class_type)
    if class_type.value == "bootstrap_server":
        return BootstrapServer
    from kvferry.engines.sglang import manager, receiver, sender

    return {"manager": manager.Manager, "sender": sender.Sender, "receiver": receiver.Receiver}[class_type.value]
