"""Which weights a vLLM worker has now.

vLLM tells a connector nothing of an update, so this wraps the calls by which one comes. Each still does what it did.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from kvferry.engines.fingerprint import WEIGHT_FILES, gguf_files, local_folder, weight_files
from kvferry.engines.vllm import versions
from kvferry.engines.vllm.commands import logger
from kvferry.engines.weights import Weights
from kvferry.engines.wrapping import wrap

_SAFETENSORS = ("*.safetensors",)
MISTRAL_FILES = ("consolidated*.safetensors",)
_FILES_BY_FORMAT = {
    "auto": MISTRAL_FILES + WEIGHT_FILES,
    "fastsafetensors": _SAFETENSORS,
    "hf": WEIGHT_FILES,
    "instanttensor": _SAFETENSORS,
    "ipc_cache": WEIGHT_FILES,
    "mistral": MISTRAL_FILES,
    "modelexpress": WEIGHT_FILES,
    "npcache": ("*.bin",),
    "pt": ("*.pt",),
    "runai_streamer": _SAFETENSORS,
    "runai_streamer_sharded": _SAFETENSORS,
    "safetensors": _SAFETENSORS,
    "sharded_state": _SAFETENSORS,
}
_WHOLE_TENSOR_BACKENDS = ("nccl", "ipc", "inproc")  # the others send shards or patches


class WeightWatcher(Weights):
    def __init__(self, worker: Any) -> None:
        super().__init__(worker.get_model(), logger)
        self.changed = False
        """Set by every update. The reader clears it."""
        self.fault: str | None = None
        """Why the weights are unusable, until the next update."""
        self._worker = worker
        self._backend = getattr(worker.vllm_config.weight_transfer_config, "backend", None)
        self._transfers_whole_tensors = self._backend in _WHOLE_TENSOR_BACKENDS
        self._samples_loads = True
        self._read_checkpoint()
        wrap(self._model, "load_weights", self._load_weights)
        wrap(worker.model_runner, "reload_weights", self._reload_weights)
        for name in ("start_weight_update", "update_weights", "finish_weight_update"):
            wrap(worker, name, self._continue_update)
        for name in versions.zeroing_methods(worker):
            wrap(worker, name, self._zero_weights)

    def lose(self, why: str) -> None:
        self.changed = True
        self.fault = why

    def _read_checkpoint(self) -> None:
        model_config, load_config = self._worker.vllm_config.model_config, self._worker.vllm_config.load_config
        address = model_config.model_weights or ""
        files = []
        if address.endswith(".gguf") and Path(address).is_file():
            files = gguf_files(Path(address))
        elif not address and load_config.load_format in _FILES_BY_FORMAT:
            folder = local_folder(model_config.model, model_config.revision, load_config.download_dir)
            files = weight_files(folder, _FILES_BY_FORMAT[load_config.load_format])
        self.read(load_config.load_format, files, address)

    @contextmanager
    def _updating(self, *, samples_loads: bool) -> Iterator[None]:
        outer = self._samples_loads
        self._samples_loads = samples_loads
        self.lose("an update of the weights failed")
        try:
            yield
        finally:
            self._samples_loads = outer
        self.fault = None

    def _load_weights(self, load: Callable[..., Any], weights: Iterable[tuple[str, Any]], *args: Any, **kw: Any) -> Any:
        if not self._samples_loads:
            return load(weights, *args, **kw)
        with self._updating(samples_loads=True):
            return load(self.sampled(weights), *args, **kw)

    def _add(self, name: str, tensor: Any) -> None:
        import torch

        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
            super()._add(name, tensor)
        else:  # vLLM traces a load with tensors that hold nothing, so as to bypass `load_weights` afterwards
            self._transfers_whole_tensors = False

    def _reload_weights(
        self,
        reload: Callable[..., None],
        weights_iterator: Iterable[tuple[str, Any]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        from_disk = weights_iterator is None
        whole_tensors = not from_disk and is_checkpoint_format
        with self._updating(samples_loads=whole_tensors):
            reload(weights_iterator, weights_path, is_checkpoint_format)
            if from_disk:  # a rank reads only its own experts, so the files tell more than the tensors
                self._read_checkpoint()
            elif not whole_tensors:
                self.go_by_rank("cannot follow weights that are already sharded")

    def _continue_update(self, call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """One of the calls of a weight transfer, which has a start, any number of updates, and a finish."""
        was_updating = self._is_updating_model()
        with self._updating(samples_loads=self._transfers_whole_tensors) if was_updating else nullcontext():
            call(*args, **kwargs)
        if self._is_updating_model():
            self.lose("an update of the weights is not finished")
        elif was_updating and not self._transfers_whole_tensors:
            self.go_by_rank(f"cannot follow the weights that {self._backend} transfers")

    def _zero_weights(self, zero: Callable[[], None]) -> None:
        self.lose("the weights were reset, and no update has come since")
        zero()

    def _is_updating_model(self) -> bool:
        return bool(self._worker._weight_update_active and not self._worker._weight_update_is_draft)
