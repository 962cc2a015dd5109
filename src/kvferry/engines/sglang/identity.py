"""What a rank makes its cache with, in the terms that the other engines use."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from sglang.srt.runtime_context import get_model

from kvferry.engines.config_identity import read_config, with_overrides
from kvferry.engines.fingerprint import Fingerprint, local_folder, weight_files
from kvferry.engines.identity import HeadScales, Identity, describe_config
from kvferry.engines.lora import AdapterFiles
from kvferry.engines.wrapping import wrap

log = logging.getLogger("kvferry")

_READS_PLAIN_FILES = ("auto", "safetensors", "fastsafetensors", "pt", "layered")


class ModelIdentity:
    def __init__(self, runner: Any, label: str | None) -> None:
        self._runner, self._label = runner, label
        self._identities: dict[str | None, Identity] = {}  # by the adapter's id, until the weights change
        model_config, load_format = runner.model_config, get_model().load_format
        folder = local_folder(model_config.model_path, model_config.revision, get_model().download_dir)
        config = read_config(folder) or model_config.hf_config.to_dict()
        self._config = describe_config(
            with_overrides(config, model_config.model_override_args),
            dtype=str(model_config.dtype).removeprefix("torch."),
            quantization=None if model_config.hf_quant_config else model_config.quantization,
        )
        files = weight_files(folder) if load_format in _READS_PLAIN_FILES else []
        self._weights = Fingerprint.of_files(files) if files else None
        if not files:
            log.warning("kvferry cannot read the weights' files, so a peer needs the same sharding or model_identity")
        wrap(runner.model, "load_weights", self._load_weights)
        log.info("kvferry's fingerprint of the weights is %s", self._of(None).weights)

    def of(self, req: Any) -> Identity:
        return self._of(req.lora_id)

    def context(self, req: Any) -> bytes:
        """What decides a request's cache, besides its tokens. The tokens of an image are made from its hash."""
        parts = [f"lora:{self._runner.lora_manager.lora_refs[req.lora_id].lora_name}"] if req.lora_id else []
        if req.input_embeds is not None:
            parts.append(hashlib.sha256(np.array(req.input_embeds, np.float32)).hexdigest())
        if overrides := req.positional_embed_overrides:
            parts += [str(overrides.positions), hashlib.sha256(overrides.embeds.float().cpu().numpy()).hexdigest()]
        if req.bidir_prefix_len >= 0 or req.token_type_ids:
            parts.append(f"{req.bidir_prefix_len} {req.token_type_ids}")
        return "\0".join(parts).encode(errors="replace")

    def _of(self, lora_id: str | None) -> Identity:
        if lora_id not in self._identities:
            self._identities[lora_id] = self._with_adapter(lora_id) if lora_id else self._describe()
        return self._identities[lora_id]

    def _describe(self) -> Identity:
        model = self._runner.model
        weights = self._weights or Fingerprint.of_tensors(model.named_parameters())
        scales: dict[str, HeadScales] = {}
        if "fp8" in self._runner.kv_cache_dtype_str:
            for name, module in model.named_modules():
                if hasattr(module, "k_scale_float"):
                    scales[name] = [(float(module.k_scale or 1), float(module.v_scale or 1))]
        return Identity(self._config, weights.hexdigest(), self._label, by_rank=not self._weights, scales=scales)

    def _with_adapter(self, lora_id: str) -> Identity:
        fingerprint, fault = AdapterFiles().read(self._runner.lora_manager.lora_refs[lora_id].lora_path)
        return dataclasses.replace(self._of(None), adapter=fingerprint, fault=fault)

    def _load_weights(self, load: Callable[..., Any], weights: Iterable[tuple[str, Any]], *args: Any, **kw: Any) -> Any:
        self._identities.clear()
        return load(self._sampled(weights), *args, **kw)

    def _sampled(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            if self._weights:
                self._weights.add(name, tensor)
            yield name, tensor
