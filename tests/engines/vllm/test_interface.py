"""What the connector's code takes from vLLM, against vLLM's source. Neither is imported, so no build is needed.

KVFERRY_VLLM_SOURCES lists unpacked releases, as releases.py prints them. Without it, the installed vLLM is read.
"""

import ast
import functools
import os
import re
import subprocess
from pathlib import Path

import pytest

from kvferry.engines.vllm import middleware, versions
from tests.engines.vllm.servers import NO_VLLM, VLLM

pytestmark = pytest.mark.vllm

PACKAGE = Path(versions.__file__).parent
OURS = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
CACHE = "vllm.v1.kv_cache_interface"
# What the connector calls an object of vLLM's, and the classes that it may have.
OBJECTS = {
    "adapter_manager": "vllm.lora.model_manager:LoRAModelManager",
    "block_pool": "vllm.v1.core.block_pool:BlockPool",
    "blocks": "vllm.v1.core.kv_cache_manager:KVCacheBlocks",
    "cache_config": "vllm.config.cache:CacheConfig",
    "cache_manager": "vllm.v1.core.kv_cache_manager:KVCacheManager",
    "compilation_config": "vllm.config.compilation:CompilationConfig",
    "connector_output": "vllm.v1.outputs:KVConnectorOutput",
    "coordinator": "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator",
    "core": "vllm.v1.engine.core:EngineCore",
    "core_client": "vllm.v1.engine.core_client:AsyncMPClient",
    "core_process": "vllm.v1.engine.core:EngineCoreProc",
    "core.scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "device_config": "vllm.config.device:DeviceConfig",
    "engine_client": "vllm.v1.engine.async_llm:AsyncLLM",
    "group_manager": "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager",
    "feature": "vllm.multimodal.inputs:MultiModalFeatureSpec",
    "kv_cache_config": f"{CACHE}:KVCacheConfig",
    "kv_transfer_config": "vllm.config.kv_transfer:KVTransferConfig",
    "load_config": "vllm.config.load:LoadConfig",
    "logprobs_lists": "vllm.v1.outputs:LogprobsLists",
    "lora_request": "vllm.lora.request:LoRARequest",
    "mm_position": "vllm.multimodal.inputs:PlaceholderRange",
    "model_arch_config": "vllm.config.model_arch:ModelArchitectureConfig",
    "model_config": "vllm.config.model:ModelConfig",
    "model_executor": "vllm.v1.executor.abstract:Executor",
    "null_block": "vllm.v1.core.kv_cache_utils:KVCacheBlock",
    "multimodal_config": "vllm.config.multimodal:MultiModalConfig",
    "observability_config": "vllm.config.observability:ObservabilityConfig",
    "parallel": "vllm.config.parallel:ParallelConfig",
    "parallel_config": "vllm.config.parallel:ParallelConfig",
    "pp": "vllm.distributed.parallel_state:GroupCoordinator",
    "request": "vllm.v1.request:Request",
    "runner_output": "vllm.v1.outputs:ModelRunnerOutput",
    "sampling_params": "vllm.sampling_params:SamplingParams",
    "scheduler_config": "vllm.config.scheduler:SchedulerConfig",
    "scheduler_output": "vllm.v1.core.sched.output:SchedulerOutput",
    "spec": f"{CACHE}:MLAAttentionSpec,MambaSpec",
    "speculative_config": "vllm.config.speculative:SpeculativeConfig",
    "tp": "vllm.distributed.parallel_state:GroupCoordinator",
    "vllm_config": "vllm.config.vllm:VllmConfig",
    "vllm_scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
}
# The first release that has each name which the oldest lacks.
SINCE = {
    "CacheHitSource": (0, 32),
    "get_loaded_kv_cache_group_ids": (0, 32),
    "unregister_kv_caches": (0, 33),
    "KVCacheAccess": (0, 34),
    "kv_cache_access": (0, 34),
    "supports_lookahead_block_hashes": (0, 34),
    "num_hash_lookahead_tokens": (0, 34),
    "skip_reading_external_kv": (0, 34),
    "truncate_block_hashes": (0, 34),
    "supports_transfer_polling": (0, 35),
}
# The first release that has lost each name.
GONE = {"get_num_common_prefix_blocks": (0, 34), "skip_reading_prefix_cache": (0, 34)}


class Source:
    """One vLLM, from the folder that holds its package."""

    def __init__(self, root):
        self.root = Path(root)
        number = re.search(r"__version__ = version = '(\d+)\.(\d+)", self.path("vllm._version").read_text())
        self.release = (int(number[1]), int(number[2]))

    def path(self, module):
        path = self.root.joinpath(*module.split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def find(self, module, name):
        """The definition of a name in a module, through re-exports, or None."""
        node = definitions(parse(self.path(module))).get(name)
        return self.find(node.module, name) if isinstance(node, ast.ImportFrom) and not node.level else node

    def members(self, module, name):
        """Those of a class and of its bases in vLLM."""
        node = self.find(module, name)
        if not isinstance(node, ast.ClassDef):
            return {}
        inherited = {}
        for base in node.bases:
            inherited |= self.members(module, ast.unparse(base))
        assigned = {found.attr: found for found in attributes_of(node, "self") if isinstance(found.ctx, ast.Store)}
        return inherited | assigned | definitions(node)

    def members_of(self, name):
        """The names that one of OBJECTS may have."""
        module, classes = OBJECTS[name].split(":")
        return {member for found in classes.split(",") for member in self.members(module, found)}

    def should_have(self, name, file="versions.py"):
        """Only versions.py may use a name that some versions lack."""
        gone = name in GONE and self.release >= GONE[name]
        return file != "versions.py" or (self.release >= SINCE.get(name, versions.OLDEST) and not gone)


@functools.cache
def parse(path):
    return ast.parse(path.read_text() if path.exists() else "")


def definitions(scope):
    """What a module or a class defines or imports, by name."""
    found = {}
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.setdefault(node.name, node)
        elif isinstance(node, ast.ImportFrom):
            found |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.AnnAssign):
            found[ast.unparse(node.target)] = node
        elif isinstance(node, ast.Assign):
            found |= {ast.unparse(target): node for target in node.targets}
    return found


@functools.cache
def attributes(tree):
    return [(ast.unparse(node.value), node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def attributes_of(tree, name):
    """Each `name.x`, `a.name.x` and `a._name.x`."""
    return [node for owner, node in attributes(tree) if f".{owner}".endswith((f".{name}", f"._{name}"))]


def parameters(function):
    return [argument.arg for argument in function.args.args]


def binding(function):
    return {"property", "classmethod"} & {ast.unparse(decorator) for decorator in function.decorator_list}


@pytest.fixture(scope="module", params=os.environ.get("KVFERRY_VLLM_SOURCES", "installed").split(":"))
def vllm(request):
    if request.param != "installed":
        return Source(request.param)
    if not VLLM:
        pytest.skip(NO_VLLM)
    code = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"
    origin = subprocess.check_output([Path(VLLM).with_name("python"), "-I", "-c", code], text=True)
    return Source(Path(origin.strip()).parent.parent)


@pytest.fixture(scope="module")
def hooks():
    """The connector's public members."""
    classes = definitions(OURS["versions.py"])["VersionHooks"], definitions(OURS["connector.py"])["KVFerryConnector"]
    return {name: node for found in classes for name, node in definitions(found).items() if not name.startswith("_")}


@pytest.fixture(scope="module")
def base(vllm):
    return vllm.members(BASE, "KVConnectorBase_V1") | vllm.members(BASE, "SupportsHMA")


def test_every_import_is_there(vllm):
    wanted = set()
    for file, tree in OURS.items():
        for node in ast.walk(tree):
            if not isinstance(node, ast.ImportFrom) or node.module.split(".")[0] != "vllm":
                continue
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                if vllm.path(module).exists():
                    wanted |= {(file, module, found.attr) for found in attributes_of(tree, alias.asname or alias.name)}
                else:
                    wanted.add((file, node.module, alias.name))
    assert ("connector.py", BASE, "KVConnectorMetadata") in wanted
    for file, module, name in wanted:
        assert bool(vllm.find(module, name)) == vllm.should_have(name, file), f"{file}: {module}.{name}"


def test_the_check_at_start_up_passes(vllm):
    for required in versions.REQUIRED:
        module, name, *member = re.split(r":|\.(?!.*:)", required)
        node = vllm.find(module, name)
        assert node, required
        assert set(member) <= definitions(node).keys(), required


def test_every_hook_overrides_one_with_the_same_signature(vllm, hooks, base):
    assert [name for name in hooks if (name in base) != vllm.should_have(name)] == []
    for name in hooks.keys() & base.keys():
        ours, theirs = hooks[name], base[name]
        if isinstance(ours, ast.FunctionDef):
            assert binding(ours) == binding(theirs), name
            assert ours.args.vararg or parameters(ours) == parameters(theirs), name


def test_every_abstract_hook_is_overridden(hooks, base):
    abstract = {name for name, node in base.items() if "@abstractmethod" in ast.unparse(node)}
    assert "request_finished_all_groups" in abstract
    assert abstract <= hooks.keys()


def test_vllm_still_calls_every_hook(vllm, hooks):
    package = vllm.root / "vllm"
    connectors = package / "distributed/kv_transfer/kv_connector"
    callers = [
        path for folder in ("v1", "config", "model_executor/layers") for path in (package / folder).rglob("*.py")
    ]
    callers += [connectors / "factory.py", connectors / "v1/base.py", connectors / "v1/metrics.py"]
    used = {name for path in callers for name in re.findall(r"\.(\w+)", path.read_text())}
    assert [name for name in hooks if vllm.should_have(name) and name not in used] == []


def test_transfer_results_keep_their_order(vllm):
    fields = list(vllm.members(BASE, "KVConnectorTransferResults"))
    assert fields[:3] == ["finished_sending", "finished_recving", "failed_recving"]


def test_the_methods_that_sleep_mode_wraps_keep_their_parameters(vllm):
    worker = vllm.members("vllm.v1.worker.gpu_worker", "Worker")
    core = vllm.members("vllm.v1.engine.core", "EngineCore")
    ours = definitions(OURS["sleep.py"])
    wrapped = {"_before_sleep": worker["sleep"], "_before_discard": worker["discard"]}
    for name, method in (wrapped | {"_before_resuming": core["resume_scheduler"]}).items():
        assert parameters(ours[name])[1:] == parameters(method)[1:], name


def test_the_middleware_finds_the_engine_and_its_arguments(vllm):
    entrypoints = "\n".join(path.read_text() for path in (vllm.root / "vllm/entrypoints").rglob("*.py"))
    used = ("state.engine_client = engine_client", "state.args = args", "args.api_key or [envs.VLLM_API_KEY]")
    used += ("app.add_middleware(imported)", "None, partial(engine_client.shutdown, timeout=timeout)")
    assert [text for text in used if text not in entrypoints] == []
    assert parameters(vllm.members("vllm.v1.engine.async_llm", "AsyncLLM")["shutdown"]) == ["self", "timeout"]


def test_the_engine_core_answers_any_method_but_only_between_steps(vllm):
    call = vllm.members("vllm.v1.engine.core_client", "AsyncMPClient")["_call_utility_async"]
    assert [argument.arg for argument in call.args.kwonlyargs] == ["engine"]
    core = vllm.members("vllm.v1.engine.core", "EngineCoreProc")
    assert "getattr(self, method_name)" in ast.unparse(core["_handle_client_request"])
    assert parameters(core[middleware._ANY_CHEAP_CALL]) == ["self"]
    assert ("_handle_inputs_while_waiting" in core) == (vllm.release >= (0, 35))
    if vllm.release >= (0, 35):
        assert "UTILITY" not in ast.unparse(vllm.find("vllm.v1.engine.core", "_INPUTS_HANDLED_DURING_STEP"))


def test_a_stopping_engine_steps_until_the_connector_has_freed_every_request(vllm):
    core = vllm.members("vllm.v1.engine.core", "EngineCoreProc")
    scheduler = vllm.members("vllm.v1.core.sched.scheduler", "Scheduler")
    assert "if not self.has_work():" in ast.unparse(core["_handle_shutdown"])
    assert "self.scheduler.has_requests()" in ast.unparse(core["has_work"])
    assert "self.has_finished_requests()" in ast.unparse(scheduler["has_requests"])
    assert "len(self.requests) > num_running + num_waiting" in ast.unparse(scheduler["has_finished_requests"])


def test_metrics_and_spans_leave_by_the_ways_that_are_known(vllm):
    scheduler = vllm.members("vllm.v1.core.sched.scheduler", "Scheduler")
    assert "self.connector.has_pending_push_work()" in ast.unparse(scheduler["has_requests"])
    registry = ast.unparse(vllm.find("vllm.v1.metrics.prometheus", "get_prometheus_registry"))
    assert [
        name for name in ("MULTIPROC_DIR", "MultiProcessCollector(", "return REGISTRY") if name not in registry
    ] == []
    assert parameters(vllm.find("vllm.tracing", "init_tracer"))[1] == "otlp_traces_endpoint"


def test_a_request_finishes_in_the_call_that_has_its_logprobs(vllm):
    update = vllm.members("vllm.v1.core.sched.scheduler", "Scheduler")["update_from_output"]
    assert "model_runner_output" in parameters(update)
    assert "self._free_request(request)" in ast.unparse(update)
    assert len(parameters(vllm.members("vllm.v1.outputs", "LogprobsLists")["slice_request"])) == 3


def test_the_calls_that_change_weights_and_adapters_are_there(vllm):
    worker = vllm.members("vllm.v1.worker.gpu_worker", "Worker")
    assert {"start_weight_update", "update_weights", "finish_weight_update"} <= worker.keys()
    assert {"get_model", "model_runner"} <= worker.keys()
    assert {"_weight_update_active", "_weight_update_is_draft"} <= worker.keys()
    assert parameters(worker["sleep"]) == ["self", "level"]
    reload = parameters(definitions(definitions(OURS["weights.py"])["WeightWatcher"])["_reload_weights"])
    older = ["vllm.v1.worker.gpu_model_runner"] if vllm.release < (0, 34) else []
    for module in ("vllm.v1.worker.gpu.model_runner", *older):
        runner = vllm.members(module, "GPUModelRunner")
        assert "lora_manager" in runner
        if not runner["reload_weights"].args.vararg:
            assert parameters(runner["reload_weights"])[1:] == reload[2:]
    manager = vllm.members("vllm.lora.worker_manager", "LRUCacheWorkerLoRAManager")
    assert parameters(manager["_load_adapter"]) == ["self", "lora_request"]
    assert "_adapter_manager" in manager
    assert "reset_prefix_cache" in vllm.members("vllm.v1.core.kv_cache_manager", "KVCacheManager")
    attention = vllm.path("vllm.model_executor.layers.attention.attention").read_text()
    assert [
        name for name in ("_k_scale_float", "_v_scale", "kv_cache_scheme", "attn_head") if name not in attention
    ] == []


def test_every_attribute_is_there(vllm):
    missing = []
    for name in OBJECTS:
        members = vllm.members_of(name)
        assert members, name
        for file, tree in OURS.items():
            if name == "tp" and file.startswith("layout/"):  # there it is kvferry's own
                continue
            used = {node.attr for node in attributes_of(tree, name)}
            missing += [f"{file}: {name}.{found}" for found in used - members if vllm.should_have(found, file)]
    assert not missing, ", ".join(missing)


def test_what_is_read_with_a_default_is_there_in_the_versions_that_are_known_to_have_it(vllm):
    """Were such a name changed, the default would be taken in silence."""
    probes = re.findall(r"(?:get|has)attr\((spec|request), '(\w+)'", ast.unparse(OURS["versions.py"]))
    assert ("request", "truncate_block_hashes") in probes
    for name, member in probes:
        assert (member in vllm.members_of(name)) == vllm.should_have(member), f"{name}.{member}"


def test_cache_groups_have_what_is_read_from_them(vllm):
    new = vllm.release >= (0, 35)
    reader = definitions(OURS["versions.py"])["_group_from_manager" if new else "_group_from_spec"]
    members = vllm.members(CACHE, "KVCacheGroup" if new else "KVCacheGroupSpec")
    assert ("manager_config" in members) == new
    assert {node.attr for node in attributes_of(reader, "group")} <= members.keys()


def test_each_kind_of_group_has_vllms_manager_and_parameters(vllm):
    managers = "vllm.v1.core.single_type_kv_cache_manager"
    if vllm.release >= (0, 35):
        for manager, names in versions._PARAMS.items():
            assert set(names) <= definitions(vllm.members(managers, manager)["Params"]).keys()
        return
    text = vllm.path(managers).read_text().replace("KpoolTailManager", "CircularBufferManager")  # its empty subclass
    registered = dict(re.findall(r"KVCacheSpecRegistry\.register\(\s*(\w+),\s*(\w+)", text))
    assert "FullAttentionSpec" in registered
    assert registered.items() <= versions._MANAGERS.items()
    for manager, names in versions._PARAMS.items():
        specs = [spec for spec in registered if registered[spec] == manager]
        assert set(names) <= {member for spec in specs for member in vllm.members(CACHE, spec)}


def test_a_version_that_does_not_ask_which_groups_are_loaded_has_its_zeroing_put_back(vllm, base):
    members = vllm.members("vllm.v1.core.kv_cache_manager", "KVCacheManager")
    assert ("get_zeroing_block_ids_in_range" in members) == ("get_loaded_kv_cache_group_ids" not in base)
    assert {"block_pool", "coordinator"} <= members.keys()
    group = vllm.members("vllm.v1.core.single_type_kv_cache_manager", "SingleTypeKVCacheManager")
    assert {"new_block_ids", "records_new_block_ids"} <= group.keys()


def test_triton_attention_sets_its_scales_once_and_in_one_place(vllm):
    module = "vllm.v1.attention.backends.triton_attn"
    members = vllm.members(module, "TritonAttentionImpl")
    assert "_is_per_token_head_quant" in members
    method = members["_ensure_scale_caches"]
    assert parameters(method) == ["self", "kv_cache"]
    assert "if self._k_scale_cache is not None:\n        return" in ast.unparse(method)
    num_fills = 2 if vllm.release < (0, 34) else 0
    assert vllm.path(module).read_text().count("_cache.fill_(") == ast.unparse(method).count(".fill_(") == num_fills


def test_each_wrapped_method_exists(vllm):
    wrapped = [
        (file, ast.unparse(node.args[0]), node.args[1].value)
        for file, tree in OURS.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "wrap" and isinstance(node.args[1], ast.Constant)
    ]
    wanted = [(owner, name) for file, owner, name in wrapped if owner in OBJECTS and vllm.should_have(name, file)]
    assert ("cache_manager", "allocate_slots") in wanted
    assert not [(owner, name) for owner, name in wanted if name not in vllm.members_of(owner)]
