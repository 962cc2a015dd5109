"""That bench measures, verifies and survives. How fast anything is, is not tested."""

import os
import re
import subprocess
from dataclasses import replace

import pytest

from kvferry.models.resolve import load_geometry
from kvferry.tools.bench import speed, suite
from kvferry.tools.bench.cases import CASES, SAME
from kvferry.tools.bench.ceilings import free_buffers
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair, Settings
from kvferry.tools.synthetic.rank_host import RankHost
from tests.backends.support import needs_nixl
from tests.cli import KVFERRY, kvferry
from tests.release import ROOT, SITE
from tests.tools.bench.support import bench, check_table

QUICK = ("--size-mb", 4, "--repeats", 2)


def measured(*flags):
    """The results of a run. Its table must show them all, within 100 columns."""
    report, table = bench(*flags)
    check_table(table, report["results"])
    return report["results"]


def test_without_json_the_table_goes_to_stdout_with_each_default_backend_and_its_ceiling():
    ended = kvferry("bench", "--row", "bandwidth", "--case", "same", *QUICK)
    assert (ended.returncode, ended.stderr) == (0, "")
    ceilings = re.findall(r"via (shm|tcp).*; the ceiling is ([a-z]+)", ended.stdout)
    assert ceilings == [("shm", "memcpy"), ("tcp", "socket")]


def test_json_has_its_released_keys_and_bounds():
    report, _ = bench("--row", "planning", "--repeats", 1)
    assert report.keys() >= {"format", "ok", "errors", "machine", "seconds", "results"}
    first = report["results"][0]
    assert first.keys() == {"row", "backend", "name", "value", "unit", "at_least", "at_most", "met", "detail"}
    assert first["met"] is (first["value"] <= first["at_most"])


@pytest.mark.slow
def test_bandwidth_has_every_case_of_any_size_with_its_fragments_and_ceiling():
    results = measured("--row", "bandwidth", "--backend", "shm", *QUICK)
    cases = ["same", "tp2-tp1-hnd", "tp8-tp1-nhd", "hnd-nhd", "block16-64", "mla"]
    assert [result["name"] for result in results] == [f"{case}, share of the ceiling" for case in cases]
    assert [result["detail"]["fragment_bytes"] for result in results] == [32768, 16384, 256, 256, 4096, 18432]
    for result in results:
        detail = result["detail"]
        assert result["value"] == pytest.approx(100 * detail["gb_s"] / detail["ceiling_gb_s"])
        assert detail["ceiling"].startswith("memcpy")
        assert result["met"] is None, "no bound was set for this size"


@pytest.mark.slow
def test_the_deepseek_v4_case_moves_its_own_request_in_small_pages():
    (result,) = measured("--row", "bandwidth", "--case", "dsv4-8k", "--backend", "shm", "--repeats", 1)
    assert result["detail"]["tokens"] == 8192
    assert result["detail"]["mib"] * 2**20 == 30 * 2048 * (576 + 132) + 31 * 64 * 576 + 61 * 128 * 576
    assert result["detail"]["fragment_bytes"] < 8192
    assert result["met"] is None


@pytest.mark.slow
def test_with_a_model_only_bandwidth_runs_and_the_cases_that_are_left_out_are_named():
    report, table = bench("--model", "deepseek-v3.2", "--backend", "shm", *QUICK)
    assert report["model"] == "deepseek-v3.2"
    assert [result["name"].partition(",")[0] for result in report["results"]] == ["same", "block16-64"]
    assert report["results"][0]["detail"]["mib"] * 2**20 == load_geometry("deepseek-v3.2").nbytes(48)
    assert re.findall(r"notice: the case (\S+) is left out", table) == ["tp2-tp1-hnd", "tp8-tp1-nhd", "hnd-nhd"]


@pytest.mark.slow
def test_latency_and_calls_are_measured_after_a_lull_and_back_to_back():
    results = measured("--row", "latency", "--row", "calls", "--backend", "shm", *QUICK)
    latencies = ["idle main threads", "after a lull", "back to back", "busy main threads"]
    calls = ["send", "receive", "the receiver's poll", "the sender's poll"]
    calls += ["send, back to back", "receive, back to back"]
    calls += ["send, after a lull", "receive, after a lull", "advance, after a lull"]
    assert [r["name"] for r in results] == [f"16 MiB, {n}" for n in latencies] + [f"inside {n}" for n in calls]


@pytest.mark.slow
def test_busy_gives_a_ratio_and_a_share_for_each_hold():
    loops, *holds = measured("--row", "busy", "--backend", "shm", *QUICK)
    assert loops["value"] == pytest.approx(loops["detail"]["busy_ms"] / loops["detail"]["idle_ms"])
    assert loops["met"] is None, "no bound was set for this size"
    assert [hold["name"] for hold in holds] == [f"ended while the {s} held the GIL" for s in ("receiver", "sender")]
    assert all(hold["met"] is (hold["value"] == 100) for hold in holds)


@pytest.mark.slow
def test_busy_shows_that_a_python_backend_cannot_move_without_the_gil(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{SITE}", prepend=os.pathsep)
    _, receiver_holds, _ = measured("--row", "busy", "--backend", "procmem", *QUICK)
    assert (receiver_holds["value"], receiver_holds["met"]) == (0, False)


@pytest.mark.slow
def test_every_row_that_a_host_can_run_gives_figures():
    results = measured("--backend", "tcp", "--case", "same", "--size-mb", 4, "--repeats", 1)
    assert {result["row"] for result in results} == set(suite.ROWS) - {"matmul", "compare"}


@pytest.mark.slow
@needs_nixl
def test_direct_reads_the_pools_over_nixl():
    report, _ = bench("--direct", "--row", "bandwidth", "--case", "same", *QUICK)
    (result,) = report["results"]
    assert report["direct"]
    assert result["backend"] == "nixl"
    assert "direct" in result["detail"]["via"]


@pytest.mark.gpu
def test_the_gpu_rows_give_figures():
    rows = ["--row", "bandwidth", "--row", "matmul", "--case", "tp8-tp1-nhd"]
    results = measured("--device", "cuda", *rows, "--size-mb", 256, "--repeats", 2)
    assert [result["row"] for result in results] == ["bandwidth"] * 2 + ["matmul"] * 4


def test_wrong_bytes_or_a_dead_process_fail_one_row_and_the_next_still_runs(monkeypatch):
    def stale(pair):
        pair.open(SAME, SAME.request(1))
        pair.sender.call(RankHost.fill, replace(pair.request, seed=1))
        pair.transfer()
        pair.verify()
        yield Figure("never", 0, "")

    def dying(pair):
        yield Figure("kept", 1, "")
        pair.sender.process.kill()
        pair.sender.call(RankHost.close)

    for row in stale, dying:
        monkeypatch.setitem(suite.ROWS, row.__name__, suite.Row(row))
    settings = Settings(cases={"mla": CASES["mla"]}, size_mb=1, repeats=1)
    report = suite.run(settings, ["shm"], ["stale", "dying", "bandwidth"], print)
    assert not report["ok"]
    assert [result["row"] for result in report["results"]] == ["dying", "bandwidth"]
    wrong, dead = (error["error"] for error in report["errors"])
    assert "wrong bytes" in wrong
    assert "sender process ended" in dead


@pytest.mark.slow
def test_listen_serves_only_a_caller_with_the_key():
    with subprocess.Popen([*KVFERRY, "bench", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[2].rstrip(";")
            refused = kvferry("bench", "--connect", address, KVFERRY_KEY="another")
            assert refused.returncode == 1
            assert "another key" in refused.stderr
            (result,) = measured("--connect", address, "--model", "gpt-oss", "--case", "tp2-tp1-hnd", *QUICK)
            assert result["detail"]["mib"] * 2**20 == load_geometry("gpt-oss").nbytes(64)
            assert (result["backend"], result["detail"]["ceiling"]) == ("tcp", "socket")
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--row", "speed"], "no row 'speed'"),
        (["--row", "matmul"], "needs --device cuda"),
        (["--backend", "pigeon"], "pigeon"),
        (["--row", "planning", "--backend", "tcp"], "no effect on planning"),
        (["--direct", "--backend", "tcp"], "settings of the nixl backend"),
        (["--direct", "--row", "planning"], "no effect on planning"),
        (["--connect", "nowhere"], "HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--size-mb", "1"], "no other option"),
        (["--listen", "127.0.0.1:0", "--model", "gpt-oss"], "no other option"),
        (["--model", "gpt-oss", "--row", "bandwidth", "--row", "latency"], "the row latency needs its own model"),
        (["--model", ""], "cannot find the model"),
        (["--case", "dsv4-8k", "--size-mb", "4"], "always has 8,192 tokens"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(flags, words):
    result = kvferry("bench", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize(("num_tokens", "is_kept"), [(None, True), (16, False)])
def test_a_case_of_fixed_length_leaves_no_buffers_to_the_later_rows(num_tokens, is_kept):
    pair = ProcessPair(Settings(cases={"case": replace(SAME, num_tokens=num_tokens)}, size_mb=2, repeats=1))
    try:
        list(speed.bandwidth(pair, "case"))
        assert any(pair.call_both(free_buffers)) == is_kept
    finally:
        pair.kill()
