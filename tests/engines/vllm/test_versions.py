"""What differs between vLLM's versions, on stand-ins. test_interface.py holds the stand-ins' names to vLLM's."""

import sys
import tomllib
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvferry.engines.vllm import versions
from kvferry.errors import UsageError

FLAGS = {"host_resident": False, "enable_kv_transfer": True}


def spec(name, **fields):
    return type(name, (SimpleNamespace,), {})(block_size=16, dcp_sharded=True, **fields)


def only_group(**fields):
    (group,) = versions.cache_groups(SimpleNamespace(kv_cache_groups=[SimpleNamespace(**FLAGS, **fields)]))
    return group


@pytest.mark.parametrize(
    ("old_spec", "manager", "params"),
    [
        ("MLAAttentionSpec", "FullAttentionManager", {}),
        ("SlidingWindowSpec", "SlidingWindowManager", {"sliding_window": 40, "extra_retained_tokens": 2}),
        ("ChunkedLocalAttentionSpec", "ChunkedLocalAttentionManager", {"attention_chunk_size": 64}),
    ],
)
def test_a_group_reads_the_same_before_and_after_0_35(old_spec, manager, params):
    layer = spec(old_spec, **params)
    config = SimpleNamespace(manager_cls=type(manager, (), {}), params=make_dataclass("Params", params)(**params))
    old = only_group(kv_cache_spec=layer, layer_names=["a"])
    new = only_group(manager_config=config, kv_cache_specs={"a": layer}, block_size=16, dcp_sharded=True)
    assert old == new == versions.GroupConfig(manager, params, 16, {"a": layer}, dcp_sharded=True, **FLAGS)


def test_a_window_that_the_hybrid_manager_does_not_apply_is_full_attention():
    group = only_group(kv_cache_spec=spec("FullAttentionSpec", sliding_window=40), layer_names=["a"])
    assert (group.manager, group.params) == ("FullAttentionManager", {})


@pytest.mark.parametrize("names", [["b"], []])
def test_a_stage_knows_the_kind_of_a_group_with_a_spec_for_each_layer(names):
    layers = {name: spec("SlidingWindowMLASpec", sliding_window=128, head_size=ord(name)) for name in "ab"}
    group = only_group(kv_cache_spec=spec("UniformTypeKVCacheSpecs", kv_cache_specs=layers), layer_names=names)
    assert (group.manager, group.params) == ("SlidingWindowManager", {"sliding_window": 128})
    assert group.specs == {name: layers[name] for name in names}


def test_a_spec_from_a_plugin_is_not_taken_for_a_known_one():
    assert only_group(kv_cache_spec=spec("TheirSpec"), layer_names=["a"]).manager == "TheirSpec"


def test_the_extra_installs_only_supported_versions():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm>=0.{versions.OLDEST[1]},<0.{versions.NEWEST[1] + 1}"]


@pytest.fixture
def check(monkeypatch):
    def check(version, *attributes):
        module = SimpleNamespace(__version__=version, **dict.fromkeys(attributes))
        monkeypatch.setitem(sys.modules, "vllm", module)
        monkeypatch.setattr(versions, "REQUIRED", ("vllm:hook",))
        versions.check_installed.__wrapped__()

    return check


@pytest.mark.parametrize("version", ["0.31.0", "0.31.1rc1.dev45+g0123abc", "0.36.2+cu129"])
def test_a_supported_version_passes_quietly(check, caplog, version):
    check(version, "hook")
    assert not caplog.records


@pytest.mark.parametrize("version", ["0.30.2", "0.9.1"])
def test_an_older_version_is_refused(check, version):
    with pytest.raises(UsageError, match=f"supports vLLM 0.31 to 0.36, but this is {version}"):
        check(version, "hook")


@pytest.mark.parametrize("version", ["0.37.0", "1.0.0", "dev", "0.1.dev1+g0123abc"])
def test_an_untested_version_is_refused_only_for_what_it_lacks(check, caplog, version):
    check(version, "hook")
    assert caplog.messages == [f"KVFerryConnector is tested with vLLM 0.31 to 0.36, but this is {version}"]
    with pytest.raises(UsageError, match="lacks vllm:hook"):
        check(version)


@pytest.mark.parametrize(
    ("asks", "replayed", "zeroed"),
    [(False, (), [2, 4, 5, 9]), (False, (2,), [2, 4, 5, 9]), (True, (), [9]), (True, (1, 2), [2, 9])],
)
def test_only_the_new_blocks_of_a_load_are_zeroed_again_and_only_once(asks, replayed, zeroed):
    """Block 0 is null, 1 is a prefix hit, 2 is a window's, 6 holds state, and 7 is another connector's to load."""
    groups = [SimpleNamespace(new_block_ids=ids, records_new_block_ids=bool(ids)) for ids in ([7, 4, 5, 9], [], [2])]
    hooks = versions.VersionHooks()
    hooks._replayed_group_ids = replayed
    hooks._kv_cache_manager = SimpleNamespace(
        coordinator=SimpleNamespace(single_type_managers=groups),
        block_pool=SimpleNamespace(null_block=SimpleNamespace(block_id=0)),
    )
    if not asks:
        hooks._kv_cache_manager.get_zeroing_block_ids_in_range = None
    assert hooks.get_loaded_kv_cache_group_ids(None) == replayed
    hooks._note_load(([1, 4, 5], [6], [0, 2]))
    steps = [SimpleNamespace(new_block_ids_to_zero=[9]), SimpleNamespace(new_block_ids_to_zero=None)]
    for step in steps:
        hooks._zero_loaded_blocks(step)
    assert [step.new_block_ids_to_zero for step in steps] == [zeroed, None]


@pytest.mark.parametrize("name", ["skip_reading_prefix_cache", "skip_reading_external_kv"])
@pytest.mark.parametrize("skips", [False, True])
def test_a_request_that_loads_nothing_is_known_by_either_name(name, skips):
    assert versions.skips_loads(SimpleNamespace(**{name: skips})) == skips


def test_scales_are_set_ahead_in_each_cache_that_has_them():
    initialized = []

    def layer(name, quantized=True, size=8):
        impl = SimpleNamespace(_ensure_scale_caches=initialized.append, _is_per_token_head_quant=quantized)
        return SimpleNamespace(impl=impl, kv_cache=SimpleNamespace(name=name, numel=lambda: size))

    others = [layer("bf16", quantized=False), layer("encoder", size=0), SimpleNamespace(impl=object()), object()]
    versions.initialize_scales([layer("first"), *others, layer("last")])
    assert [cache.name for cache in initialized] == ["first", "last"]
