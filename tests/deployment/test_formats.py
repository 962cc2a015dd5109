import re

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from tests.deployment.support import recipe, write_yaml

CONTEXT = {"tensor_parallel_size": 2, "kv_cache_config": {"dtype": "fp8"}}
GENERATION = {"tensor_parallel_size": 4, "enable_attention_dp": True, "kv_cache_config": {"dtype": "fp8"}}
ROUTER = {
    "port": 9000,
    "backend": "pytorch",
    "context_servers": {"urls": ["localhost:9001"]},
    "generation_servers": {"urls": ["localhost:9002", "localhost:9003"], "router": {"type": "load_balancing"}},
}
SERVING_FILE = {
    "model": "an/llm",
    "context_servers": CONTEXT | {"num_instances": 3},
    "generation_servers": GENERATION | {"num_instances": 2},
}
RECIPE = recipe(
    "trtllm", CONTEXT, GENERATION, model={"path": "hf:an/llm"}, resources={"prefill_workers": 3, "decode_workers": 2}
)
ROLES = {"prefill": {"workers": 3, "args": CONTEXT}, "decode": {"workers": 2, "args": GENERATION}}
BENCHMARK = {
    "environment": {"model_path": "an/llm"},
    "hardware": {"num_ctx_servers": 3, "num_gen_servers": 2},
    "worker_config": {"ctx": CONTEXT, "gen": GENERATION},
}


@pytest.fixture
def load(tmp_path):
    return lambda document, **sides: load_deployment(write_yaml(tmp_path, document), **sides)


def meaning(deployment):
    return deployment.service.model, deployment.context, deployment.generation


@pytest.mark.parametrize(
    "document",
    [
        RECIPE,
        RECIPE | {"model": {"path": "an-alias"}, "identity": {"model": {"repo": "an/llm"}}},
        {"schema": 2, "model": {"path": "an/llm"}, "engine": "trtllm", "roles": ROLES},
        {"schema": 2, "model": {"path": "an/llm"}, "engine": {"type": "trtllm"}, "roles": ROLES},
        {"base": RECIPE},
        BENCHMARK,
        BENCHMARK | {"environment": {"model_path": "<model_path>"}, "metadata": {"model_name": "an/llm"}},
    ],
    ids=["recipe", "alias", "roles", "engine mapping", "base", "benchmark", "placeholder"],
)
def test_every_format_means_what_the_serving_file_does(load, document):
    assert meaning(load(document)) == meaning(load(SERVING_FILE))


@pytest.mark.parametrize(("engine", "name"), [("vllm", "vLLM"), ("sglang", "SGLang")])
def test_a_recipe_gives_each_side_as_its_engines_flags(load, engine, name):
    deployment = load(recipe(engine, {"tensor-parallel-size": 2}, {"data_parallel_size": 4, "trust-remote-code": True}))
    shapes = [(side.ENGINE, side.servers.ranks, side.num_dp_groups) for side in deployment.sides.values()]
    assert shapes == [(name, 2, 1), (name, 1, 4)]


@pytest.mark.parametrize(
    ("document", "error"),
    [
        (recipe("trtllm", {"tensor_paralel_size": 2}, {}), "trtllm_config.prefill.tensor_paralel_size: unknown key"),
        (recipe("vllm", {}, {"block-size": "big"}), "vllm_config.decode.block-size: must be a whole number"),
        (recipe("vllm", {}, None), "vllm_config.decode: is missing"),
        (recipe("tgi", {}, {}), "backend.type: must be one of trtllm, vllm, sglang"),
        ({"backend": {"type": "vllm", "trtllm_config": {"decode": {}}}}, "settings are under trtllm_config"),
        ({"backend": {"trtllm_config": {"prefil": {}, "decode": {}}}}, "did you mean prefill?"),
        (RECIPE | {"resources": {"decode_workers": "two"}}, "resources.decode_workers: must be a whole number"),
        (RECIPE | {"resources": {"decode_workers": 0}}, "resources.decode_workers: must be at least 1"),
        (RECIPE | {"resources": {"decode_worker": 2}}, "did you mean decode_workers?"),
        ({"backend": {"type": "vllm", "vllm-config": {}}}, "did you mean vllm_config?"),
        ({"roles": {"decode": {"arg": {}}}}, "roles.decode.arg: unknown key; did you mean args?"),
        (RECIPE | {"roles": ROLES}, "describes the same workers as roles.prefill"),
        (recipe("trtllm", {}, {"kv_cache_config.dtype": "fp8"}), "write dtype under kv_cache_config"),
        (BENCHMARK | {"hardware": {"num_gen_server": 2}}, "did you mean num_gen_servers?"),
        ({"worker_config": {"gen": {}}}, "worker_config.ctx: is missing"),
        ({"worker_config": {"ctx": {}, "gen": 3}}, "worker_config.gen: must be a mapping"),
        (CONTEXT, "use --context and --generation"),
    ],
)
def test_a_mistake_is_named_by_its_path_in_that_format(load, document, error):
    with pytest.raises(UsageError, match=re.escape(error)):
        load(document)


@pytest.mark.parametrize(
    ("document", "notice"),
    [
        (RECIPE | {"benchmark": {}, "slurm": {}}, "and not: benchmark, slurm"),
        ({"base": RECIPE, "override_wide": {}}, "none of its variants: override_wide"),
        ({"engine": "vllm", "roles": {"agg": {"workers": 1}}}, "aggregated"),
        (
            {
                "backend": {"vllm_config": {"prefill": {}, "decode": {}, "aggregated": {}}},
                "resources": {"prefill_workers": 0, "decode_workers": 0},
            },
            "the recipe is aggregated",
        ),
        ({"backend": {"vllm_config": {"decode": {}, "aggregated": {}}}}, "and not: backend.vllm_config.aggregated"),
        ({"roles": {"decode": {"args": {}, "tp-size": 2}}}, "and not: roles.decode.tp-size"),
        (recipe("vllm", None, {}, resources={"prefill_workers": 1}), "warning: backend.vllm_config.prefill is missing"),
        ({"engine": "trtllm", "roles": {"decode": {"extra_args": ["--tp_size", "2"]}}}, "extra_args is not read"),
    ],
)
def test_what_a_recipe_has_beyond_its_workers_is_not_passed_over_in_silence(load, document, notice):
    assert notice in " ".join(load(document).notices)


def test_the_workers_variables_choose_the_backend_and_its_plugin(load):
    default = {"cache_transceiver_config": {"backend": "DEFAULT"}}
    variables = "TRTLLM_USE_NIXL_KVCACHE=1 TRTLLM_NIXL_KVCACHE_BACKEND=LIBFABRIC"
    deployment = load({"environment": {"worker_env_var": variables}, "worker_config": {"ctx": default, "gen": default}})
    config = deployment.transceiver_config(deployment.sides["context"])
    assert (config.backend, config.nixl_plugin) == ("nixl", "LIBFABRIC")


def test_a_recipes_own_variables_reach_both_sides_and_win(load):
    roles = {"prefill": {}, "decode": {"env": {"A": "decode", "B": "decode"}}}
    deployment = load({"roles": roles, "environment": {"A": "all"}})
    assert [side.environment for side in deployment.sides.values()] == [{"A": "all"}, {"A": "all", "B": "decode"}]


@pytest.mark.parametrize(
    "document",
    [ROUTER | {"free_gpu_memory_fraction": 0.2}, {"disagg_cluster": {}, "generation_servers": {"router": {}}}],
)
def test_a_routers_file_is_known_whatever_else_its_top_level_has(load, document):
    assert "generation workers are missing" in load(document).missing_settings


def test_a_command_without_flags_completes_a_routers_file(load):
    assert load(ROUTER, context="vllm serve m", generation="vllm serve m").missing_settings is None


def test_one_sides_command_does_not_change_the_files_model_in_silence(load):
    assert "an/llm, gives way to other" in " ".join(load(SERVING_FILE, generation="vllm serve other").notices)


def test_a_routers_file_alone_says_that_the_workers_settings_are_missing(load):
    assert "settings of the context and generation workers are missing" in load(ROUTER).missing_settings
    assert load(ROUTER | {"tensor_parallel_size": 2}).missing_settings is None


def test_a_file_for_each_side_completes_a_routers_file(load, tmp_path):
    context, generation = write_yaml(tmp_path, CONTEXT, "ctx.yaml"), write_yaml(tmp_path, GENERATION, "gen.yaml")
    deployment = load(ROUTER, context=str(context), generation=str(generation))
    servers = deployment.generation
    assert (servers.ranks, servers.num_instances, servers.router.type) == (4, 2, "load_balancing")
    assert (deployment.service.port, deployment.missing_settings) == (9000, None)
    assert load_deployment(None, context=str(context), generation=str(generation)).context.ranks == 2


def test_a_side_given_apart_replaces_the_files_and_says_so(load):
    deployment = load(RECIPE, generation="vllm serve -tp 8")
    assert (deployment.generation.ranks, deployment.generation.num_instances) == (8, 2)
    assert "--generation replaces the file's settings" in " ".join(deployment.notices)


@pytest.mark.parametrize(
    ("document", "error"),
    [
        ({"pipeline_parallel_size": 0}, "ctx.yaml: pipeline_parallel_size: must be"),
        (ROUTER, "a whole deployment"),
        (recipe("trtllm", {}, {}), "a whole deployment"),
        ({"block-size": 32}, "vllm serve --config .*ctx.yaml"),
    ],
)
def test_a_mistake_in_one_sides_file_names_that_file(tmp_path, document, error):
    path = str(write_yaml(tmp_path, document, "ctx.yaml"))
    with pytest.raises(UsageError, match=error):
        load_deployment(None, context=path, generation="vllm serve")


def test_one_side_alone_is_not_a_deployment():
    with pytest.raises(UsageError, match="both --context and --generation"):
        load_deployment(None, context="vllm serve")
