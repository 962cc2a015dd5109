"""Imports UCXX, whose `__init__` would write its own UCX_* defaults into the environment of the whole process."""

import builtins
import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any


def import_ucxx(submodule: str) -> Any:
    """Only inside `loading_ucx`, which keeps other threads of kvferry out."""
    if "ucxx" not in sys.modules:
        _import_with_a_private_environment("ucxx")
    return importlib.import_module(f"ucxx.{submodule}")


def _import_with_a_private_environment(package: str) -> None:
    """In the package's `__init__`, and nowhere else, `import os` gives a stand-in whose `environ` is a copy."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    private_os = SimpleNamespace(**vars(os) | {"environ": os.environ.copy()})

    def private_import(name: str, *arguments: Any, **keywords: Any) -> ModuleType | SimpleNamespace:
        return private_os if name == "os" else builtins.__import__(name, *arguments, **keywords)

    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": private_import}
    sys.modules[package] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[package]
        raise
