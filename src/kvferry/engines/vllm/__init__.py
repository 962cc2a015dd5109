"""The vLLM connector, and a middleware for vLLM's API server. vLLM is imported only with the connector.

`NixlConnector` is the same class. Dynamo admits a connector by its name, and vLLM looks the name up in this module.
"""

from contextlib import suppress
from typing import Any

__all__ = ["KVFerryConnector", "KVPathMiddleware", "NixlConnector"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "KVPathMiddleware":
        from kvferry.engines.vllm.middleware import KVPathMiddleware

        return KVPathMiddleware
    from kvferry.engines.vllm import versions

    versions.check_installed()
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvferry.engines.vllm.connector import KVFerryConnector

    # MultiConnector finds the class that reads a child's statistics only in vLLM's registry.
    with suppress(ValueError):  # it is there already
        KVConnectorFactory.register_connector("KVFerryConnector", __name__, "KVFerryConnector")
    return KVFerryConnector
