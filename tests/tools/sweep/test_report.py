import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvferry.errors import UsageError
from kvferry.tools.sweep.cell import Cell, Sample, worst
from kvferry.tools.sweep.config.load import load_sweep
from kvferry.tools.sweep.report.write import report
from kvferry.tools.sweep.store import Store
from tests.tools.sweep.support import AWKWARD, assert_resumes_at_64_tokens, kvferry, rows, statuses, write_config
from tests.tools.sweep.test_transport import HOST_READ, table

SETS = {"fast": {"UCX_TLS": "all", "ODD": AWKWARD}, "slow": {"UCX_TLS": "tcp", "UCX_RNDV_SCHEME": "get_zcopy"}}
ROWS = {"fast": "0..inf | zero-copy | rc_mlx5/mlx5_0:1", "slow": "0..inf | software emulation | tcp/eth0"}
RATES = {"fast": range(11, 21), "slow": [1] * 10}


def record(folder, rates=RATES, failures=None, sets=SETS, has_rounds=True):
    """A finished sweep of two ranks, in which rank 1 is twice as fast as rank 0. A round has one request."""
    loaded = load_sweep(write_config(folder, ["NIXL"], sets=sets), local=True)
    store = Store(loaded.root)
    with store.claim(loaded.plan):
        for (env_set, backend, length), kind in zip(loaded.plan.cells(), ["fast", "fast", "slow", "slow"], strict=True):
            (store.logs / f"{kind}.log").write_text(table(HOST_READ, ROWS[kind]))
            samples = [Sample(n, rank, 10**9, 1 / r / (rank + 1)) for n, r in enumerate(rates[kind]) for rank in (0, 1)]
            status, reason = (failures or {}).get((kind, length), ("PASS", ""))
            cell = Cell(env_set, backend, length, status, reason, tuple(samples), "nixl", "host", (f"{kind}.log",))
            store.append(replace(cell, rounds=tuple(range(len(rates[kind]))) if has_rounds else ()))
    return loaded.root


def best(root):
    return json.loads((root / "results.best.json").read_text())["best_per_combination"]


def test_a_setting_that_ucx_left_out_is_flagged(tmp_path, capsys):
    root = record(tmp_path)
    warnings = ["unused environment variable: UCX_TSL (maybe: UCX_TLS?)", "transport 'rc' is not available"]
    with (root / "logs" / "fast.log").open("a") as log:
        log.write(f"[1.5] [host:7:0] parser.c:1 UCX  WARN  {warnings[0]}\n" * 2)
        log.write(f"[1.5] [host:7:0] context.c:1 UCX  WARN  {warnings[1]}, please use one or more of: cma, tcp\n")
    assert report(root)
    assert best(root)[0]["flags"] == [f"UCX says: {warning}" for warning in warnings]
    assert warnings[0] in capsys.readouterr().out


def test_the_files_and_the_terminal_give_the_samples_figures(tmp_path, capsys):
    root = record(tmp_path)
    assert report(root)
    fast, slow = rows(root).values()
    expected = {
        "sweep": "fast",
        "env": SETS["fast"],
        "selected_transport": "rc_mlx5",
        "status": "PASS",
        "per_gpu_BW_GBps": 21,
        "p10_BW_GBps": 12,
        "p90_BW_GBps": 36,
        "aggregate_BW_GBps": 42,
        "num_gpus": 2,
        "num_samples": 20,
        "error_detail": "",
        "latency_ms": pytest.approx((1000 / 15 + 1000 / 16) / 2, rel=1e-4),
    }
    assert {key: fast[key] for key in expected} == expected
    assert [(rank["per_gpu_BW_GBps"], rank["p90_BW_GBps"]) for rank in fast["by_rank"]] == [(15.5, 19), (31, 38)]
    assert [cell["req_len"] for cell in fast["by_length"]] == [16, 64]
    assert (slow["selected_transport"], slow["flags"]) == ("tcp(sw-emul)", ["software emulation", "TCP fallback"])
    (winner,) = best(root)
    shared = ("per_gpu_BW_GBps", "aggregate_BW_GBps", "env", "selected_transport")
    assert (
        winner.items() >= {"combination": "NIXL/kvferry", "best_sweep": "fast", **{k: fast[k] for k in shared}}.items()
    )
    assert {json.loads((root / name).read_text())["req_len"] for name in ("results.json", "results.best.json")} == {64}
    shown = capsys.readouterr().out
    assert "Best: fast, 21.0 GB/s a rank at 64 tokens over rc_mlx5\n  UCX_TLS=all" in shown
    assert "slow: software emulation, TCP fallback" in shown
    assert re.search(r"GB/s +p10 +p90 .*\n.*\nfast +16 +PASS +21.0 +12.0 +36.0 ", shown)


@pytest.mark.parametrize(
    ("fast", "slow", "outcome", "words"),
    [
        ([10, 14, 11, 13, 7], [12, 9, 5, 11, 8], "tied", "its lead is within the noise"),
        ([10.2] * 5, [10] * 5, "tied", "its lead is too small to matter"),
        ([20], [10], "undecided", "too few of the same rounds"),
        ([12, 12.1, 11.9], [10, 10.1, 9.9], "undecided", "A verdict takes 4 shared rounds"),
        ([50, 51, 49], [10, 10.1, 9.9], "slower", "fast is 5.00x as fast as slow"),
        ([12, 24, 6, 12, 18], [10, 20, 5, 10, 15], "slower", "fast is 1.20x as fast as slow"),
    ],
)
def test_a_lead_counts_only_beyond_the_noise(tmp_path, capsys, fast, slow, outcome, words):
    root = record(tmp_path, {"fast": fast, "slow": slow})
    report(root)
    assert [other["outcome"] for other in best(root)[0]["compared_with"]] == [outcome]
    assert best(root)[0]["within_noise_of"] == ([] if outcome == "slower" else ["slow"])
    shown = capsys.readouterr().out
    assert words in shown
    assert ("Best: fast" in shown) == (outcome == "slower")


def test_results_without_rounds_get_their_figures_and_no_verdict(tmp_path, capsys):
    root = record(tmp_path, has_rounds=False)
    assert report(root)
    shown = capsys.readouterr().out
    assert "no verdict on its sets" in shown.splitlines()[0]
    assert "each set was launched only once" in shown
    assert "as fast as" not in shown
    assert best(root)[0]["best_sweep"] == "fast"


@pytest.mark.parametrize(
    ("nixl", "shm", "headline"),
    [
        ((20, 10), 5, "Use NIXL/kvferry with set a."),
        ((20, 20.1), 5, "Use NIXL/kvferry with set a or b: they tie."),
        ((10, 20), 19.9, "Use NIXL/kvferry with set b. SHM/kvferry would do as well."),
        ((20, 10), 50, "Use SHM/kvferry with set a or b: they tie."),
        ((20, 20.1, 20.2), 5, "Use NIXL/kvferry with any set that passed: they tie."),
    ],
)
def test_every_report_leads_with_one_recommendation_across_backends(tmp_path, capsys, nixl, shm, headline):
    sets = {name: {"UCX_TLS": name} for name in "abc"[: len(nixl)]}
    plan, root, _ = load_sweep(write_config(tmp_path, ["SHM", "NIXL"], [16], sets), local=True)
    with Store(root).claim(plan):
        for env_set, backend, length in plan.cells():
            rate = shm if backend == "shm" else nixl[plan.sets.index(env_set)]
            samples = tuple(Sample(n, 0, 10**9, 1 / rate) for n in range(6))
            Store(root).append(Cell(env_set, backend, length, "PASS", "", samples, backend, rounds=tuple(range(6))))
    report(root)
    assert capsys.readouterr().out.splitlines()[0] == headline
    assert re.search(r"</h1>\s*<div[^>]*><p[^>]*>(.*?)</p>", (root / "report.html").read_text())[1] == headline
    assert (root / "best.env").read_text().splitlines()[0] == f"# {headline}"
    for name in ("results.json", "results.best.json"):
        assert json.loads((root / name).read_text())["recommendation"]["text"] == headline


def test_a_combinations_plugin_is_its_transport_and_is_in_best_env(tmp_path):
    plan, root, _ = load_sweep(write_config(tmp_path, ["NIXL"], [16]), local=True, nixl_plugin="libfabric")
    with Store(root).claim(plan):
        Store(root).append(Cell(*plan.cells()[0], "PASS", "", (Sample(0, 0, 8, 1),), "nixl", nixl_plugin="LIBFABRIC"))
    report(root)
    row = rows(root)["NIXL:LIBFABRIC", "plain"]
    assert (row["selected_transport"], row["flags"]) == ("libfabric", [])
    assert "\nexport TRTLLM_NIXL_KVCACHE_BACKEND=LIBFABRIC\n" in (root / "best.env").read_text()


def test_statuses_are_ordered_from_pass_to_mismatch():
    order = ["PASS", "NO_DATA", "TRANSFER_ERROR", "TIMEOUT", "MISMATCH"]
    assert [worst(reversed(order[:count])) for count in range(6)] == ["NO_DATA", *order]


def test_a_short_lengths_failure_disqualifies_the_fastest_set(tmp_path):
    root = record(tmp_path, failures={("fast", 16): ("MISMATCH", "a wrong byte"), ("fast", 64): ("TIMEOUT", "stuck")})
    assert kvferry(tmp_path, "report", root).returncode == 1
    row = rows(root)["NIXL", "fast"]
    assert (row["status"], row["error_detail"]) == ("MISMATCH", "16 tokens: a wrong byte; 64 tokens: stuck")
    assert best(root)[0]["best_sweep"] == "slow"
    assert (root / "report.html").read_text().count('class="cross"') == 2


def test_best_env_can_be_sourced(tmp_path):
    root = record(tmp_path)
    report(root)
    script = 'UCX_RNDV_SCHEME=stale; . ./best.env; printenv UCX_TLS ODD; echo "${UCX_RNDV_SCHEME-unset}"'
    assert subprocess.check_output(["sh", "-c", script], cwd=root, text=True) == f"all\n{AWKWARD}\nunset\n"
    assert not (root / "PWNED").exists()


def test_no_set_wins_if_each_has_a_failure(tmp_path):
    root = record(tmp_path, failures=dict.fromkeys([("fast", 64), ("slow", 16)], ("TIMEOUT", "x")))
    assert not report(root)
    assert best(root) == []
    assert "export" not in (root / "best.env").read_text()


def test_the_page_stands_alone_and_names_stay_text(tmp_path, capsys):
    name = "[red]<script>alert(1)</script> $x"
    root = record(tmp_path, sets={name: {}, "b": {}}, failures={("fast", 16): ("TIMEOUT", name)})
    report(root)
    page = (root / "report.html").read_text()
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    assert "&lt;script&gt;alert(1)" in page
    assert name in capsys.readouterr().out


def test_damaged_and_missing_files_are_named(tmp_path, capsys):
    root = record(tmp_path)
    for name in ("cells.jsonl", "logs/fast.log"):
        (root / name).write_bytes((root / name).read_bytes()[:-20])
    (root / "logs/slow.log").unlink()
    assert not report(root)
    shown = capsys.readouterr().out
    for problem in ("cells.jsonl, line 4, is truncated", "logs/fast.log is truncated", "logs/slow.log is missing"):
        assert problem in shown
    assert [statuses(row) for row in rows(root).values()] == [["PASS", "PASS"], ["PASS", "NO_DATA"]]
    assert rows(root)["NIXL", "fast"]["flags"] == ["no UCX protocol table in the logs"]


def test_the_journal_goes_on_after_a_torn_line(tmp_path):
    store = Store(record(tmp_path))
    *_, last = store.cells().values()
    store.journal_path.write_bytes(store.journal_path.read_bytes()[:-20])
    store.append(last)
    assert len(store.cells()) == 4


@pytest.mark.parametrize("name", ["sweep.json", "cells.jsonl"])
@pytest.mark.parametrize("content", [None, b'{"format_version": 1, "data": 3}', b"\xff\x00["])
def test_either_file_is_enough_for_a_report(tmp_path, capsys, name, content):
    root = record(tmp_path)
    (root / name).unlink()
    if content:
        (root / name).write_bytes(content)
    assert not report(root)
    assert f"warning: {name}" in capsys.readouterr().out
    assert {row["status"] for row in rows(root).values()} == {"PASS" if name == "sweep.json" else "NO_DATA"}


def test_an_empty_directory_or_a_later_format_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"holds no sweep: sweep\.json is missing"):
        report(tmp_path / "nothing")
    (tmp_path / "sweep.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="format 2; this kvferry reads format 1"):
        report(tmp_path)


def test_ucx_variables_take_no_credit_for_a_backend_without_ucx(tmp_path):
    store = Store(record(tmp_path, sets={"fast": {"UCX_TLS": "all"}, "slow": {"UCX_TLS": "tcp"}}))
    for cell in store.cells().values():
        samples = tuple(Sample(n, 0, 10**9, 0.001 if cell.set.name == "slow" else 1.0) for n in range(5))
        store.append(Cell(cell.set, "shm", cell.length, "PASS", samples=samples, used="shm"))
    report(store.root)
    assert [(b["best_sweep"], b["within_noise_of"]) for b in best(store.root)] == [("fast", []), ("slow", ["fast"])]
    assert re.findall("(?m)^export.*", (store.root / "best.env").read_text()) == ["export UCX_TLS=all"]


def test_results_of_format_1_still_report_and_resume(tmp_path):
    root = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "out")
    assert report(root)
    assert rows(root)["TCP", "plain"]["num_samples"] == 3
    write_config(tmp_path)
    done = kvferry(tmp_path, "sweep", "--local")
    assert_resumes_at_64_tokens(done)
    assert [cell["num_samples"] for cell in rows(root)["TCP", "plain"]["by_length"]] == [3, 3]


def test_a_sweep_of_a_model_resumes_from_a_plan_that_has_only_the_keys_of_format_1(tmp_path):
    cache = dict.fromkeys(("num_layers", "num_kv_heads", "head_dim")) | {"model": "tinyllama"}
    plan, root, _ = load_sweep(write_config(tmp_path, kv_cache=cache), local=True)
    store = Store(root)
    with store.claim(plan):
        stored = json.loads(store.plan_path.read_text())
    workload = stored["data"]["workload"]
    keys = ("name", "layers", "groups", "architecture", "stand_in")
    workload["geometry"] = {key: workload["geometry"][key] for key in keys}
    store.plan_path.write_text(json.dumps(stored))
    assert plan.differences(store.plan()) == []
