"""A transformers causal language model, run on one sequence at a time."""

import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from kvferry.engines import require
from kvferry.engines.config_identity import read_config
from kvferry.engines.fingerprint import Fingerprint, local_folder, weight_files
from kvferry.engines.identity import Identity, describe_config
from kvferry.engines.transformers.settings import EngineSettings, ModelSource
from kvferry.errors import KVFerryError, UsageError

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@contextmanager
def loading(source: ModelSource) -> Iterator[dict[str, Any]]:
    """Yield the arguments for `from_pretrained`, and turn its failures into a UsageError of one line."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
    except KVFerryError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the model {source.name!r}: {cause}") from error


class CausalLM:
    def __init__(self, module: Any) -> None:
        self.module = module.eval()
        self.config = module.config.get_text_config(decoder=True)
        self.device: torch.device = module.device
        accepted = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in accepted), None)
        self._can_drop_logits = "logits_to_keep" in accepted

    @classmethod
    def load(cls, settings: EngineSettings, rank: int = 0, rendezvous: str = "") -> "CausalLM":
        """Load a rank's share. Tensor-parallel ranks call it together, with one `rendezvous`: a new file's path."""
        device = _device(settings, rank)
        with loading(settings.source) as options:
            config = transformers.AutoConfig.from_pretrained(settings.source.name, **options)
            options["dtype"] = "float32" if (settings.dtype, device.type) == ("auto", "cpu") else settings.dtype
            if settings.num_shards > 1:
                require("serve", "accelerate")
                _check_divisible(config.get_text_config(decoder=True), settings.num_shards)
                options["distributed_config"] = _init_process_group(device, rank, settings.num_shards, rendezvous)
            module = transformers.AutoModelForCausalLM.from_pretrained(settings.source.name, config=config, **options)
        return cls(module if settings.num_shards > 1 else module.to(device))

    def identity(self, settings: EngineSettings) -> Identity:
        """The same as vLLM's for this checkpoint, in this dtype."""
        folder = local_folder(settings.source.name, settings.source.revision)
        config, files = read_config(folder), _loaded_files(folder)
        if not config or not files:
            raise UsageError(f"cannot fingerprint {settings.source.name!r}: it lacks a config.json or weight files")
        dtype = str(self.module.dtype).removeprefix("torch.")
        weights = Fingerprint.of_files(files).hexdigest()
        return Identity(describe_config(config, dtype=dtype), weights, settings.model_identity)

    @property
    def stop_tokens(self) -> frozenset[int]:
        eos = self.module.generation_config.eos_token_id
        return frozenset([eos]) if isinstance(eos, int) else frozenset(eos or ())

    def forward(self, tokens: Sequence[int], cache: Any = None) -> tuple[torch.Tensor, Any]:
        """The logits after `tokens`, and `cache` extended by them."""
        rows, cache = self.forward_rows(tokens, cache, 1)
        return rows[-1], cache

    def forward_rows(self, tokens: Sequence[int], cache: Any, num_rows: int) -> tuple[torch.Tensor, Any]:
        """The same, with the logits after each of the last `num_rows` tokens."""
        if self._cache_argument is None:
            raise UsageError(f"{type(self.module).__name__} keeps no cache that kvferry understands")
        inputs = torch.tensor([tokens], device=self.device)
        options = {"logits_to_keep": num_rows} if self._can_drop_logits else {}
        with torch.no_grad():
            output = self.module(input_ids=inputs, use_cache=True, **{self._cache_argument: cache}, **options)
        return output.logits[0, -num_rows:], output.get(self._cache_argument)


def _loaded_files(folder: Path | None) -> list[Path]:
    files = weight_files(folder, ("*.safetensors", "pytorch_model*.bin"))
    # transformers prefers this file to an index, and leaves an old one in place when it saves shards.
    single = weight_files(folder, ("model.safetensors",))
    return files if set(single) <= set(files) else single


def _device(settings: EngineSettings, rank: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    first = int(settings.device.partition(":")[2] or 0)
    num_needed = first + settings.num_shards
    num_gpus = torch.cuda.device_count()
    if num_needed > num_gpus:
        raise UsageError(f"{settings.device} needs {num_needed} GPU(s) here, and torch sees {num_gpus}")
    device = torch.device("cuda", (first + rank) % num_gpus)
    torch.cuda.set_device(device)
    return device


def _check_divisible(config: Any, num_shards: int) -> None:
    if not config.base_model_tp_plan:
        raise UsageError(
            f"transformers has no tensor parallelism for {config.model_type}: "
            "set tensor_parallel_size to 1 or enable_attention_dp to true, or use --engine vllm"
        )
    for name in ("num_key_value_heads", "num_attention_heads"):
        num_heads = getattr(config, name, None)
        if num_heads and num_heads % num_shards:
            raise UsageError(
                f"tensor_parallel_size is {num_shards}, which does not divide the model's {name}, {num_heads}: "
                "choose a size that does, or set enable_attention_dp to true"
            )


def _init_process_group(device: torch.device, rank: int, num_shards: int, rendezvous: str) -> Any:
    chosen = torch.accelerator.current_accelerator() or torch.device("cpu")
    if chosen.type != device.type:
        raise UsageError(f"transformers puts tensor-parallel ranks on {chosen.type} with this build of torch")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(num_shards), LOCAL_RANK=str(device.index or 0))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks share a host
        os.environ.setdefault(variable, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=num_shards)
    return transformers.distributed.DistributedConfig(tp_size=num_shards)
