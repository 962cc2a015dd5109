"""The log, the dump, the statistics, the metrics and the timing file."""

import csv
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvferry as kf
from tests.transfer.rig import BLOCK, Event, done, failed, move, until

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
