"""The two calls that vLLM does not make around sleep mode, or whenever else it unmaps the cache.

A peer's mapping would keep the old memory, so the workers close their Transceivers before the cache is unmapped. They
start new ones at the next handshake, which also gives the scheduler the new address for its tickets.
"""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def unregister_before_unmapping() -> None:
    """In a worker of a vLLM that does not call `unregister_kv_caches` by itself."""
    from vllm.v1.worker.gpu_worker import Worker

    _call_first(Worker, "sleep", _before_sleep)
    _call_first(Worker, "discard", _before_discard)


@functools.cache
def handshake_before_resuming() -> None:
    """In the scheduler's process. vLLM unmaps the cache only while the scheduler is paused.

    Newer versions repeat the handshake on waking, but not after they have lent the cache's memory to a weight update.
    """
    from vllm.v1.engine.core import EngineCore

    _call_first(EngineCore, "resume_scheduler", _before_resuming)


def _before_sleep(worker: Any, level: int = 1) -> None:
    _unregister()


def _before_discard(worker: Any, tags: tuple[str, ...]) -> None:
    if "kv_cache" in tags:
        _unregister()


def _unregister() -> None:
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    if has_kv_transfer_group():
        connector = get_kv_transfer_group()
        for child in getattr(connector, "sub_connectors", [connector]):  # those of a MultiConnector
            if hasattr(child, "unregister_kv_caches"):
                child.unregister_kv_caches()


def _before_resuming(core: Any) -> None:
    connector = core.scheduler.get_kv_connector()
    if connector is None or core.model_executor.is_sleeping:
        return
    replies = core.model_executor.get_kv_connector_handshake_metadata()
    metadata = {ranks: value for reply in replies if reply for ranks, value in reply.items()}
    if metadata:
        connector.set_xfer_handshake_metadata_pp_aware(metadata)


def _call_first(cls: type, name: str, hook: Callable[..., None]) -> None:
    method = getattr(cls, name)

    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(cls, name, hooked)
