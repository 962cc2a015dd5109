"""A rank behind a port mapping, its name, and the settings that the environment gives."""

import dataclasses
import importlib

import pytest

import kvferry as kf
from kvferry.tools import doctor
from tests.transfer.ports import mapping
from tests.transfer.rig import failed, move, until

POD = {
    "KVFERRY_HOST": "0.0.0.0",
    "KVFERRY_ADVERTISE_HOST": "127.0.0.9",
    "KVFERRY_ADVERTISE_PORT": "30001",
    "KVFERRY_NAME": "prefill-0",
}


@pytest.fixture
def pod(monkeypatch):
    for variable, value in POD.items():
        monkeypatch.setenv(variable, value)


def placement(config):
    return config.host, config.advertise_host, config.advertise_port, config.name


def test_an_instance_behind_mappings_is_joined_looked_up_and_read(rank, stack):
    topology, outer = kf.Topology(tp=2), [stack.enter_context(mapping()) for _ in range(2)]
    leader = rank("tcp", topology, **outer[0])
    senders = [leader, rank("tcp", topology, 1, leader.address, **outer[1])]
    assert leader.address.startswith(f"kvferry://127.0.0.2:{outer[0]['advertise_port']}/")
    move(senders, rank("tcp"))
    for number, source in enumerate([f"127.0.0.2:{outer[1]['advertise_port']}", f"127.0.0.1:{outer[0]['port']}"]):
        receiver, sends = rank("tcp"), [sender.send(f"r{number}") for sender in senders]
        assert receiver.receive(f"r{number}", source).wait(30) is sends[0].wait(30) is kf.Status.DONE
        assert receiver.holds(f"r{number}")


def test_the_environment_gives_what_the_caller_does_not(pod):
    assert placement(kf.TransceiverConfig()) == ("0.0.0.0", "127.0.0.9", 30001, "prefill-0")
    given = kf.TransceiverConfig(host="127.0.0.1", port=1, advertise_host="a", advertise_port=2, name="b")
    assert placement(given) == placement(dataclasses.replace(given, timeout_s=1)) == ("127.0.0.1", "a", 2, "b")


def test_an_empty_variable_is_unset(monkeypatch):
    for variable in POD:
        monkeypatch.setenv(variable, " ")
    assert placement(kf.TransceiverConfig()) == ("127.0.0.1", None, None, None)


@pytest.mark.parametrize("text", ["0", "65536", "http", "tcp://10.0.0.1:80"])
def test_a_bad_port_in_the_environment_names_its_variable(monkeypatch, text):
    monkeypatch.setenv("KVFERRY_ADVERTISE_PORT", text)
    with pytest.raises(kf.UsageError, match="KVFERRY_ADVERTISE_PORT must be a whole number"):
        kf.TransceiverConfig()


def test_an_advertised_port_needs_a_fixed_one(rank, monkeypatch):
    with pytest.raises(kf.UsageError, match="is 30001, but port is 0"):
        kf.TransceiverConfig(advertise_port=30001)
    monkeypatch.setenv("KVFERRY_ADVERTISE_PORT", "30001")
    with pytest.raises(kf.UsageError, match="is 30001, but port is 0"):
        rank()


@pytest.mark.parametrize("name", ["", "a\nb", "n" * 129, 7])
def test_a_bad_name_is_refused(name):
    with pytest.raises(kf.UsageError, match="name must"):
        kf.TransceiverConfig(name=name)


def test_a_peers_name_that_would_break_a_line_of_the_log_is_refused(pair, log):
    sender, receiver = pair()
    receiver.ferry._runtime.identity.profile.name = "forged\nline"
    failed(receiver.receive("r", sender), kf.ProtocolError, "is not printable")
    sender.ferry.close()
    assert "forged\nline" not in log.text


def test_logs_and_errors_name_the_peer(rank, log):
    sender, receiver = rank("tcp", name="prefill-0"), rank("tcp", name="decode-0")
    move(sender, receiver)
    assert f"reading from prefill-0 ({sender.address})" in log.text
    failed(rank("tcp", model="other", name="decode-1").receive("r", sender), kf.PeerIncompatibleError)
    assert "refused decode-1 (" in log.text
    sender.ferry.close()
    until(lambda: "lost prefill-0 (" in log.text)


@pytest.mark.parametrize(
    ("tool", "mistake"),
    [
        ("bench", {"device": "abacus"}),
        ("check", {}),
        ("doctor", {"timeout": 1}),
        ("generate", {"prompt": ""}),
        ("sweep", {"init": True, "local": True}),
    ],
)
def test_a_tool_begins_by_dropping_a_workers_variables(pod, tool, mistake):
    with pytest.raises(kf.UsageError):
        importlib.import_module(f"kvferry.cli.commands.{tool}").command(**mistake)
    assert placement(kf.TransceiverConfig()) == ("127.0.0.1", None, None, None)


@pytest.mark.slow
def test_a_tools_processes_move_bytes_beside_a_worker(pod, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "names", lambda: ["tcp"])
    importlib.import_module("kvferry.cli.commands.doctor").command()
    assert "16 MiB verified, by tcp" in capsys.readouterr().out
