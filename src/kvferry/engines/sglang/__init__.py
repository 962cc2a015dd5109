"""SGLang's transfer backend `kvferry`. Every server in the environment runs `register`, whichever backend it takes."""

import functools
import sys
from collections.abc import Callable
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

from kvferry.errors import UsageError
from kvferry.sglang_settings import BACKEND

_VERSION = "1.0.1"


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    add_disagg_transfer_backend_choices([BACKEND])
    HookRegistry.register("sglang.srt.disaggregation.utils.TransferBackend._missing_", _look_up_name, HookType.AROUND)
    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _look_up_class, HookType.AROUND)
    HookRegistry.register("sglang.srt.managers.tokenizer_manager.TokenizerManager.init_disaggregation", _add_route)


def _add_route(*_: object, **__: object) -> None:
    """Each process that serves HTTP has one TokenizerManager. So has an offline Engine, which has no server."""
    from sglang.srt.runtime_context import get_disagg

    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if server and get_disagg().disaggregation_transfer_backend == BACKEND:
        from kvferry.engines.sglang.kv_path import add_route

        add_route(server.app)


def _look_up_name(original: Callable[[object], Any], name: object) -> Any:
    return _backend() if name == BACKEND else original(name)


@functools.cache
def _backend() -> Any:
    """One more member of the enum. SGLang only logs an error in `register`, so the checks are made here."""
    from sglang.srt.disaggregation import utils

    if version("sglang").partition("+")[0] != _VERSION:
        raise UsageError(f"kvferry knows SGLang {_VERSION}, and not {version('sglang')}")
    member = object.__new__(utils.TransferBackend)
    member._name_, member._value_ = BACKEND.upper(), BACKEND
    try:
        utils.get_kv_class(member, utils.KVClassType.BOOTSTRAP_SERVER)
    except ValueError as error:
        raise UsageError("kvferry's hook on get_kv_class has no effect: does another plug-in hook it?") from error
    return member


def _look_up_class(original: Callable[[Any, Any], Any], transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value != BACKEND:
        return original(transfer_backend, class_type)
    if class_type.value == "bootstrap_server":
        return SimpleNamespace  # nothing is to listen, since prefill's first rank takes the bootstrap port itself
    from kvferry.engines.sglang import manager, pools, receiver, sender

    pools.allow_hnd()
    classes = {"manager": manager.Manager, "sender": sender.Sender, "receiver": receiver.Receiver}
    return classes.get(class_type.value) or original(transfer_backend, class_type)
