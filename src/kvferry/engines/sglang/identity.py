"""What a rank makes its cache with, in the terms that the other engines use."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from sglang.srt.runtime_context import get_model

from kvferry.engines.config_identity import read_config, with_overrides
from kvferry.engines.fingerprint import local_folder, weight_files
from kvferry.engines.identity import HeadScales, Identity, describe_config
from kvferry.engines.lora import AdapterFiles
from kvferry.engines.weights import Weights
from kvferry.engines.wrapping import wrap

_PLAIN_FORMATS = ("auto", "safetensors", "fastsafetensors", "pt", "layered")


class ModelIdentity:
    def __init__(self, runner: Any, label: str | None) -> None:
        self._runner, self._label = runner, label
        self.of = functools.lru_cache(self._describe)  # by the adapter's id, until the weights change
        model, load_format = runner.model_config, get_model().load_format
        folder = local_folder(model.model_path, model.revision, get_model().download_dir)
        config = with_overrides(read_config(folder) or model.hf_config.to_dict(), model.model_override_args)
        quantization = None if model.hf_quant_config else model.quantization
        self._config = describe_config(config, dtype=str(model.dtype).removeprefix("torch."), quantization=quantization)
        self._weights = Weights(runner.model, logging.getLogger("kvferry"))
        self._weights.read(load_format, weight_files(folder) if load_format in _PLAIN_FORMATS else [])
        wrap(runner.model, "load_weights", self._load_weights)

    def context(self, req: Any) -> bytes:
        """What decides a request's cache, besides its tokens. The tokens of an image are made from its hash."""
        parts = [f"lora:{self._runner.lora_manager.lora_refs[req.lora_id].lora_name}"] if req.lora_id else []
        if req.token_type_ids or req.bidir_prefix_len >= 0:
            parts.append(f"{req.token_type_ids} {req.bidir_prefix_len}")
        if req.input_embeds is not None:
            parts.append(hashlib.sha256(np.array(req.input_embeds, np.float32).tobytes()).hexdigest())
        if overrides := req.positional_embed_overrides:
            parts += [str(overrides.positions), hashlib.sha256(overrides.embeds.float().numpy(force=True)).hexdigest()]
        return "\0".join(parts).encode(errors="replace")

    def _describe(self, lora_id: str | None) -> Identity:
        runner, weights = self._runner, self._weights
        if lora_id:
            adapter = AdapterFiles().read(runner.lora_manager.lora_refs[lora_id].lora_path)
            return dataclasses.replace(self.of(None), adapter=adapter.fingerprint, fault=adapter.fault)
        scales: dict[str, HeadScales] = {}
        for name, module in runner.model.named_modules():
            if hasattr(module, "k_scale_float") and "float8" in str(runner.kv_cache_dtype):
                scales[name] = [(float(module.k_scale or 1), float(module.v_scale or 1))]
        return Identity(self._config, weights.fingerprint(), self._label, weights.by_rank, scales)

    def _load_weights(self, load: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
        self.of.cache_clear()
        return load(self._weights.sampled(weights), *args, **kwargs)
