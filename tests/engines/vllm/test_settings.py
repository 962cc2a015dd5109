import dataclasses
from types import SimpleNamespace

import pytest

from kvferry import TransceiverConfig
from kvferry.engines.vllm import settings
from kvferry.errors import UsageError


def vllm_config(extra=None, pcp=1, engine=1, endpoint=None, **transfer):
    defaults = {"kv_connector": "KVFerryConnector", "kv_buffer_device": "cuda", "enable_permute_local_kv": False}
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(kv_connector_extra_config=extra or {}, **defaults | transfer),
        device_config=SimpleNamespace(device_type="cuda"),
        observability_config=SimpleNamespace(otlp_traces_endpoint=endpoint),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=2,
            pipeline_parallel_size=2,
            data_parallel_index=engine,
            data_parallel_size=1,
            prefill_context_parallel_size=pcp,
        ),
    )


def test_every_field_is_taken():
    config = TransceiverConfig(backend="tcp", timeout_s=5, checksums=True, key="k")
    assert settings.rank_config(vllm_config(dataclasses.asdict(config)), rank=3) == config


def test_a_fixed_port_is_a_base():
    assert [settings.rank_config(vllm_config({"port": 7000}), rank).port for rank in (0, 3)] == [7004, 7007]
    assert settings.rank_config(vllm_config({"port": 7000}, pcp=2)).port == 7008


def test_each_rank_has_its_own_advertised_port_and_name(monkeypatch):
    def seen(extra, engine, rank):
        config = settings.rank_config(vllm_config(extra | {"port": 7000}, engine=engine), rank)
        return config.advertise_host, config.advertise_port, config.name

    for name, value in {"ADVERTISE_HOST": "pod.invalid", "ADVERTISE_PORT": "9000", "NAME": "pod"}.items():
        monkeypatch.setenv(f"KVFERRY_{name}", value)
    assert [seen({}, engine, 1) for engine in (0, 1)] == [
        ("pod.invalid", 9001, "pod/1"),
        ("pod.invalid", 9005, "pod/5"),
    ]
    extra = {"advertise_host": "own.invalid", "advertise_port": 8000, "name": "own"}
    assert seen(extra, 0, 2) == ("own.invalid", 8002, "own/2")


@pytest.mark.parametrize("endpoint", [None, "127.0.0.1:4317"])
def test_tracing_is_as_vllms_unless_it_is_set(endpoint):
    assert settings.rank_config(vllm_config(endpoint=endpoint)).tracing == bool(endpoint)
    assert settings.rank_config(vllm_config({"tracing": not endpoint}, endpoint=endpoint)).tracing != bool(endpoint)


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
    assert settings.rank_config(vllm_config(extra)) == TransceiverConfig(**expected)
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
        settings.rank_config(vllm_config(extra))


def test_a_stated_identity_is_not_the_transceivers():
    config = vllm_config({"model_identity": "ours"})
    assert (settings.model_identity(config), settings.rank_config(config)) == ("ours", TransceiverConfig())
    assert settings.model_identity(vllm_config()) is None
