import shlex
import subprocess

import pytest

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.sweep.config import starter
from kvferry.tools.sweep.config.load import load_sweep
from kvferry.tools.sweep.launch import submit
from kvferry.tools.sweep.launch.slurm import SlurmLauncher, batch_script
from kvferry.tools.sweep.run import dry_run
from kvferry.tools.sweep.store import Store
from tests.tools.sweep.support import AWKWARD, SHARED, kvferry, write_config


def problems(path, local=False):
    with pytest.raises(UsageError) as raised:
        load_sweep(path, local)
    return dict(line.strip().split(": ", 1) for line in str(raised.value).splitlines()[1:])


def test_tensorrt_llms_own_config_needs_only_its_placeholders_filled(tmp_path):
    path = SHARED / "data/trtllm-configs/harness_config.yaml"
    if not path.exists():
        pytest.skip("TensorRT-LLM's config is not beside this checkout")
    in_use = {"slurm.partition", "slurm.account"}
    assert problems(path).keys() == in_use | {
        f"environment.{k}" for k in ("container_image", "container_mount", "work_dir")
    }
    loaded = load_sweep(path, local=True, work_dir=tmp_path)
    assert loaded.plan.backends == ("ucx", "nixl")
    assert loaded.plan.lengths == (100, 1000, 8000)
    assert len(loaded.plan.sets) == 4
    assert loaded.plan.workload.geometry.nbytes(1) == 32 * 2 * 8 * 128 * 2
    told = "\n".join(loaded.notices)
    for word in (
        "CPP",
        "cache_manager_versions",
        "trtllm_repo",
        "trtllm_wheel_path",
        "cuda_architectures",
        "build_wheel",
    ):
        assert told.count(word) == 1


def test_every_problem_is_listed_at_once(tmp_path):
    write_config(
        tmp_path,
        backends=["MPI"],
        lengths=[16, "many", 4096],
        sets={"a": {"NOT A NAME": "1", "UCX_TLS": "<transports>"}},
        slurm={"partition": "<partition>", "job_time": "0:10", "extra_sbatch": ["--comment='open", "--output=x"]},
        environment={"container_image": "image", "container_mount": "<container_mount>"},
        hardware={"gpus_per_node": 2},
        kv_cache={"head_dim": [1], "max_tokens_in_buffer": 100, "dtyp": "HALF"},
        parallel={"ctx_tp": 3, "gen_pp": 4},
        run={"timeout_per_cell_s": 60, "max_sweep_s": 30},
    )
    done = kvferry(tmp_path, "sweep")
    assert done.returncode == 2
    assert {line.strip().split(": ")[0] for line in done.stderr.splitlines()[1:]} == {
        *("slurm.partition", "slurm.job_time", "slurm.extra_sbatch[0]", "slurm.extra_sbatch[1]"),
        *("environment.container_mount", "kv_cache.head_dim", "kv_cache.dtyp", "run.max_sweep_s"),
        *("test_matrix.combinations[0].backend", "test_matrix.request_lengths[1]", "test_matrix.request_lengths"),
        *("parallel.ctx_tp", "parallel.ctx_tp x ctx_pp", "parallel.gen_pp", "parallel.gen_tp x gen_pp"),
        *("ucx_env_sweep[0].env", "ucx_env_sweep[0].env.UCX_TLS"),
    }
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("section", ["slurm", "environment", "test_matrix", "kv_cache", "parallel", "ucx_env_sweep"])
@pytest.mark.parametrize(("value", "said"), [(None, "is missing"), ("text", "must be a")])
def test_a_missing_or_misshapen_section_gives_one_error(tmp_path, section, value, said):
    ((key, text),) = problems(write_config(tmp_path, **{section: value})).items()
    assert key == section
    assert text.startswith(said)


@pytest.mark.parametrize(
    ("changes", "key", "said"),
    [
        ({"lengths": [10**11]}, "test_matrix.request_lengths", "this host has"),
        ({"lengths": []}, "test_matrix.request_lengths", "empty"),
        ({"backends": []}, "test_matrix.combinations", "empty"),
        ({"backends": ["CUDA_IPC"]}, "test_matrix.combinations", "needs GPU memory"),
        ({"ucx_env_sweep": []}, "ucx_env_sweep", "empty"),
        ({"ucx_env_sweep": [{"name": "a"}, {"name": "a"}]}, "ucx_env_sweep[1].name", "no other set"),
        ({"sets": {"a": {"X": "two\nlines"}}}, "ucx_env_sweep[0].env.X", "one line"),
        ({"sets": {"a": {"KVFERRY_KEY": "k"}}}, "ucx_env_sweep[0].env.KVFERRY_KEY", "makes a key"),
        ({"kv_cache": {"model": "tinyllama"}}, "kv_cache.num_layers", "contradicts"),
        ({"kv_cache": {"model": "tinylama"}}, "kv_cache.model", "Did you mean the preset tinyllama"),
        ({"environment": {"work_dir": "<dir>"}}, "environment.work_dir", "--work-dir"),
    ],
)
def test_a_bad_value_is_named_by_its_key(tmp_path, changes, key, said):
    assert said in problems(write_config(tmp_path, **changes), local=True)[key]


@pytest.mark.parametrize(
    ("environment", "key"),
    [
        ({"kvferry_repo": "/nowhere"}, "kvferry_repo"),
        ({"kvferry_wheel_path": "/nowhere.whl"}, "kvferry_wheel_path"),
        ({"kvferry_repo": ".", "kvferry_wheel_path": "x.whl"}, "kvferry_repo"),
        ({"kvferry_repo": ".", "build_wheel": False}, "build_wheel"),
        ({"container_image": "i", "container_mount": "/a:,/b"}, "container_mount"),
    ],
)
def test_a_bad_environment_gives_one_error(tmp_path, environment, key):
    assert list(problems(write_config(tmp_path, environment=environment))) == [f"environment.{key}"]


@pytest.mark.parametrize(
    ("text", "seconds"), [("2", 120), ("2:03", 123), ("1:02:03", 3723), ("1-2", 93600), ("1-0:1", 86460)]
)
def test_every_form_of_slurm_time_is_understood(tmp_path, text, seconds):
    path = write_config(tmp_path, slurm={"job_time": text}, run={"max_sweep_s": 10**6})
    assert problems(path)["slurm.job_time"].startswith(f"is {seconds} s,")


def test_local_needs_no_cluster_and_sides_may_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = dict.fromkeys(("num_layers", "num_kv_heads", "head_dim")) | {"model": "llama-3.1-8b", "dtype": "FP8"}
    cache |= {"gen_tokens_per_block": 64, "ctx_layout": "NHD"}
    path = write_config(tmp_path, slurm=None, environment=None, kv_cache=cache, parallel={"ctx_pp": 3, "gen_tp": 16})
    loaded = load_sweep(path, local=True)
    work = loaded.plan.workload
    assert [(s.tp, s.pp, s.block, s.layout) for s in (work.context, work.generation)] == [
        (1, 3, 8, "NHD"),
        (16, 1, 64, "HND"),
    ]
    assert work.geometry.nbytes(1) == 32 * 2 * 8 * 128
    assert loaded.root == tmp_path / "sweep-results"


def test_the_script_keeps_values_as_text(tmp_path):
    root = tmp_path / AWKWARD.replace("\\", "")
    python = tmp_path / "py $(touch PWNED) 'thon"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@" > arguments\n')
    python.chmod(0o755)
    path = write_config(
        tmp_path,
        sets={AWKWARD: {"ODD": AWKWARD}, "other": {"UCX_TLS": "tcp"}},
        slurm={
            "extra_sbatch": ["--mem 4G", "#SBATCH --exclusive -q high", "--comment=two words"],
            "extra_args": "-C a&b",
        },
        environment={"python": str(python), "work_dir": str(root), "container_image": AWKWARD},
    )
    loaded = load_sweep(path, local=False)
    lines = "\n".join(dry_run(loaded.plan, loaded.root)).splitlines()
    for directive in ("--nodes=2", "--mem 4G", "--exclusive -q high", '"--comment=two words"', '-C "a&b"'):
        assert f"#SBATCH {directive}" in lines
    subprocess.run(["sh", "-c", "\n".join(lines)], cwd=tmp_path, check=True)
    assert (tmp_path / "arguments").read_text().splitlines()[-1] == str(root)
    assert not (tmp_path / "PWNED").exists()
    assert not root.exists()
    context, generation, *_ = (shlex.split(line[1:]) for line in lines if "--label" in line)
    assert {"--nodelist=CONTEXT_NODE", f"--container-image={AWKWARD}", f"ODD={AWKWARD}", "UCX_TLS"} <= {*context}
    assert {"--nodelist=GENERATION_NODE", "generation"} <= {*generation}


@pytest.mark.parametrize("has_nixl", [False, True])
def test_init_is_valid_here_and_for_slurm(tmp_path, monkeypatch, has_nixl):
    monkeypatch.setattr(starter, "find_spec", lambda name: has_nixl)
    path = tmp_path / "sweep.yaml"
    assert bool(starter.write_starter(path)) != has_nixl
    for local in (True, False):
        assert ("nixl" in load_sweep(path, local).plan.backends) == has_nixl
    with pytest.raises(UsageError, match="exists already"):
        starter.write_starter(path)


def test_a_second_sweep_in_one_directory_is_refused(tmp_path):
    loaded = load_sweep(write_config(tmp_path), local=True)
    with Store(loaded.root).claim(loaded.plan):
        done = kvferry(tmp_path, "sweep", "--local")
    assert done.returncode == 2
    assert "another sweep is running" in done.stderr


@pytest.mark.parametrize(
    ("slurm", "memory", "asks"),
    [
        ({}, "auto", False),
        ({}, "gpu", True),
        ({"partition": "big"}, "auto", True),
        ({"extra_sbatch": ["-p big"]}, "auto", True),
        ({"partition": "big"}, "host", False),
        ({"partition": "big", "extra_sbatch": ["--gres=gpu:h100:2"]}, "gpu", False),
    ],
)
def test_gpus_are_asked_for_where_slurm_hands_them_out(tmp_path, monkeypatch, slurm, memory, asks):
    def sinfo(*argv):
        return "gpu:8\n" if "--partition=big" in argv else "big gpu:8\ncpu* (null)\ngpus (null)\n"

    monkeypatch.setattr(submit, "slurm", sinfo)
    loaded = load_sweep(write_config(tmp_path, slurm=slurm, hardware={"memory": memory}, parallel={"gen_tp": 2}), False)
    plan = loaded.plan
    script = batch_script(plan, plan.cluster, loaded.root, submit.needs_gpus(plan, plan.cluster))
    assert ("#SBATCH --gpus-per-node=2" in script) == asks


def test_slurm_is_not_asked_about_gpus_that_the_config_names(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    config = write_config(tmp_path, slurm={"extra_sbatch": ["--gres=gpu:1"]}, hardware={"memory": "auto"})
    plan = load_sweep(config, False).plan
    assert submit.needs_gpus(plan, plan.cluster)


def test_a_build_that_leaves_no_wheel_is_named(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    plan = load_sweep(write_config(tmp_path, environment={"kvferry_repo": str(tmp_path)}), False).plan
    launcher = SlurmLauncher(plan, plan.cluster, tmp_path, "1", {"context": "n1", "generation": "n2"})
    with pytest.raises(KVFerryError, match="left no kvferry wheel"):
        list(launcher.preparations())


def test_a_serving_file_is_sent_to_check(tmp_path):
    (tmp_path / "disagg.yaml").write_text("model: m\ngeneration_servers: {}\n")
    with pytest.raises(UsageError, match="for `kvferry check`"):
        load_sweep(tmp_path / "disagg.yaml", local=True)


def test_rounds_that_outnumber_the_requests_are_refused_and_too_few_get_a_notice(tmp_path):
    with pytest.raises(UsageError, match=r"run\.rounds: 4 rounds need a request each"):
        load_sweep(write_config(tmp_path, run={"rounds": 4}), local=True)
    plan, _, notices = load_sweep(write_config(tmp_path, ["TCP", "SHM"]), local=True)
    assert plan.rounds == 3
    assert "num_requests_per_length is 3, but it takes 4 rounds to tell a tie from a lead in this sweep" in notices
