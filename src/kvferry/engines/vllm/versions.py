"""All that differs between the supported versions of vLLM."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource


class ConnectorBase(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM's connector interface, with the parts that only some versions have."""

    _cache_hit_source = CacheHitSource.P2P
