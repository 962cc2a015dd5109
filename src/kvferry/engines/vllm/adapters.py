"""Which LoRA adapters a vLLM worker has, by their contents: a name can be given again, and paths differ by host."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kvferry.engines.config_identity import as_text
from kvferry.engines.fingerprint import Fingerprint, local_folder, weight_files
from kvferry.engines.vllm.wrapping import wrap
from kvferry.errors import UsageError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


class Adapter(NamedTuple):
    fingerprint: str | None
    fault: str | None = None
    """Why there is no fingerprint."""


class AdapterWatcher:
    """vLLM's prefix cache knows an adapter by its name and path, and its workers know it by its number."""

    def __init__(self, lora_manager: Any, next_step: Callable[[], int]) -> None:
        self._manager = lora_manager
        self._next_step = next_step
        self._loaded: dict[int, Adapter] = {}
        self._used: dict[tuple[str, str], Adapter] = {}
        self._replaced_at: dict[tuple[str, str], int] = {}
        self._on_disk: dict[str, tuple[object, Adapter]] = {}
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
        return self._read(lora_request.lora_path)

    def _load_adapter(self, load: Callable[[Any], Any], lora_request: Any) -> Any:
        lora = load(lora_request)
        adapter = self._read(lora_request.lora_path)
        key = _cache_key(lora_request)
        if self._used.get(key, adapter) != adapter:
            self._replaced_at[key] = self._next_step()
        self._used[key] = self._loaded[lora_request.lora_int_id] = adapter
        return lora

    def _read(self, path: str) -> Adapter:
        """Files that have not changed are not read again: vLLM loads an adapter with `load_inplace` in every step."""
        files = weight_files(local_folder(os.path.expanduser(path)), _WEIGHT_FILES)
        if not files:
            return Adapter(None, f"the adapter at {path} has no adapter_model file")
        config = files[0].with_name("adapter_config.json")
        try:
            version = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(os.stat, (*files, config))]
            if path not in self._on_disk or self._on_disk[path][0] != version:
                self._on_disk[path] = version, Adapter(_fingerprint(files, config))
        except (OSError, ValueError, UsageError) as error:
            return Adapter(None, f"the adapter at {path} cannot be read: {error}")
        return self._on_disk[path][1]


def _cache_key(lora_request: Any) -> tuple[str, str]:
    return lora_request.lora_name, lora_request.lora_path


def _fingerprint(files: list[Path], config_file: Path) -> str:
    config = json.loads(config_file.read_bytes())
    scaling = as_text([config.get(key) or None for key in _SCALING_KEYS])
    return hashlib.sha256((Fingerprint.of_files(files).hexdigest() + scaling).encode()).hexdigest()[:32]
