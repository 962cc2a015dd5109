"""A LoRA adapter, known by the contents of its files: a name can be given again, and paths differ by host."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from kvferry.engines.config_identity import as_text
from kvferry.engines.fingerprint import Fingerprint, local_folder, weight_files
from kvferry.errors import UsageError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


class Adapter(NamedTuple):
    fingerprint: str | None
    fault: str | None = None
    """Why there is no fingerprint."""


class AdapterFiles:
    def __init__(self) -> None:
        self._on_disk: dict[str, tuple[object, Adapter]] = {}

    def read(self, path: str) -> Adapter:
        """Files that have not changed are not read again. vLLM loads an adapter with `load_inplace` in every step."""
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


def _fingerprint(files: list[Path], config_file: Path) -> str:
    config = json.loads(config_file.read_bytes())
    scaling = as_text([config.get(key) or None for key in _SCALING_KEYS])
    return hashlib.sha256((Fingerprint.of_files(files).hexdigest() + scaling).encode()).hexdigest()[:32]
