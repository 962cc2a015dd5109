"""Which LoRA adapters a vLLM worker has."""

from collections.abc import Callable
from typing import Any

from kvferry.engines.lora import Adapter, AdapterFiles
from kvferry.engines.wrapping import wrap


class AdapterWatcher:
    """vLLM's prefix cache knows an adapter by its name and path, and its workers know it by its number."""

    def __init__(self, lora_manager: Any, next_step: Callable[[], int]) -> None:
        self._manager = lora_manager
        self._next_step = next_step
        self._loaded: dict[int, Adapter] = {}
        self._used: dict[tuple[str, str], Adapter] = {}
        self._replaced_at: dict[tuple[str, str], int] = {}
        self._files = AdapterFiles()
        wrap(lora_manager, "_load_adapter", self._load_adapter)

    def computed_with(self, lora_request: Any, step: int) -> Adapter | None:
        """That of all which has been computed since `step` under the request's name and path. None if it changed."""
        key = _cache_key(lora_request)
        adapter = self._used.get(key)
        if adapter != self._loaded.get(lora_request.lora_int_id) or step < self._replaced_at.get(key, 0):
            return None
        return adapter

    def will_use(self, lora_request: Any) -> Adapter:
        """The one in memory, unless vLLM is going to read the files."""
        number = lora_request.lora_int_id
        if not lora_request.load_inplace and self._manager._adapter_manager.get_adapter(number) is not None:
            return self._loaded[number]
        return self._files.read(lora_request.lora_path)

    def _load_adapter(self, load: Callable[[Any], Any], lora_request: Any) -> Any:
        lora = load(lora_request)
        adapter = self._files.read(lora_request.lora_path)
        key = _cache_key(lora_request)
        if self._used.get(key, adapter) != adapter:
            self._replaced_at[key] = self._next_step()
        self._used[key] = self._loaded[lora_request.lora_int_id] = adapter
        return lora


def _cache_key(lora_request: Any) -> tuple[str, str]:
    return lora_request.lora_name, lora_request.lora_path
