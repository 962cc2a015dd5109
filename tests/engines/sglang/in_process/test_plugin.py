"""The hooks, applied by SGLang's own registry. Each test has a forked process, since they cannot be taken back."""

import multiprocessing
import pickle
import sys
import threading

import pytest

import kvferry as kf
from kvferry.engines import sglang as plugin

pytestmark = pytest.mark.sglang


def in_a_server(check, before=lambda: None):
    from sglang.srt.disaggregation import utils
    from sglang.srt.plugins.hook_registry import HookRegistry

    def run():
        before()
        plugin.register()
        HookRegistry.apply_hooks()
        check(utils)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_the_name_leads_to_our_classes():
    def check(utils):
        backend = utils.TransferBackend("kvferry")
        assert pickle.loads(pickle.dumps(backend)) is backend
        modules = {kind.value: utils.get_kv_class(backend, kind).__module__ for kind in utils.KVClassType}
        assert modules.pop("kvargs").startswith("sglang.")
        assert all(modules[kind].startswith("kvferry.") for kind in ("manager", "sender", "receiver"))

    in_a_server(check)


def test_a_server_with_another_backend_is_left_alone():
    from sglang.srt.disaggregation import fake, utils
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    members, list_addresses = list(utils.TransferBackend), MHATokenToKVPool.get_contiguous_buf_infos

    def unload():
        sys.modules.pop("kvferry.engines.sglang.manager", None)
        plugin.version = lambda name: "2.0.0"

    def check(utils):
        assert utils.get_kv_class(utils.TransferBackend("fake"), utils.KVClassType.SENDER) is fake.FakeKVSender
        with pytest.raises(ValueError, match="'other' is not a valid"):
            utils.TransferBackend("other")
        assert list(utils.TransferBackend) == members
        assert MHATokenToKVPool.get_contiguous_buf_infos is list_addresses
        assert "kvferry.engines.sglang.manager" not in sys.modules
        assert threading.active_count() == 1

    in_a_server(check, unload)


def refused(message):
    def check(utils):
        with pytest.raises(kf.UsageError, match=message):
            utils.TransferBackend("kvferry")

    return check


def test_an_unknown_sglang_is_refused():
    in_a_server(refused("and not 1.1.0"), lambda: setattr(plugin, "version", lambda name: "1.1.0"))


def test_a_hook_without_effect_is_noticed():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hook_first():  # SGLang applies the hooks of a target only once
        HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", lambda *_: None, HookType.BEFORE)
        HookRegistry.apply_hooks()

    in_a_server(refused("hook on get_kv_class has no effect"), hook_first)
