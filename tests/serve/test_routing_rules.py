"""What `serve` says at start-up of the routers' keys and of conditional disaggregation."""

import math

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from kvferry.serve.options import Options
from kvferry.serve.validation import validate
from tests.deployment.support import write_yaml
from tests.serve.service import CONFIGS, needs_configs

CONDITIONAL = {"conditional_disagg_config": {"max_local_prefill_length": 100}}


@pytest.fixture
def notices(tmp_path):
    """Those about routing, for a generation side with these keys."""

    def read(router, engine="vllm", context=None, **top):
        sections = {"context_servers": context or {}, "generation_servers": {"router": router}}
        options = Options(load_deployment(write_yaml(tmp_path, sections | top)), (), "llama-3.1-8b", engine, "auto")
        return [line for line in validate(options) if any(word in line for word in ("router", "prefill", "disagg"))]

    return read


@pytest.mark.parametrize(
    "router",
    [
        {"type": "kv_cache_aware", "load_weight": 1, "load_cap": math.inf, "track_routed_blocks": True},
        {"type": "conversation", "match_threshold": 0.5, "hash_skip_count": 9, "tokens_per_block": 8, "load_cap": 1},
    ],
)
def test_what_is_applied_gets_no_notice(notices, router):
    assert notices(router | {"use_tokens": True, "max_sessions": 5, "max_batch_size": 8}, **CONDITIONAL) == []


@pytest.mark.parametrize(
    ("kind", "key", "value", "reason"),
    [
        ("kv_cache_aware", "track_routed_blocks", False, "reads no KV events"),
        ("kv_cache_aware", "tokenizer_dir", "folder", "does not tokenize"),
        ("kv_cache_aware", "match_threshold", 0.5, "kv_cache_aware router has no such setting"),
        ("conversation", "use_token_ids", True, "does not tokenize"),
        ("conversation", "new_conversation_min_match_blocks", 4, "follows a prefix by match_threshold"),
        ("conversation", "anything_else", 1, "no such setting"),
        ("round_robin", "use_tokens", True, "round_robin router has no such setting"),
    ],
)
def test_any_other_key_gets_its_reason(notices, kind, key, value, reason):
    [notice] = notices({"type": kind, key: value})
    assert notice.startswith(f"generation_servers.router.{key} is not applied")
    assert reason in notice


@pytest.mark.parametrize("key", ["load_weight", "load_cap", "max_sessions", "tokens_per_block", "load_wieght"])
def test_a_bad_value_or_a_slip_is_refused(notices, key):
    with pytest.raises(UsageError, match=rf"router\.{key}: (must be at least|unknown key; did you mean load_weight)"):
        notices({"type": "kv_cache_aware", key: -1})


def test_a_threshold_in_percent_is_refused(notices):
    with pytest.raises(UsageError, match=r"router\.match_threshold: must be at most 1"):
        notices({"type": "conversation", "match_threshold": 75})


@pytest.mark.parametrize(
    ("engine", "top", "cause"),
    [
        ("transformers", {}, "keeps no prefix cache"),
        ("vllm", {"kv_cache_config": {"enable_block_reuse": False}}, "prefix cache is off"),
        ("vllm", {"tensor_parallel_size": 2, "enable_attention_dp": True}, "each data-parallel group"),
    ],
)
def test_workers_whose_cache_cannot_be_counted_on_are_named(notices, engine, top, cause):
    of_router, of_conditional = notices({"type": "kv_cache_aware"}, engine, **top, **CONDITIONAL)
    assert cause in of_router
    assert cause in of_conditional


def test_sglang_is_routed_by_cache_but_prefills_nothing_on_decode(notices):
    router = {"type": "conversation"}
    [notice] = notices(router, "sglang", context={"router": router})
    assert "generation workers' conversation router" in notice
    with pytest.raises(UsageError, match="conditional_disagg_config: an SGLang decode server prefills nothing"):
        notices(router, "sglang", **CONDITIONAL)


def test_with_no_context_servers_nothing_is_conditional(notices):
    [notice] = notices({}, context={"num_instances": 0}, **CONDITIONAL)
    assert notice.startswith("conditional_disagg_config is not applied")


@needs_configs
@pytest.mark.parametrize("name", ["conversation", "cache_aware_balance", "conditional_deepseek_v3_v2"])
def test_tensorrt_llms_own_files_are_applied(name):
    options = Options(load_deployment(CONFIGS / f"disagg_config_{name}.yaml"), (), "deepseek-v3", "vllm", "auto")
    assert not [notice for notice in validate(options) if "router" in notice or "conditional" in notice]
