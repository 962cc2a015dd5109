"""`kvferry doctor --peer`"""

import gc
import json
import logging
import subprocess
import sys
import threading
from importlib.metadata import version

import pytest
import typer

import kvferry as kf
from kvferry.backends.context import Context
from kvferry.backends.tcp import TcpBackend
from kvferry.cli.commands.doctor import command
from kvferry.tools import peer_doctor
from kvferry.tools.peer_doctor import PeerCheck
from kvferry.transfer import runtime
from kvferry.transfer.control import profile
from kvferry.transfer.control.address import parse_source
from tests.backends.fake_cuda import NONE
from tests.backends.test_cuda_ipc import cuda, gpu_rank  # noqa: F401
from tests.transfer.conftest import instance, log, rank, stack  # noqa: F401
from tests.transfer.ports import black_hole, closed_port, free_port, mapping, silent_port
from tests.transfer.rig import PATIENCE_S, done, no_more, port, resources, until
from tests.transfer.test_host_port_sources import at
from tests.transfer.test_mapping import POD

# ruff: noqa: F811


def check(peer, backend="auto", timeout_s=PATIENCE_S, **options):
    return PeerCheck(parse_source(peer), backend, timeout_s, **options).report()


def test_it_reports_the_instance_and_a_link_to_each_rank(instance, capsys):
    senders = instance("auto", name="prefill", model="llama")
    command(as_json=True, peer=at(senders[1]), timeout=PATIENCE_S)
    report = json.loads(capsys.readouterr().out)
    peer = report["peer"]
    assert (report["format"], report["ok"], peer["errors"]) == (1, True, [])
    assert [peer[key] for key in ("address", "version", "protocol", "name", "model", "memory")] == [
        senders[1].address, version("kvferry"), 2, "prefill", "llama", "host",
    ]  # fmt: skip
    assert peer["topology"]["tp"] == 2
    assert [(each["address"], each["backend"]) for each in peer["ranks"]] == [(s.address, "shm") for s in senders]


def test_the_text_says_what_was_passed_over(rank, capsys):
    command(peer=at(rank("staged", name="prefill-0")), timeout=PATIENCE_S)
    text = capsys.readouterr().out
    assert "1 of 1 have joined" in text
    assert "prefill-0 ok: shm (shared memory, staged)" in text
    assert "passed over shm: the sender's pool does not come from kvferry.allocate" in text


def test_the_backend_is_the_named_one_of_either_side(rank):
    assert check(at(rank("auto")), "tcp").ranks[0].backend == "tcp"
    sender = rank("tcp")
    assert check(at(sender)).ranks[0].backend == "tcp"
    assert "the peer is set to backend 'tcp'" in check(at(sender), "shm").errors[0]


@pytest.mark.parametrize("backend", ["shm", "tcp", pytest.param("nixl", marks=pytest.mark.slow)])
def test_probes_leave_no_trace_and_disturb_no_request(rank, stack, log, backend):
    gc.disable()  # so that what only a collection frees always shows
    stack.callback(gc.enable)
    try:
        sender, receiver = rank(backend, checksums=True), rank(backend)
    except kf.BackendError as error:
        pytest.skip(str(error))
    sent, got = sender.send("r", streaming=True), receiver.receive("r", sender)
    until(lambda: receiver.ferry._runtime.receiving.instances and "offer" in receiver.waiting_for("r"))
    assert not check(at(sender)).errors
    log.clear()
    before = resources()
    for _ in range(3):
        assert not check(at(sender)).errors
    until(lambda: no_more(resources(), before) and len(sender.ferry._runtime.sending.receivers) == 1)
    assert [record for record in log.records if record.levelno > logging.INFO] == []
    assert len(sender.ferry.dump()["receivers"]) == 1
    sent.advance(tokens=8)
    done(sent, got)


def test_any_facts_and_a_rank_without_cache_will_do(stack):
    odd = stack.enter_context(kf.Transceiver(kf.PageTable([]), model="m", facts={"scale": 3}, architecture="Odd"))
    report = check(at(odd))
    assert (report.errors, report.ranks[0].address, report.ranks[0].backend) == ([], odd.address, None)
    assert report.architecture == "Odd"


def test_a_rank_that_is_missing_or_gone_fails_the_check(rank, instance, capsys):
    with pytest.raises(typer.Exit) as raised:
        command(peer=at(rank(topology=kf.Topology(tp=2))), timeout=PATIENCE_S)
    assert raised.value.exit_code == 1
    assert "rank 1: it has not joined" in capsys.readouterr().err
    senders = instance()
    senders[1].ferry.close()
    [error] = check(at(senders[0])).errors
    assert error.startswith(f"rank 1: cannot reach {senders[1].address}")


def test_a_draining_rank_is_not_ready(instance):
    senders = instance()
    assert senders[1].ferry.drain(0)
    assert check(at(senders[0])).errors == [f"rank 1: {senders[1].address} is draining, and takes no new request"]


def test_a_wrong_key_and_an_older_peer_are_named(rank, monkeypatch):
    assert "key differs" in check(at(rank(key="another key than the suite's"))).errors[0]
    monkeypatch.setattr(profile, "FEATURES", frozenset())
    report = check(at(rank()))
    assert (report.model, "upgrade kvferry" in report.errors[0]) == ("m", True)


@pytest.mark.parametrize(
    ("make", "cause"), [(closed_port, "was refused"), (black_hole, "being dropped"), (silent_port, "is frozen")]
)
def test_a_port_that_fails_is_explained(make, cause, monkeypatch):
    monkeypatch.setattr(peer_doctor, "_STEP_SHARE", 0)
    with make() as peer:
        assert cause in check(peer).errors[0]


@pytest.mark.slow
def test_a_step_that_hangs_ends_with_the_time(rank, monkeypatch):
    sender, release = rank("tcp"), threading.Event()
    monkeypatch.setattr(TcpBackend, "inlet", lambda *_: release.wait(PATIENCE_S) and 1 / 0)
    hung = PeerCheck(parse_source(at(sender)), "auto", 0.5)
    assert "the time of 0.5 s ran out" in hung.report().errors[0]
    release.set()
    hung.join()


def test_what_was_found_before_the_time_ran_out_is_reported(monkeypatch):
    hung, release = PeerCheck(parse_source("127.0.0.1:1"), "auto", 0), threading.Event()
    hung._report.errors.append("rank 0: it is draining")
    monkeypatch.setattr(hung, "run", release.wait)
    assert hung.report().errors == ["rank 0: it is draining", "the time of 0 s ran out while proving the key"]
    release.set()


def test_a_mapped_rank_is_reached_from_outside_and_from_its_own_host(rank, stack):
    outer = stack.enter_context(mapping())
    rank("tcp", **outer)
    report = check(f"127.0.0.2:{outer['advertise_port']}")
    assert (report.errors, report.notices, report.ranks[0].backend) == ([], [], "tcp")
    no_way_back = rank("tcp", port=(inner := free_port()), advertise_host="127.0.0.2", advertise_port=1)
    report = check(f"127.0.0.1:{inner}")
    assert (report.errors, report.address, report.ranks[0].backend) == ([], no_way_back.address, "tcp")
    assert "127.0.0.2:1 is for other hosts" in report.notices[0]


def test_the_workers_own_service_name_is_not_dialled_but_a_wrong_address_is(rank):
    assert not check(at(rank("tcp", advertise_host="service.invalid")), advertised_here="service.invalid").errors
    misled = rank("tcp", advertise_host="127.0.0.2")
    [error] = check(at(misled), advertised_here="127.0.0.2").errors
    assert f"advertises 127.0.0.2:{port(misled.address)}, which fails" in error


@pytest.mark.parametrize(("num_gpus", "backend", "num_notices"), [(1, "cuda_ipc", 0), (0, "shm", 1)])
def test_a_gpu_peer_is_linked_to_a_gpu_if_there_is_one(cuda, gpu_rank, monkeypatch, num_gpus, backend, num_notices):
    monkeypatch.setattr(peer_doctor, "num_gpus", lambda: num_gpus)
    monkeypatch.setattr(runtime, "_gpu_kernel", lambda *_: None)
    make_context = Context.__init__

    def on_the_tables_device(context, config, table, copier, doorway):
        copier.device = table.device
        make_context(context, config, table, copier, doorway)

    sender = gpu_rank([cuda.allocate([(4, NONE)], "plain")], 0)
    monkeypatch.setattr(Context, "__init__", on_the_tables_device)
    report = check(at(sender))
    assert (report.errors, report.memory, report.ranks[0].backend) == ([], "gpu", backend)
    assert len(report.notices) == num_notices


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timeout": 1}, "belong to --peer"),
        ({"peer": "prefill"}, "needs a host"),
        ({"peer": "127.0.0.1:1", "timeout": float("nan")}, "--timeout must be"),
        ({"peer": "127.0.0.1:1", "backend": "pigeon"}, "unknown backend"),
    ],
)
def test_a_wrong_flag_is_explained(options, cause):
    with pytest.raises(kf.UsageError, match=cause):
        command(**options)


@pytest.mark.slow
def test_the_command_runs_in_a_workers_environment_without_torch(rank, monkeypatch):
    sender = rank("tcp")
    for variable, value in POD.items():
        monkeypatch.setenv(variable, value)
    probe = [sys.executable, "-X", "importtime", "-m", "kvferry", "doctor", "--timeout", "30", "--peer", at(sender)]
    result = subprocess.run(probe, capture_output=True, text=True)
    assert (result.returncode, "ok: tcp" in result.stdout, " torch" in result.stderr) == (0, True, False)
    sender.ferry.close()
    assert subprocess.run(probe, capture_output=True).returncode == 1
