"""Which NIXL plugin each backend of a sweep runs with."""

import pytest

from kvferry.errors import UsageError
from kvferry.tools.sweep.config.load import load_sweep
from kvferry.tools.sweep.plan import plugin_of
from tests.tools.sweep.support import write_config

VARIABLE = "TRTLLM_NIXL_KVCACHE_BACKEND"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(backend="NIXL", flag=None, key=None, in_set=None, in_shell=""):
        monkeypatch.setenv(VARIABLE, in_shell)
        matrix = {"combinations": [{"backend": backend, "nixl_plugin": key}, {"backend": "SHM"}]}
        sets = {"a": {VARIABLE: in_set} if in_set else {}}
        return load_sweep(write_config(tmp_path, sets=sets, test_matrix=matrix), local=True, nixl_plugin=flag)

    return load


@pytest.mark.parametrize(
    ("given", "plugin", "notice"),
    [
        ({}, "UCX", ""),
        ({"in_shell": "LIBFABRIC"}, "LIBFABRIC", "says so in this shell"),
        ({"in_shell": "LIBFABRIC", "in_set": "uccl"}, "UCCL", "no set inherits"),
        ({"in_set": "UCCL", "key": "ucx"}, "UCX", "has no effect on a combination for which a plugin is named"),
        ({"key": "UCCL", "flag": "libfabric"}, "LIBFABRIC", "overrides the file's nixl_plugin UCCL"),
        ({"backend": "AUTO", "key": "LIBFABRIC"}, "LIBFABRIC", ""),
        ({"backend": "TCP", "in_shell": "LIBFABRIC"}, "UCX", "NIXL is not among the combinations"),
    ],
)
def test_the_flag_beats_the_key_then_the_set_then_the_shell(load, given, plugin, notice):
    plan, _, notices = load(**given)
    assert [plugin_of(backend, plan.sets[0]) for backend in plan.backends] == [plugin, "UCX"]
    assert notice in "\n".join(notices)


def test_the_shells_plugin_is_stored_so_that_a_rerun_cannot_mix_two(load):
    assert load(in_shell="LIBFABRIC").plan.backends == ("nixl:LIBFABRIC", "shm")
    assert load(in_shell="UCX").plan.backends == ("nixl", "shm")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"backend": "UCX", "key": "LIBFABRIC"}, r"\[0\].nixl_plugin: is a setting of the NIXL backend, not of UCX"),
        ({"backend": "TCP", "flag": "LIBFABRIC"}, "--nixl-plugin: is a setting of the NIXL backend"),
        ({"key": "UCX,LIBFABRIC"}, "must be the name of one NIXL plugin"),
        ({"flag": ""}, "must be the name of one NIXL plugin"),
        ({"in_set": "a b"}, f"env.{VARIABLE}: must be the name of one NIXL plugin"),
    ],
)
def test_a_plugin_that_contradicts_the_backend_or_is_no_name_is_refused(load, given, words):
    with pytest.raises(UsageError, match=words):
        load(**given)
