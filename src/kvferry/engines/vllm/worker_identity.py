"""A worker's part of a cache's identity: the model, its weights and its adapters, as they are now."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from kvferry.engines.config_identity import read_config, with_overrides
from kvferry.engines.fingerprint import local_folder, weight_files
from kvferry.engines.identity import HeadScales, Identity, Mismatch, describe_config
from kvferry.engines.lora import Adapter
from kvferry.engines.vllm.adapters import AdapterWatcher
from kvferry.engines.vllm.commands import logger
from kvferry.engines.vllm.identity import Origin
from kvferry.engines.vllm.weights import MISTRAL_FILES, WeightWatcher
from kvferry.engines.wrapping import caller, wrap
from kvferry.errors import UsageError

_OLD_WEIGHTS = (
    "prefill may have computed some of it before its weights changed; after an update, reset its prefix cache"
)
_OLD_ADAPTER = (
    "prefill may have computed some of it before the adapter was replaced; "
    "load a changed adapter from a new path, or reset the prefix cache"
)


class WorkerIdentity:
    """`worker` is vLLM's, with its model loaded. `label` is the operator's `model_identity`."""

    def __init__(self, worker: Any, rank: int, tp_rank: int, label: str | None) -> None:
        began = time.perf_counter()
        vllm_config = worker.vllm_config
        self._worker = worker
        self._rank = rank
        self._tp_rank = tp_rank
        self._step = 0
        self._updated_at = 0
        self._weights = WeightWatcher(worker)
        config = _describe_model(vllm_config.model_config, vllm_config.load_config)
        self._identity = self._with_weights(Identity(config, "", label))
        if vllm_config.lora_config:
            self._adapters = AdapterWatcher(worker.model_runner.lora_manager, lambda: self._step + 1)
        if vllm_config.device_config.device_type != "cpu":  # where sleep does nothing
            wrap(worker, "sleep", self._sleep)
        seconds = time.perf_counter() - began
        logger.info("kvferry took %.2f s to fingerprint the weights: %s", seconds, self._identity.weights)

    def begin_step(self, step: int) -> None:
        if self._weights.changed:
            self._follow_update()
        self._step = step

    def stamp(self, origin: Origin) -> dict[str, Any]:
        """The `aux` of an offer."""
        stale = _OLD_WEIGHTS if origin.step < self._updated_at else None
        adapter = None
        if origin.lora_request:
            adapter = self._adapters.computed_with(origin.lora_request, origin.step)
            if adapter is None:
                stale = _OLD_ADAPTER
        return _variant(self._identity, adapter, stale).aux(self._rank)

    def mismatch(self, origin: Origin, aux: Mapping[str, Any]) -> Mismatch | None:
        """Why the request must not use the cache that came with `aux`."""
        if self._weights.changed:  # vLLM may poll between steps
            self._follow_update()
        adapter = self._adapters.will_use(origin.lora_request) if origin.lora_request else None
        return _variant(self._identity, adapter, None).mismatch(aux, self._rank)

    def _follow_update(self) -> None:
        self._weights.changed = False
        before = self._identity
        self._identity = self._with_weights(before)
        if self._identity.weights != before.weights or self._identity.fault:
            self._updated_at = self._step + 1
            logger.info(
                "kvferry's fingerprint of the weights is now %s", self._identity.fault or self._identity.weights
            )

    def _with_weights(self, identity: Identity) -> Identity:
        weights = self._weights
        if weights.fault:
            return dataclasses.replace(identity, weights="", fault=weights.fault)
        scales = _fp8_scales(self._worker, self._tp_rank)
        fingerprint = weights.fingerprint()
        return dataclasses.replace(identity, weights=fingerprint, by_rank=weights.by_rank, scales=scales, fault=None)

    def _sleep(self, sleep: Callable[..., None], level: int = 1, *args: Any, **kwargs: Any) -> None:
        if self._weights.changed:  # while the parameters can still be read
            self._follow_update()
        sleep(level, *args, **kwargs)
        if level == 2:
            self._weights.lose("sleep level 2 discarded the weights, and no update has come since")


def calling_worker() -> Any:
    """The vLLM worker whose call has led here. vLLM does not hand it to a connector."""
    from vllm.v1.worker.worker_base import WorkerBase

    if worker := caller(WorkerBase):
        return worker
    raise UsageError("the KV caches were not registered by a vLLM worker, so kvferry cannot tell which model they hold")


@functools.lru_cache(maxsize=256)
def _variant(identity: Identity, adapter: Adapter | None, stale: str | None) -> Identity:
    """Cached, so that each is encoded and compared once."""
    fingerprint, fault = adapter or (None, None)
    return dataclasses.replace(identity, adapter=fingerprint, fault=identity.fault or fault, stale=stale)


def _config_on_disk(model_config: Any, load_config: Any) -> dict[str, Any]:
    """What vLLM has read. Empty if the files are not found, or a plug-in has read them."""
    source, config_format = model_config.hf_config_path or model_config.model, model_config.config_format
    folder = local_folder(source, model_config.revision)
    if config_format == "auto":
        weights_folder = local_folder(source, model_config.revision, load_config.download_dir)
        config_format = "mistral" if weight_files(weights_folder, MISTRAL_FILES) else "hf"
    if config_format == "mistral":
        return read_config(folder) | read_config(folder, "params.json")
    return read_config(folder) if config_format == "hf" else {}


def _describe_model(model_config: Any, load_config: Any) -> dict[str, str]:
    on_disk = _config_on_disk(model_config, load_config)
    if not on_disk or callable(model_config.hf_overrides):
        config = model_config.hf_config.to_dict()
    else:
        config = with_overrides(on_disk, model_config.hf_overrides or {})
    # For a quantised checkpoint, `quantization` only names the kernel that suits this GPU.
    quantised_on_disk = model_config.model_arch_config.quantization_config
    return describe_config(
        config,
        dtype=str(model_config.dtype).removeprefix("torch."),
        quantization=None if quantised_on_disk else model_config.quantization,
        quantization_options=model_config.quantization_config,
        disable_sliding_window=model_config.disable_sliding_window or None,
        max_model_len_selects_long_rope=_uses_long_rope(model_config) or None,
    )


def _uses_long_rope(model_config: Any) -> bool:
    """vLLM rotates all positions by LongRoPE's long factors if any request could need them."""
    text_config = model_config.hf_text_config
    rope = getattr(text_config, "rope_parameters", None) or {}
    if "long_factor" not in rope:
        return False
    key = "original_max_position_embeddings"
    return bool(model_config.max_model_len > (rope.get(key) or getattr(text_config, key, 0)))


def _fp8_scales(worker: Any, tp_rank: int) -> dict[str, HeadScales]:
    """Of this rank's layers. A drafter is not part of the model."""
    vllm_config = worker.vllm_config
    scales: dict[str, HeadScales] = {}
    for name, module in worker.get_model().named_modules():
        if not str(getattr(module, "kv_cache_dtype", "")).startswith("fp8") or not hasattr(module, "_k_scale_float"):
            continue
        if not _scales_each_head(module):
            scales[name] = [(float(module._k_scale_float), float(module._v_scale_float))]
            continue
        total = vllm_config.model_config.get_total_num_kv_heads()
        first = tp_rank * total // vllm_config.parallel_config.tensor_parallel_size
        held = list(zip(module._k_scale.flatten().tolist(), module._v_scale.flatten().tolist(), strict=True))
        scales[name] = [*[None] * first, *held, *[None] * (total - first - len(held))]
    return scales


def _scales_each_head(module: Any) -> bool:
    """The number of scales does not tell, since a rank may have one head."""
    scheme = getattr(getattr(module, "quant_config", None), "kv_cache_scheme", None)
    return isinstance(scheme, dict) and scheme.get("strategy") == "attn_head"
