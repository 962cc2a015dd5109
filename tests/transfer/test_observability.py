"""The log, the dump, the statistics, the metrics and the timing file."""

import csv
import json
import re
import time

import pytest
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families

import kvferry as kf
from kvferry.native.faults import KINDS
from kvferry.transfer import metrics
from tests.transfer import frames
from tests.transfer.rig import BLOCK, Event, done, failed, move, port, until

NBYTES = 2048  # of the rig's usual request


def samples(rank):
    families = text_string_to_metric_families(rank.ferry.metrics())
    return [sample for family in families for sample in family.samples]


def value(rank, name, /, **labels):
    return sum(s.value for s in samples(rank) if s.name == name and labels.items() <= s.labels.items())


def warnings(log):
    return [record.getMessage() for record in log.records if record.levelname == "WARNING"]


def test_the_log_names_requests_and_reasons(pair, log):
    sender, receiver = pair()
    move(sender, receiver, "good-1")
    sender.send("bad-2").cancel()
    failed(receiver.receive("bad-2", sender), kf.PeerCancelledError)
    until(lambda: "send 'good-1' done" in log.text and "receive 'bad-2' failed" in log.text)
    assert "receive 'good-1' done" in log.text
    [warning] = warnings(log)
    assert warning.startswith("receive 'bad-2' failed: request 'bad-2' was cancelled by sending rank 0 (from 127.0.0.1")


def test_a_peers_reason_stays_on_one_line(tap, pair, caplog):
    def rewrite(message):
        is_failure = isinstance(message, frames.Failed)
        return [
            structs.replace(message, fault=frames.Fault("BackendError", "it's\nforged\x1b")) if is_failure else message
        ]

    tap.rewrite = rewrite
    sender, receiver = pair()
    sender.send("r").cancel()
    failed(receiver.receive("r", sender), kf.BackendError)
    receiver.ferry.close()
    [warning] = warnings(caplog)
    assert warning.startswith(r"receive 'r' failed: it's\nforged\x1b (from ")


def test_the_dump_says_what_each_transfer_waits_for(pair, tap):
    sender, receiver = pair()
    sender.send("unasked")
    sender.send("queued", stream=Event())
    sender.send("streams", streaming=True).advance(tokens=BLOCK)
    receiver.receive("unsent", sender)
    receiver.receive("zeroing", sender, stream=Event())
    receiver.ferry.hold("held", sender.address)
    tap.dam("Commit")
    sender.send("read")
    receiver.receive("read", sender)
    tap.caught()
    assert [sender.waiting_for(r) for r in ("unasked", "queued", "streams", "unsent", "read")] == [
        "a receiver",
        "the work queued on its stream",
        "advance()",
        "send()",
        "the commit of receiving ranks [0]",
    ]
    assert [receiver.waiting_for(r) for r in ("unsent", "zeroing", "held", "read")] == [
        f"the last offer of {sender.address}",
        "the work queued on its stream",
        "receive() or decline()",
        "the senders to confirm that they still held the blocks",
    ]
    assert json.loads(json.dumps(receiver.ferry.dump()))["senders"] == {sender.address: "shm"}
    assert sender.ferry.dump()["receivers"] == [receiver.address]


def test_both_sides_count_bytes_and_fragments(instance, rank, backend):
    senders, receiver = instance(backend), rank(backend)
    outs, inc = [sender.send("r") for sender in senders], receiver.receive("r", senders[0])
    done(inc, *outs)
    assert (inc.stats.nbytes, inc.stats.peers) == (NBYTES, {0: NBYTES // 2, 1: NBYTES // 2})
    assert inc.stats.fragments == 2 * 2 * 2 * BLOCK  # ranks, layers, blocks, tokens
    for out in outs:
        assert (out.stats.nbytes, out.stats.peers, out.stats.fragments) == (NBYTES // 2, {0: NBYTES // 2}, 16)
    for stats in (inc.stats, *(out.stats for out in outs)):
        assert stats.planner == "kvferry.default"
        assert stats.transport
        assert min(stats.plan_s, stats.copy_s, stats.total_s) > 0
    assert inc.stats.queue_s + inc.stats.plan_s + inc.stats.copy_s >= inc.stats.total_s * 0.999


def test_metrics_count_each_outcome(pair):
    sender, receiver = pair("tcp")
    move(sender, receiver, "a")
    move(sender, receiver, "b")
    sender.send("waits")
    sender.send("c").cancel()
    failed(receiver.receive("c", sender), kf.PeerCancelledError)
    for rank, kind in ((sender, "send"), (receiver, "receive")):
        assert value(rank, "kvferry_transfers_total", kind=kind, status="done", rank="0") == 2
        assert value(rank, "kvferry_bytes_total", kind=kind, backend="tcp") == 2 * NBYTES
        assert value(rank, "kvferry_fragments_total", kind=kind) == 2 * 4
        assert value(rank, "kvferry_transfer_seconds_count", kind=kind) == 2
        assert value(rank, "kvferry_transfer_seconds_bucket", kind=kind, le="+Inf") == 2
        assert value(rank, "kvferry_transfer_seconds_sum", kind=kind) > 0
    assert value(sender, "kvferry_in_flight", kind="send") == 1
    assert value(sender, "kvferry_transfers_total", status="cancelled") == 1
    assert value(receiver, "kvferry_transfers_total", status="failed", error="PeerCancelledError") == 1


def test_the_timing_file_lists_ended_transfers(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_KVCACHE_TIME_OUTPUT_PATH", str(tmp_path / "times"))
    sender, receiver = pair()
    move(sender, receiver, 'odd, "quoted" é')
    sender.send("cancelled").cancel()
    until(lambda: sender.idle() and receiver.idle())
    files = sorted((tmp_path / "times").iterdir())
    until(lambda: all(file.read_bytes().count(b"\n") > 1 for file in files))
    sender.ferry.close()  # so that a row for the cancelled request would be there too
    rows = [row for file in files for row in csv.DictReader(file.read_text("utf-8").splitlines())]
    assert len(files) == 2
    assert sorted(row["task_type"] for row in rows) == ["receive", "send"]
    for row in rows:
        assert (row["unique_rid"], row["peer_rank"]) == ('odd, "quoted" é', "0")
        assert (int(row["transfer_size_bytes"]), int(row["transfer_entry_count"])) == (NBYTES, 4)
        assert 0 < float(row["transfer_latency_ms"]) <= float(row["task_latency_ms"])


def test_a_timing_folder_that_cannot_be_written_is_an_error_at_start(rank, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRTLLM_KVCACHE_TIME_OUTPUT_PATH", str(tmp_path / "file"))
    with pytest.raises(kf.UsageError, match="TRTLLM_KVCACHE_TIME_OUTPUT_PATH"):
        rank()


def test_a_failure_is_logged_once_on_each_rank_with_the_engines_id(rank, log):
    sender, receiver = rank(name="p0", slow_s=1e-9), rank(name="d0")
    out = sender.send("r", tag=b"a", request_id="chat-p")
    inc = receiver.receive("r", sender, tag=b"b", request_id="chat-d", source_dp_rank=0)
    for transfer, ended in ((out, sender), (inc, receiver)):
        failed(transfer, kf.PeerIncompatibleError)
        ended.ferry.close()
    received, sent = sorted(warnings(log))
    assert re.fullmatch(r"send 'r' failed: .* \(request_id 'chat-p', on p0, to d0, 8 tokens; \S+ s: peer .*\)", sent)
    assert "(request_id 'chat-d', on d0, from p0, 8 tokens; " in received
    assert "send 'r' began (request_id 'chat-p')" in log.text


@pytest.mark.parametrize(
    ("given", "logged"),
    [("a\nb'c\x1b\\\ud800é", r"a\nb\'c\x1b\\\ud800é"), ("x" * 100_000, "x" * 256), ("", ""), (17, "17")],
    ids=["odd", "long", "empty", "number"],
)
def test_a_request_id_is_never_refused(rank, log, given, logged):
    rank().send("r", request_id=given).cancel()
    until(lambda: log.text.count(f"(request_id '{logged}'") == 2)
    assert f"began (request_id '{logged}')" in log.text


def test_the_peer_is_named_when_it_was_never_met_or_gave_up_first(rank, log):
    sender, receiver, gone = rank(), rank(name="d0"), rank()
    gone.ferry.close()
    failed(receiver.receive("a", gone), kf.PeerLostError)
    assert value(receiver, "kvferry_peer_transfers_total", peer=f"127.0.0.1:{port(gone.address)}", status="failed") == 1
    receiver.ferry.hold("b", sender.address)
    until(lambda: sender.waiting_for("b"))
    receiver.ferry.decline("b", sender.address)
    until(sender.idle)
    failed(sender.send("b"), kf.PeerCancelledError)
    assert value(sender, "kvferry_peer_transfers_total", peer="d0", status="failed") == 1


def test_every_outcome_is_there_at_0_and_a_name_labels_all_samples(rank):
    named = rank(name="p0")
    for kind in ("send", "receive"):
        found = [s for s in samples(named) if s.name == "kvferry_transfers_total" and s.labels["kind"] == kind]
        assert {s.labels["error"] for s in found if s.labels["status"] == "failed"} == set(KINDS)
        assert {(s.labels["status"], s.value) for s in found} == {("done", 0), ("failed", 0), ("cancelled", 0)}
    before = [(s.name, s.labels) for s in samples(named)]
    named.send("r").cancel()
    assert [(s.name, s.labels) for s in samples(named)] == before
    assert {s.labels["name"] for s in samples(named)} == {"p0"}
    assert not any("name" in s.labels for s in samples(rank()))
    assert all(family.documentation for family in text_string_to_metric_families(named.ferry.metrics()))


def test_metrics_follow_the_offers_and_a_drain(rank):
    def gauges():
        return [value(sender, f"kvferry_{name}") for name in ("offers", "offer_blocks", "draining")]

    sender = rank()
    old = sender.send("old", (0, -1, 1), fill=False)
    time.sleep(0.02)
    began = time.monotonic()
    new = sender.send("new", (2,), tokens=4 * BLOCK, streaming=True)
    assert gauges() == [2, 3, 0]
    assert value(sender, "kvferry_oldest_offer_seconds") >= 0.02
    new.advance(append={"full": [3, 4]})
    assert gauges() == [2, 5, 0]
    new.advance(blocks={"full": [2, -1, 4, 5, 6]})  # the last is spare
    old.cancel()
    sender.ferry.drain(0)
    assert gauges() == [1, 3, 1]
    assert 0 < value(sender, "kvferry_oldest_offer_seconds") <= time.monotonic() - began
    new.cancel()
    assert [*gauges(), value(sender, "kvferry_oldest_offer_seconds")] == [0, 0, 1, 0]


@pytest.mark.parametrize("name", [None, "prefill"])
def test_metrics_by_peer_join_the_ranks_of_one_name(instance, rank, name):
    senders, receiver = instance(name=name), rank(name="d0")
    inc = move(senders, receiver)
    for peer in [name] if name else [f"127.0.0.1:{port(sender.address)}" for sender in senders]:
        assert value(receiver, "kvferry_peer_bytes_total", peer=peer, kind="receive") == NBYTES // (1 if name else 2)
        assert value(receiver, "kvferry_peer_transfers_total", peer=peer, status="done") == 1
        assert 0 < value(receiver, "kvferry_peer_copy_seconds_total", peer=peer) <= inc.stats.copy_s
    assert value(senders[1], "kvferry_peer_bytes_total", peer="d0", kind="send") == NBYTES // 2
    assert value(senders[1], "kvferry_peer_transfers_total", peer="d0") == 1
    assert value(senders[1], "kvferry_peer_copy_seconds_total", peer="d0") > 0


@pytest.mark.parametrize(("idle_s", "kept"), [(600, {"a": 2, "b": 1, "other": 1}), (1e-9, {"a": 2, "c": 1})])
def test_only_a_long_gone_peer_makes_room_for_a_new_one(rank, monkeypatch, idle_s, kept):
    monkeypatch.setattr(metrics, "_MAX_PEERS", 2)
    monkeypatch.setattr(metrics, "_PEER_IDLE_S", idle_s)
    receiver, senders = rank(), {name: rank(name=name) for name in "abc"}
    for n, name in enumerate("abac"):
        move(senders[name], receiver, str(n))
    found = {s.labels["peer"]: s.value // NBYTES for s in samples(receiver) if s.name == "kvferry_peer_bytes_total"}
    assert found == kept
