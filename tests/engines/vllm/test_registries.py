"""Every backend, cache spec and block manager that vLLM registers has a place in the connector, or in its manual.

A new one fails here until someone has read it. vLLM's source is read as in test_interface.py, since most of these
classes cannot be imported without their own accelerator.
"""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvferry.engines.vllm import versions
from kvferry.engines.vllm.groups import KINDS, REFUSALS
from kvferry.engines.vllm.layout import is_described
from tests.engines.vllm.test_interface import parse, vllm  # noqa: F401 (a fixture)

pytestmark = pytest.mark.vllm

MANUAL = Path(__file__).parents[3] / "docs" / "vllm-models.md"
MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
# 0.31 gives one model's ring a manager of its own, which adds nothing.
ALIASES = {"KpoolTailManager": "CircularBufferManager"}
# Before adding one, check that its tensor has a block in each index of the first dimension, and a token in that block.
SPECS_WITHOUT_MANAGER = {
    "AttentionSpec",
    "HiddenStateCacheSpec",
    "MambaSpec",
    "MLAAttentionSpec",
    "NVFP4AttentionSpec",
    # Their kernels work out a token's slot themselves, from the same block table.
    "SdsaCoreSpec",
    "SdsaIndexerSpec",
    "SelfAddressedMLASpec",
    # The parts of a page.
    "ComponentSpec",
    "ConvComponentSpec",
    "MultiComponentSpec",
    # Refused by their manager.
    "HiSparseHotPageSpec",
    "HiSparsePageSpec",
}


def named_in_manual(heading):
    section = MANUAL.read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"`(\w+)`", section))


def registered_backends(source, enum):
    """The class path of each member."""
    members = source.members("vllm.v1.attention.backends.registry", enum)
    paths = {name: ast.literal_eval(node.value) for name, node in members.items() if name.isupper()}
    return {name: path for name, path in paths.items() if path and name != "NO_ATTENTION"}


@pytest.fixture(scope="module")
def subclasses(vllm):  # noqa: F811
    """A function that names the classes which derive from one, anywhere in vLLM."""
    text = "\n".join(path.read_text() for path in (vllm.root / "vllm").rglob("*.py"))
    classes = [(name, re.findall(r"\w+", bases)) for name, bases in re.findall(r"\nclass (\w+)\(([^)]*)\)", text)]

    def find(base):
        children = {name for name, bases in classes if base in bases and name != base}
        return children.union(*map(find, children))

    return find


def test_each_attention_backend_is_either_described_or_listed_as_opaque(vllm):  # noqa: F811
    backends = registered_backends(vllm, "AttentionBackendEnum")
    described = set()
    for name, path in backends.items():
        module, _, class_name = path.rpartition(".")
        if is_described(type(class_name, (), {"__module__": module})):
            described.add(name)
    assert "FLASH_ATTN" in described
    assert backends.keys() - described == backends.keys() & named_in_manual("Opaque pages")


def test_each_kind_of_state_is_listed(vllm):  # noqa: F811
    backends = registered_backends(vllm, "MambaAttentionBackendEnum")
    assert "MAMBA2" in backends
    assert backends.keys() - named_in_manual("Described layouts") == set()


def test_each_block_manager_has_a_kind_or_a_reason(subclasses):
    managers = {ALIASES.get(name, name) for name in subclasses("SingleTypeKVCacheManager") if name[0] != "_"}
    assert "MambaManager" in managers
    assert managers - KINDS.keys() - REFUSALS.keys() == set()


def test_each_cache_spec_is_known_and_leads_to_the_manager_that_vllm_registers(vllm, subclasses):  # noqa: F811
    if vllm.release >= (0, 35):  # a spec has no manager of its own: each group names one
        assert "MambaSpec" in subclasses("KVCacheSpec")
        assert subclasses("KVCacheSpec") - SPECS_WITHOUT_MANAGER == set()
        return
    calls = [node for node in ast.walk(parse(vllm.path(MANAGERS))) if isinstance(node, ast.Call)]
    pairs = [call.args[:2] for call in calls if ast.unparse(call.func) == "KVCacheSpecRegistry.register"]
    expected = {spec.id: ALIASES.get(manager.id, manager.id) for spec, manager in pairs}
    unregistered = {"AttentionSpec", "UniformTypeKVCacheSpecs", "EncoderOnlyAttentionSpec"}
    assert subclasses("KVCacheSpec") - unregistered == expected.keys()

    def manager_of(name):
        spec = type(name, (), {"block_size": 16})()
        group = SimpleNamespace(kv_cache_spec=spec, layer_names=[], host_resident=False, enable_kv_transfer=True)
        return versions.cache_groups(SimpleNamespace(kv_cache_groups=[group]))[0].manager

    assert {name: manager_of(name) for name in expected} == expected
