"""Adapters to inference engines. Each is imported only when it is used, since its engine is optional."""

from importlib.util import find_spec

from kvferry.errors import KVFerryError


def require(extras: str, *modules: str) -> None:
    """Say how to install the optional `modules` that are missing, before an import fails on them."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise KVFerryError(f"this needs {' and '.join(missing)}: pip install 'kvferry[{extras}]'")
