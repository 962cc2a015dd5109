"""The vLLM connector. vLLM is imported only once the class is asked for."""

from typing import Any

__all__ = ["KVFerryConnector"]


def __getattr__(name: str) -> Any:
    if name != "KVFerryConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvferry.engines.vllm.connector import KVFerryConnector

    return KVFerryConnector
