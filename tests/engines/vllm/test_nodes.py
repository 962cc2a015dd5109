"""Where a worker listens and which key it holds. The other node is a stand-in, and nothing is dialled."""

import dataclasses
from types import SimpleNamespace

import pytest

from kvferry import TransceiverConfig
from kvferry.engines.vllm import nodes
from kvferry.errors import UsageError
from kvferry.keys import Keys, key_file
from kvferry.transfer.control.address import Address

FIRST_NODE, SECOND_NODE = "192.0.2.1", "192.0.2.2"
SIDE_CHANNEL = "VLLM_NIXL_SIDE_CHANNEL_HOST"
RAY = {"distributed_executor_backend": "ray"}
REMOTE_ENGINE = {"data_parallel_index": 1, "data_parallel_master_ip": FIRST_NODE}


def vllm_config(extra=None, name="KVFerryConnector", producer=True, **parallel):
    one_node = {"nnodes": 1, "distributed_executor_backend": "mp", "data_parallel_backend": "mp"}
    one_node |= {"data_parallel_index": 0, "data_parallel_master_ip": "127.0.0.1", "data_parallel_size": 1}
    one_node |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "prefill_context_parallel_size": 1}
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(
            kv_connector=name, kv_connector_extra_config=extra or {}, is_kv_producer=producer
        ),
        parallel_config=SimpleNamespace(**one_node | parallel),
        observability_config=SimpleNamespace(otlp_traces_endpoint=None),
    )


def address(host):
    return str(Address(host, 7000, "0" * 16, "0" * 16))


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("KVFERRY_KEY", "key")
    for name in (SIDE_CHANNEL, "VLLM_HOST_IP"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("config", "variables", "host"),
    [
        (vllm_config(), {}, "127.0.0.1"),
        (vllm_config(), {"VLLM_HOST_IP": SECOND_NODE}, "127.0.0.1"),
        (vllm_config({"host": "auto"}), {}, "auto"),
        (vllm_config({"host": "auto"}), {"VLLM_HOST_IP": SECOND_NODE}, SECOND_NODE),
        (vllm_config(), {SIDE_CHANNEL: "127.0.0.2"}, "127.0.0.2"),
        (vllm_config(), {SIDE_CHANNEL: "0.0.0.0"}, "auto"),
        (vllm_config(), {SIDE_CHANNEL: "127.0.0.2", "KVFERRY_HOST": "127.0.0.1"}, "127.0.0.1"),
        (vllm_config(), {"VLLM_HOST_IP": SECOND_NODE, "KVFERRY_HOST": "127.0.0.3"}, "127.0.0.3"),
        (vllm_config({"host": "127.0.0.1"}), {"KVFERRY_HOST": "127.0.0.3"}, "127.0.0.1"),
        (vllm_config({"host": "127.0.0.1"}), {SIDE_CHANNEL: "127.0.0.2"}, "127.0.0.1"),
        (vllm_config(nnodes=2), {SIDE_CHANNEL: "127.0.0.2"}, "127.0.0.2"),
        (vllm_config(nnodes=2), {SIDE_CHANNEL: FIRST_NODE, "VLLM_HOST_IP": SECOND_NODE}, SECOND_NODE),
        (vllm_config(name="NixlConnector"), {}, "127.0.0.1"),
        (vllm_config(name="NixlConnector", **RAY), {}, "auto"),
        (vllm_config(**RAY), {}, "127.0.0.1"),
        (vllm_config(data_parallel_index=1), {}, "127.0.0.1"),
        (vllm_config(producer=False, **REMOTE_ENGINE), {}, "127.0.0.1"),
    ],
)
def test_the_host_is_the_setting_or_else_nixl_connectors(config, variables, host, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert nodes.worker_config(config, 0).host == host


def test_the_advertised_host_may_be_auto(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", SECOND_NODE)
    config = nodes.worker_config(vllm_config({"host": "0.0.0.0", "advertise_host": "auto"}), 0)
    assert (config.host, config.advertise_host) == ("0.0.0.0", SECOND_NODE)


def test_a_prefill_engine_on_another_node_may_not_stay_on_loopback():
    with pytest.raises(UsageError, match=r'engines are on several nodes.*"host": "auto"'):
        nodes.worker_config(vllm_config(**REMOTE_ENGINE), 0)


@pytest.mark.parametrize("parallel", [RAY, {"data_parallel_backend": "ray"}, {"nnodes": 2}, REMOTE_ENGINE])
def test_a_server_that_may_span_nodes_makes_no_key(parallel, monkeypatch, caplog):
    assert nodes.server_keys(vllm_config(**parallel)).first == "key"
    monkeypatch.delenv("KVFERRY_KEY")
    assert nodes.server_keys(vllm_config({"key": ["new", "old"]}, **parallel)).all == ("new", "old")
    with pytest.raises(UsageError, match="VLLM_RAY_EXTRA_ENV_VARS_TO_COPY=KVFERRY_KEY"):
        nodes.server_keys(vllm_config(**parallel))
    assert not key_file().exists()
    assert "key file" not in caplog.text

    shared = Keys().first
    assert Keys(nodes.worker_config(vllm_config({"host": "127.0.0.1"}, **parallel), 0).key).first == shared
    assert str(key_file()) in caplog.text


def test_a_server_on_one_node_makes_the_key_file_and_says_so_if_other_nodes_can_reach_it(monkeypatch, caplog):
    nodes.worker_config(vllm_config({"host": "auto"}), 0)
    monkeypatch.delenv("KVFERRY_KEY")
    assert Keys(nodes.worker_config(vllm_config(), 0).key).first == key_file().read_text().strip()
    assert "key file" not in caplog.text
    nodes.worker_config(vllm_config({"host": "auto"}), 0)
    assert str(key_file()) in caplog.text


def test_a_named_key_file_serves_every_node_and_is_followed(monkeypatch, tmp_path, caplog):
    file = tmp_path / "keys"
    file.write_text("a" * 32)
    file.chmod(0o440)
    monkeypatch.delenv("KVFERRY_KEY")
    monkeypatch.setenv("KVFERRY_KEY_FILE", str(file))
    monkeypatch.setattr("kvferry.keys.REREAD_AFTER_S", 0)
    config = vllm_config({"host": "auto"}, **RAY)
    of_tickets, of_transceiver = nodes.server_keys(config), Keys(nodes.worker_config(config, 0).key)
    assert not caplog.messages
    file.chmod(0o640)
    file.write_text("b" * 32)
    assert of_tickets.all == of_transceiver.all == ("b" * 32,)


def test_a_process_with_another_key_is_told_how_to_pass_it():
    leader = nodes.Leader.at(address("127.0.0.1"), Keys(["new", "key"]))
    leader.check_worker(TransceiverConfig(key="key"))
    with pytest.raises(UsageError, match=r"another kvferry key.*KVFERRY_KEY"):
        leader.check_worker(TransceiverConfig(key="other"))


@pytest.mark.parametrize(
    ("leader_host", "own", "reason"),
    [
        ("127.0.0.1", {}, "listens on 127.0.0.1"),
        ("127.0.0.1", {"host": SECOND_NODE}, "listens on 127.0.0.1"),
        (FIRST_NODE, {}, "listens on 127.0.0.1"),
        (FIRST_NODE, {"host": FIRST_NODE}, f"all claim {FIRST_NODE}"),
        (FIRST_NODE, {"host": "0.0.0.0", "advertise_host": FIRST_NODE}, f"all claim {FIRST_NODE}"),
    ],
)
def test_a_worker_on_another_node_needs_an_address_of_its_own(leader_host, own, reason):
    leader = dataclasses.replace(nodes.Leader.at(address(leader_host), Keys("key")), network="another node")
    with pytest.raises(UsageError, match=f'{reason}: set "host": "auto"'):
        leader.check_worker(TransceiverConfig(**own))
    for host in ("auto", SECOND_NODE):
        dataclasses.replace(leader, address=address(FIRST_NODE)).check_worker(TransceiverConfig(host=host))
