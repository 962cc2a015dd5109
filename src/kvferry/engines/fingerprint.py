"""A fingerprint of a model's weights, from a sample of each tensor.

It depends on the tensors' names, shapes and bytes, and not on the files that hold them.
"""

import glob
import hashlib
import itertools
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from kvferry.errors import UsageError

WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt")
_TRAINING_FILES = ("training_args", "optimizer", "scheduler", "scaler")
_EXPERT = ".experts."
_MAX_EXPERT_TENSORS = 2048
_MAX_HEADER_BYTES = 100_000_000
_WINDOW_BYTES = 4096
_WHOLE_BYTES = 64 << 10
_NUM_SLICES = 256
_NUM_THREADS = 16  # on a network file system, each read is a round trip


class _Entry(msgspec.Struct):
    shape: list[int]
    data_offsets: tuple[int, int]


class Fingerprint:
    """The digests of a model's tensors. `add` follows an update, tensor by tensor."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes] = {}
        self._experts: set[str] = set()

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> "Fingerprint":
        """Raises UsageError for a file that cannot be read."""
        fingerprint = cls()
        try:
            fingerprint._add_files(files)
        except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"cannot fingerprint the weights in {files[0].parent}: {error}") from error
        return fingerprint

    @classmethod
    def of_tensors(cls, tensors: Iterable[tuple[str, Any]]) -> "Fingerprint":
        fingerprint = cls()
        for name, tensor in tensors:
            fingerprint.add(name, tensor)
        return fingerprint

    def add(self, name: str, tensor: Any) -> None:
        """Take in a torch tensor on any device, in place of the last one of that name."""
        import torch

        self._count([name])
        if self._is_sampled(name):
            data = as_bytes(tensor)
            sample = torch.cat([data[start : start + size] for start, size in _windows(name, len(data))])
            self._digests[name] = _digest(tensor.shape, sample.cpu().numpy().tobytes())

    def hexdigest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(filter(self._is_sampled, self._digests)):
            digest.update(name.encode() + b"\0" + self._digests[name])
        return digest.hexdigest()[:32]

    def _count(self, names: Iterable[str]) -> None:
        self._experts.update(name for name in names if _EXPERT in name)

    def _is_sampled(self, name: str) -> bool:
        """Every tensor is, but for a large model's experts. More experts only ever drop names from the sample."""
        stride = 1 << (len(self._experts) // _MAX_EXPERT_TENSORS).bit_length()
        return _EXPERT not in name or zlib.crc32(name.encode()) % stride == 0

    def _add_files(self, files: Sequence[Path]) -> None:
        readers = {".safetensors": _read_header, ".gguf": _slice_file}
        plain = [path for path in files if path.suffix in readers]
        with ThreadPoolExecutor(_NUM_THREADS) as pool:
            headers = list(pool.map(lambda path: readers[path.suffix](path), plain))
            for _, entries in headers:
                self._count(entries)
            jobs = []
            for path, (start, entries) in zip(plain, headers, strict=True):
                sampled = {name: entry for name, entry in entries.items() if self._is_sampled(name)}
                jobs.append(pool.submit(_read_digests, path, start, sampled))
            for job in jobs:
                for name, digest in job.result().items():
                    self._digests[name] = self._digests.get(name, b"") + digest  # a file for each rank repeats names
        for path in files:
            if path not in plain:
                self._add_pickle(path)

    def _add_pickle(self, path: Path) -> None:
        import torch

        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor):
                self.add(name, tensor)


def as_bytes(tensor: Any) -> Any:
    """A torch tensor's bytes, in one dimension."""
    import torch

    # `view(-1)` would leave a single element its stride, and torch then refuses the view as bytes.
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def local_folder(model: str, revision: str | None = None, cache_dir: str | None = None) -> Path | None:
    """A model's folder, or that of a hub model which is already downloaded."""
    if os.path.isdir(model):
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        # With nothing asked for, a snapshot that lacks some of the model's files will do.
        folder = snapshot_download(
            model, revision=revision, cache_dir=cache_dir, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def weight_files(folder: Path | None, patterns: Sequence[str] = WEIGHT_FILES) -> list[Path]:
    """The files of the first pattern that has any."""
    if folder is None:
        return []
    for pattern in patterns:
        found = [path for path in sorted(folder.glob(pattern)) if path.stem not in _TRAINING_FILES]
        if files := _indexed(folder, pattern) or found:
            return files
    return []


def gguf_files(first: Path) -> list[Path]:
    """The file, or all the parts of a split one."""
    pattern = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(first.name))
    return sorted(first.parent.glob(pattern))


def _indexed(folder: Path, pattern: str) -> list[Path]:
    """Those that the index lists. A folder may also hold the same weights in another form."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return []
    names = set(msgspec.json.decode(index.read_bytes())["weight_map"].values())
    listed = [folder / name for name in sorted(names)]
    return [path for path in listed if path.match(pattern) and path.exists()]


def _read_header(path: Path) -> tuple[int, dict[str, msgspec.Raw]]:
    """Where a safetensors file's data starts, and its entries, not yet parsed."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > _MAX_HEADER_BYTES:
            raise ValueError(f"{path.name} is not a safetensors file")
        entries = msgspec.json.decode(file.read(size), type=dict[str, msgspec.Raw])
    entries.pop("__metadata__", None)
    return 8 + size, entries


def _slice_file(path: Path) -> tuple[int, dict[str, msgspec.Raw]]:
    """A header in which equal slices of the whole file stand in for its tensors."""
    size = path.stat().st_size
    bounds = [index * size // _NUM_SLICES for index in range(_NUM_SLICES + 1)]
    entries = [_Entry([end - begin], (begin, end)) for begin, end in itertools.pairwise(bounds)]
    return 0, {str(index): msgspec.Raw(msgspec.json.encode(entry)) for index, entry in enumerate(entries)}


def _read_digests(path: Path, data_start: int, entries: Mapping[str, msgspec.Raw]) -> dict[str, bytes]:
    tensors = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in entries.items()}
    windows = {}
    for name, tensor in tensors.items():
        begin, end = tensor.data_offsets
        windows[name] = [(data_start + begin + start, size) for start, size in _windows(name, end - begin)]
    digests = {}
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead
        for start, size in itertools.chain(*windows.values()):
            if size:  # 0 would mean all the rest
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_WILLNEED)  # so that the reads overlap
        for name, tensor in tensors.items():
            sample = b"".join(os.pread(file.fileno(), size, start) for start, size in windows[name])
            digests[name] = _digest(tensor.shape, sample)
    return digests


def _windows(name: str, nbytes: int) -> list[tuple[int, int]]:
    """The start and size of each sample: all of a small tensor, else evenly from its first byte to its last."""
    if nbytes <= _WHOLE_BYTES:
        return [(0, nbytes)]
    count = 4 if nbytes < 256 << 20 else 32
    return [(index * (nbytes - _WINDOW_BYTES) // (count - 1), _WINDOW_BYTES) for index in range(count)]


def _digest(shape: Iterable[int], sample: bytes) -> bytes:
    return hashlib.sha256(repr(list(shape)).encode() + sample).digest()
