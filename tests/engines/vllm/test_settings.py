import dataclasses
from types import SimpleNamespace

import pytest

from kvferry import TransceiverConfig
from kvferry.engines.vllm import settings
from kvferry.errors import UsageError


def vllm_config(extra=None, pcp=1, **transfer):
    defaults = {"kv_connector": "KVFerryConnector", "kv_buffer_device": "cuda", "enable_permute_local_kv": False}
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(kv_connector_extra_config=extra or {}, **defaults | transfer),
        device_config=SimpleNamespace(device_type="cuda"),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=2,
            pipeline_parallel_size=2,
            data_parallel_index=1,
            prefill_context_parallel_size=pcp,
        ),
    )


def test_every_field_is_taken():
    config = TransceiverConfig(backend="tcp", timeout_s=5, checksums=True, key="k")
    assert settings.transceiver_config(vllm_config(dataclasses.asdict(config)), rank=3) == config


def test_a_fixed_port_is_a_base():
    assert [settings.transceiver_config(vllm_config({"port": 7000}), rank).port for rank in (0, 3)] == [7004, 7007]
    assert settings.transceiver_config(vllm_config({"port": 7000}, pcp=2)).port == 7008


@pytest.mark.parametrize(
    ("extra", "expected", "unused"),
    [
        ({}, {}, None),
        ({"backends": ["LIBFABRIC"], "kv_lease_duration": 9}, {"nixl_plugin": "LIBFABRIC", "timeout_s": 9}, None),
        ({"backends": ["UCX", "GDS"], "num_threads": 8}, {}, "num_threads, GDS in backends"),
        ({"backends": ["LIBFABRIC"], "backend": "tcp"}, {"backend": "tcp"}, "backends"),
        ({"backends": ["UCX"], "nixl_plugin": "LIBFABRIC"}, {"nixl_plugin": "LIBFABRIC"}, "backends"),
        ({"kv_lease_duration": 9, "timeout_s": 5}, {"timeout_s": 5}, "kv_lease_duration"),
        ({"enforce_handshake_compat": False}, {}, "enforce_handshake_compat"),
    ],
)
def test_nixl_connectors_settings_are_followed_or_listed(extra, expected, unused, caplog):
    assert settings.transceiver_config(vllm_config(extra)) == TransceiverConfig(**expected)
    settings.log_unused(vllm_config(extra))
    assert [message.partition(": ")[2] for message in caplog.messages] == ([unused] if unused else [])


def test_settings_outside_the_extra_config_are_listed_in_the_same_line(caplog, monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "5600")
    settings.log_unused(vllm_config({"engine_ttl": 1}, kv_buffer_device="cpu", enable_permute_local_kv=True))
    [message] = caplog.messages
    assert message.endswith("engine_ttl, kv_buffer_device, enable_permute_local_kv, VLLM_NIXL_SIDE_CHANNEL_PORT")


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"timeout": 5}, "no setting timeout;.*timeout_s"),
        ({"port": "a"}, "port"),
        ({"model_identity": True}, "model_identity must be a string"),
        ({"backends": "UCX"}, "backends must be a list"),
        ({"backends": []}, "backends must be a list"),
        ({"kv_lease_duration": 0}, "kv_lease_duration must be"),
    ],
)
def test_a_bad_setting_is_named(extra, reason):
    with pytest.raises(UsageError, match=reason):
        settings.transceiver_config(vllm_config(extra))


def test_a_stated_identity_is_not_the_transceivers():
    config = vllm_config({"model_identity": "ours"})
    assert (settings.model_identity(config), settings.transceiver_config(config)) == ("ours", TransceiverConfig())
    assert settings.model_identity(vllm_config()) is None
