import dataclasses
from types import SimpleNamespace

import pytest

from kvferry import TransceiverConfig
from kvferry.engines.vllm import identity, settings
from kvferry.errors import UsageError


def vllm_config(extra=None, sleep=False, dcp=1):
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(kv_connector_extra_config=extra),
        model_config=SimpleNamespace(enable_sleep_mode=sleep),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=2,
            pipeline_parallel_size=2,
            data_parallel_index=1,
            decode_context_parallel_size=dcp,
            prefill_context_parallel_size=1,
        ),
    )


def test_every_field_is_taken():
    config = TransceiverConfig(backend="tcp", timeout_s=5, checksums=True, key="k")
    assert settings.transceiver_config(vllm_config(dataclasses.asdict(config)), rank=3) == config


def test_a_fixed_port_is_a_base():
    assert [settings.transceiver_config(vllm_config({"port": 7000}), rank).port for rank in (0, 3)] == [7004, 7007]


@pytest.mark.parametrize(
    ("extra", "reason"), [({"backends": ["UCX"]}, "no backends.*takes backend"), ({"port": "a"}, "port")]
)
def test_a_bad_setting_is_named(extra, reason):
    with pytest.raises(UsageError, match=reason):
        settings.transceiver_config(vllm_config(extra))


@pytest.mark.parametrize(("change", "reason"), [({"sleep": True}, "sleep"), ({"dcp": 2}, "context parallelism")])
def test_unsupported_modes_are_refused(change, reason):
    settings.check_supported(vllm_config())
    with pytest.raises(UsageError, match=reason):
        settings.check_supported(vllm_config(**change))


@pytest.mark.parametrize(
    ("served", "revision", "name"),
    [
        ("org/name", None, "org/name@main"),
        ("/cache/hub/models--org--name/snapshots/12ab", None, "org/name@main"),
        ("/models/mine", "v2", "/models/mine@v2"),
    ],
)
def test_the_model_name_is_the_same_offline(served, revision, name):
    assert identity.model_name(SimpleNamespace(served_model_name=served, revision=revision)) == name
