import json
import re
import signal
import subprocess
from importlib.util import find_spec

import pytest

from kvferry.tools.sweep.store import Store
from tests.tools.sweep.support import (
    AWKWARD,
    KVFERRY,
    LOOPBACK,
    assert_resumes_at_64_tokens,
    kvferry,
    needs_nixl,
    rows,
    statuses,
    survivors,
    wait_until,
    watched,
    witnesses,
    write_config,
    write_quick_starter,
)

ONE_ROUND = {"rounds": 1}


def sweep(folder, **env):
    return kvferry(folder, "sweep", "--local", **env)


@pytest.mark.slow
def test_unlike_sides_pass_and_a_rerun_keeps_their_results(tmp_path):
    shape = {"parallel": {"ctx_pp": 2, "gen_tp": 2}, "kv_cache": {"gen_tokens_per_block": 12, "gen_layout": "NHD"}}
    write_config(tmp_path, ["SHM"], [1, 50], **shape)
    done = sweep(tmp_path)
    assert done.returncode == 0, done.stdout
    assert "[2/2] SHM/kvferry, plain, 50 tokens: PASS" in done.stdout
    row = rows(tmp_path / "out")["SHM", "plain"]
    assert (row["selected_transport"], row["num_gpus"], row["num_samples"], row["memory"]) == ("shm", 2, 6, "host")
    assert {sample.nbytes for sample in Store(tmp_path / "out").cells()["plain", "shm", 50].samples} == {
        50 * 2 * 2 * 16 * 2
    }
    again = sweep(tmp_path)
    assert again.returncode == 0
    assert "Starting" not in again.stdout
    journal = (tmp_path / "out/cells.jsonl").read_bytes()
    write_config(tmp_path, ["SHM"], [1, 50])
    other = sweep(tmp_path)
    assert other.returncode == 2
    assert "context differs" in other.stderr
    assert (tmp_path / "out/cells.jsonl").read_bytes() == journal


@pytest.mark.slow
def test_each_set_has_its_own_processes_and_variables(tmp_path):
    write_config(
        tmp_path, lengths=[8], sets={"a": watched(tmp_path, A=AWKWARD), "b": watched(tmp_path, B="on")}, run=ONE_ROUND
    )
    assert sweep(tmp_path, A="stale", B="stale", UCX_TLS="stale").returncode == 0
    seen = [
        (env.get("A"), env.get("B"), env.get("UCX_TLS"), env["UCX_PROTO_INFO"]) for env in witnesses(tmp_path).values()
    ]
    assert sorted(seen, key=str) == sorted([(AWKWARD, None, None, "y"), (None, "on", None, "y")] * 2, key=str)
    assert not (tmp_path / "PWNED").exists()


@pytest.mark.slow
def test_each_round_has_new_processes_and_the_rounds_share_the_requests(tmp_path):
    sets = {name: watched(tmp_path) for name in "ab"}
    write_config(tmp_path, lengths=[8], sets=sets, run={"rounds": 2})
    done = sweep(tmp_path)
    assert re.findall(r"Starting \S+ (\w)", done.stdout) == ["a", "b", "b", "a"]
    assert len(witnesses(tmp_path)) == 8
    assert [(row["num_samples"], row["num_rounds"]) for row in rows(tmp_path / "out").values()] == [(3, 2), (3, 2)]


@pytest.mark.slow
@needs_nixl
def test_a_plugin_reaches_nixl_from_a_combination_and_from_a_sets_variable(tmp_path):
    matrix = {"combinations": [{"backend": "NIXL"}, {"backend": "NIXL", "nixl_plugin": "pigeon"}]}
    sets = {"a": {"TRTLLM_NIXL_KVCACHE_BACKEND": "OWL"}}
    write_config(tmp_path, lengths=[8], sets=sets, test_matrix=matrix)
    assert sweep(tmp_path, **LOOPBACK).returncode == 1
    results = rows(tmp_path / "out")
    assert "no plugin 'OWL'" in results["NIXL", "a"]["error_detail"]
    assert "no plugin 'PIGEON'" in results["NIXL:PIGEON", "a"]["error_detail"]


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("flip generation 0 16 3", "MISMATCH", "generation rank 0, in request 3: "),
        ("short context 0 16", "TRANSFER_ERROR", "MissingDataError"),
        ("crash context 0 16", "TRANSFER_ERROR", "the adapter fell out"),
        ("freeze generation 0 16", "TIMEOUT", "warm-up 1; no answer from context rank 0, generation rank 0"),
    ],
)
@pytest.mark.slow
def test_a_fault_at_the_shortest_length_fails_the_sweep_and_spares_the_next_cell(tmp_path, fault, status, said):
    write_config(
        tmp_path, sets={"a": watched(tmp_path, fault)}, run={"timeout_per_cell_s": 3 if status == "TIMEOUT" else 60}
    )
    assert sweep(tmp_path).returncode == 1
    row = rows(tmp_path / "out")["TCP", "a"]
    assert row["status"] == status
    assert statuses(row) == [status, "PASS"]
    assert said in row["error_detail"]
    assert len(witnesses(tmp_path)) == 4
    assert survivors(tmp_path) == []
    assert json.loads((tmp_path / "out/results.best.json").read_text())["best_per_combination"] == []
    if status == "MISMATCH":
        again = sweep(tmp_path)
        assert again.returncode == 1
        assert "Starting" not in again.stdout


@pytest.mark.slow
def test_the_worst_rank_counts(tmp_path):
    fault = "raise generation 0 16,flip generation 1 16"
    write_config(tmp_path, lengths=[16], sets={"a": watched(tmp_path, fault)}, parallel={"gen_tp": 2})
    assert sweep(tmp_path).returncode == 1
    assert rows(tmp_path / "out")["TCP", "a"]["status"] == "MISMATCH"
    assert any("on fire" in log.read_text() for log in (tmp_path / "out/logs").glob("*generation_rank0.log"))


@pytest.mark.slow
def test_a_backend_that_cannot_start_fails_every_length_in_one_launch(tmp_path):
    write_config(tmp_path, ["CUDA_IPC"], hardware={"memory": "auto"})
    done = sweep(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert done.stdout.count("Starting") == 1
    assert statuses(rows(tmp_path / "out")["CUDA_IPC", "plain"]) == ["TRANSFER_ERROR"] * 2


@pytest.mark.slow
def test_the_rounds_of_a_cell_share_its_time_limit(tmp_path):
    write_config(tmp_path, lengths=[16], run={"rounds": 3})
    assert sweep(tmp_path).returncode == 0
    journal = tmp_path / "out/cells.jsonl"
    first_round = json.loads(journal.read_text().splitlines()[0])
    assert first_round["data"]["timed_s"] > 0
    first_round["data"]["timed_s"] = 60
    journal.write_text(json.dumps(first_round))
    assert "TIMEOUT run.timeout_per_cell_s (60 s) passed" in sweep(tmp_path).stdout


@pytest.mark.slow
def test_max_sweep_s_ends_a_set(tmp_path):
    sets = {"a": watched(tmp_path, "freeze context 0 16")}
    write_config(tmp_path, sets=sets, run={"timeout_per_cell_s": 1.95, "max_sweep_s": 2})
    assert sweep(tmp_path).returncode == 1
    row = rows(tmp_path / "out")["TCP", "a"]
    assert statuses(row) == ["TIMEOUT", "NO_DATA"]
    assert row["error_detail"].count("run.max_sweep_s (2 s)") == 2
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_ended_sweep_leaves_no_process_and_resumes(tmp_path, number):
    write_config(tmp_path, sets={"a": watched(tmp_path)})
    argv = ["env", "FAULT=freeze context 0 64", *KVFERRY, "sweep", "--local"]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until((tmp_path / "witness/frozen").exists)
            assert "16 tokens: PASS" in process.stdout.readline() + process.stdout.readline()
        finally:
            process.send_signal(number)
        process.communicate()
    if number == signal.SIGKILL:
        wait_until(lambda: not survivors(tmp_path), 10)
        return
    assert process.returncode == 130
    assert survivors(tmp_path) == []
    assert statuses(rows(tmp_path / "out")["TCP", "a"]) == ["PASS", "NO_DATA"]
    done = sweep(tmp_path)
    assert_resumes_at_64_tokens(done)


@pytest.mark.slow
@pytest.mark.timeout(600)
@needs_nixl
def test_the_starter_config_tells_real_transports_apart(tmp_path):
    write_quick_starter(tmp_path)
    done = sweep(tmp_path, CUDA_VISIBLE_DEVICES="", **LOOPBACK)
    assert done.returncode == 0, done.stdout
    results = rows(tmp_path / "sweep-results")
    assert results["NIXL", "all"]["selected_transport"] == "cma"
    assert results["NIXL", "tcp"]["selected_transport"].startswith("tcp")
    assert "TCP fallback" in results["NIXL", "tcp"]["flags"]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ucxx"), reason="needs UCXX")
def test_ucxx_reports_each_sets_transport(tmp_path):
    write_config(tmp_path, ["UCX"], [1024], {"all": {"UCX_TLS": "all"}, "tcp": {"UCX_TLS": "tcp"}}, run=ONE_ROUND)
    done = sweep(tmp_path, **LOOPBACK)
    assert done.returncode == 0, done.stdout
    assert [row["selected_transport"] for row in rows(tmp_path / "out").values()] == ["cma", "tcp"]


@pytest.mark.gpu
def test_pools_in_gpu_memory_move_over_cuda_ipc(tmp_path):
    write_config(
        tmp_path, ["CUDA_IPC"], hardware={"memory": "gpu"}, parallel={"gen_tp": 2}, kv_cache={"gen_layout": "NHD"}
    )
    done = sweep(tmp_path)
    assert done.returncode == 0, done.stdout
    row = rows(tmp_path / "out")["CUDA_IPC", "plain"]
    assert (row["memory"], row["selected_transport"], row["num_samples"]) == ("cuda", "cuda_ipc", 6)


@pytest.mark.slow
def test_a_rerun_may_correct_or_drop_what_never_ran(tmp_path):
    broken = {"PYTHONHOME": str(tmp_path / "nowhere")}
    write_config(tmp_path, lengths=[16], run=ONE_ROUND, sets={"typo": broken}, kv_cache={"num_layers": 3})
    assert kvferry(tmp_path, "sweep", "--local").returncode == 1
    write_config(tmp_path, lengths=[16], run=ONE_ROUND, sets={"good": {}, "typo": broken, "hopeless": broken})
    assert kvferry(tmp_path, "sweep", "--local").returncode == 1
    write_config(tmp_path, lengths=[16], run=ONE_ROUND, sets={"good": {}, "typo": {}})
    done = kvferry(tmp_path, "sweep", "--local")
    assert done.returncode == 0
    assert "has 1 of 2 cells" in done.stdout
    assert {name: row["env"] for (_, name), row in rows(tmp_path / "out").items()} == {"good": {}, "typo": {}}
    write_config(tmp_path, lengths=[16], run=ONE_ROUND, sets={"good": {}})
    assert "set 'typo' is changed or gone" in kvferry(tmp_path, "sweep", "--local").stderr
