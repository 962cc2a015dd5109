"""Tells the user which settings the check leaves out, and whether that is known to be harmless."""

import re
from collections.abc import Iterator

from kvferry.deployment.description import Deployment, Setting
from kvferry.deployment.engines.trtllm import repeats_sparse_attention
from kvferry.models.model_config import ModelConfig

_USED = re.compile(
    r"""model | dtype | schedule_style | bounded_replay_on_generation | num_instances | enable_chunked_prefill
    | (tensor|pipeline|context|data)_parallel_size | pp_partition | enable_attention_dp
    | cp_config\.(cp_type|tokens_per_block|interleave)
    | speculative_config\.(decoding_type|num_nextn_predict_layers|max_draft_len|use_mtp_vanilla)
    | cache_transceiver_config\.(backend|transceiver_runtime|kv_transfer_timeout_ms|kv_cache_bounce_size_mb)
    | cache_transceiver_config\.(enable_pipelined_transfer|nixl_plugin|model_identity|allowed_sources)
    | cache_transceiver_config\.bidirectional_kv_xfer
    | kv_cache_config\.(tokens_per_block|dtype|mamba_ssm_cache_dtype|enable_(block|partial)_reuse|max_attention_window)
    | --(prefill-context-parallel-size|disable-hybrid-kv-cache-manager)
    | --(mamba-cache-dtype|enable-dp-attention|attn-cp-size|enable-multi-layer-eagle|disaggregation-mode)
    | --((prefill-|decode-)?attention-backend|speculative-draft-model-path)
    | --(disaggregation-transfer-backend|kv-transfer-config\.(kv_connector(_module_path)?|kv_role))""",
    re.VERBOSE,
)
_HARMLESS_GROUPS = ("router.", "cuda_graph_config.", "pytorch_backend_config.")
_NOT_HARMLESS = ("revision", "kv_cache_config.sink_token_length")
"""Known keys that can change the cache, and that the check does not follow."""


def unused_settings(deployment: Deployment, config: ModelConfig, streams: bool) -> Iterator[str]:
    """A notice for those that do not affect the transfer, and one for those that might."""
    harmless, unknown = set(), set()
    for settings in (deployment.settings, *(side.settings for side in deployment.sides.values())):
        for key, setting in settings.items():
            is_used = _USED.fullmatch(key) or (key == "max_num_tokens" and streams)
            if is_used and setting.known:  # One engine may be given another's key.
                continue
            name = "cuda_graph_config" if key.startswith("cuda_graph_config.") else setting.name
            if _is_harmless(key, setting, config):
                harmless.add(name)
            else:
                unknown.add(name)
    if any(side.servers.cache_transceiver_config.bidirectional_kv_xfer for side in deployment.running_sides):
        yield "bidirectional_kv_xfer is not checked: no cache moves from generation back to context here"
    if harmless:
        yield f"these keys do not affect the transfer: {', '.join(sorted(harmless - unknown))}"
    if unknown:
        yield f"the check does not know these keys, and leaves them out: {', '.join(sorted(unknown))}"


def _is_harmless(key: str, setting: Setting, config: ModelConfig) -> bool:
    if key == "sparse_attention_config":
        return repeats_sparse_attention(setting.value, config)
    if key in _NOT_HARMLESS:
        return False
    return setting.known or key.startswith(_HARMLESS_GROUPS)
