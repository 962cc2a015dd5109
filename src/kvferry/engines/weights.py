"""Which weights a rank of an engine has, as updates come."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kvferry.engines.fingerprint import Fingerprint


class Weights:
    """The checkpoint's files, and the whole tensors that pass through `sampled`, give one fingerprint whatever the
    sharding. Without them, only this rank's own parameters are left to go by.
    """

    def __init__(self, model: Any, logger: logging.Logger) -> None:
        self.by_rank = False
        self._model = model
        self._logger = logger
        self._tensors = Fingerprint()
        self._source = ""

    def read(self, load_format: str, files: Sequence[Path], address: str = "") -> None:
        """Start from a checkpoint. `address` names one whose files are elsewhere."""
        self._tensors = Fingerprint()
        self._source = ""
        self.by_rank = False
        if load_format == "dummy":
            self._source = " (dummy)"
        elif files:
            self._tensors = Fingerprint.of_files(files)
        elif address:
            self._source = f" (at {address})"
            self._logger.warning("kvferry knows the weights at %s by that address, and not by their contents", address)
        else:
            self.go_by_rank(f"finds no files that it can read for load format {load_format}")

    def sampled(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """An update's tensors, each of which takes the place of the last one of its name."""
        for name, tensor in weights:
            self._add(name, tensor)
            yield name, tensor

    def go_by_rank(self, why: str) -> None:
        if not self.by_rank:
            self._logger.warning("kvferry %s, so a peer needs the same sharding, or the same model_identity", why)
        self.by_rank = True

    def fingerprint(self) -> str:
        """It may read the parameters, so they must be mapped."""
        if self.by_rank:
            share = Fingerprint.of_tensors(self._model.named_parameters())
            return f"{share.hexdigest()} (of one rank's share, so the sharding must be the same)"
        return self._tensors.hexdigest() + self._source

    def _add(self, name: str, tensor: Any) -> None:
        self._tensors.add(name, tensor)
