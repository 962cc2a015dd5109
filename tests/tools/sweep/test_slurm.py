"""A real two-node Slurm, in a network namespace of its own."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.tools.sweep.support import (
    AWKWARD,
    KVFERRY,
    LOOPBACK,
    SHARED,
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

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
# pip reads PIP_NO_BUILD_ISOLATION=0 as "no isolation".
OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_COMPILE": "0"}


@pytest.fixture(scope="module")
def cluster():
    """The words that put a command on the cluster's login node."""
    tool = SHARED / "tools/slurm-loopback"
    if not tool.exists():
        pytest.skip("slurm-loopback is not beside this checkout")
    pipe = subprocess.PIPE
    argv = ["bash", tool, "sh", "-c", 'echo $$ "$SLURM_CONF"; exec cat']
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        if not (line := process.stdout.readline()):
            pytest.skip(f"cannot start Slurm: {process.stderr.read()}")
        pid, conf = line.split()
        yield ["nsenter", f"--net=/proc/{pid}/ns/net", "env", f"SLURM_CONF={conf}"]
        process.communicate()


def last_job(cluster, field):
    argv = [*cluster, "squeue", "--noheader", "--states=all", "--sort=i", f"--format={field}"]
    return subprocess.check_output(argv, text=True).splitlines()[-1]


def with_pyxis(folder, prefix="pyxis_"):
    """A PATH with stand-ins for a container runtime. A container is a folder under `folder`/enroot/NODE.

    The one for srun notes its arguments, makes the named container, and enters `folder`/image/NODE if that exists.
    """
    scripts = {
        "srun": f"""
echo "$@" >> {folder}/calls
for word; do case $word in --nodelist=*) node=${{word#*=}};; --container-name=*) name=${{word#*=}};; esac; done
for word; do shift; case $word in --container-*) ;; *) set -- "$@" "$word";; esac; done
[ -z "$name" ] || mkdir -p {folder}/enroot/$node/{prefix}$name
PATH={folder}/image/$node/bin:$PATH exec {shutil.which("srun")} "$@"
""",
        "enroot": f"""
cd "${{ENROOT_DATA_PATH:-{folder}/enroot/$SLURMD_NODENAME}}"
case "$1 $2" in "list ") ls -1;; "remove --force") sleep 0.3; rmdir "$3";; *) exit 2;; esac
""",
    }
    (folder / "tools").mkdir()
    for name, script in scripts.items():
        (folder / "tools" / name).write_text(f"#!/bin/sh{script}")
        (folder / "tools" / name).chmod(0o755)
    for node in ("n1", "n2"):
        (folder / "enroot" / node / "pyxis_other").mkdir(parents=True)
    return f"{folder}/tools:{Path(sys.executable).parent}:{os.environ['PATH']}"


def containers(folder):
    return sorted(str(path.relative_to(folder / "enroot")) for path in folder.glob("enroot/*/*"))


def test_each_role_runs_on_its_own_node_and_awkward_text_stays_text(tmp_path, cluster):
    root = tmp_path / AWKWARD.replace("\\", "")
    write_config(
        tmp_path,
        sets={"a": watched(tmp_path, ODD=AWKWARD)},
        parallel={"ctx_tp": 2, "gen_pp": 2},
        slurm={"job_name": AWKWARD, "partition": "p", "extra_sbatch": ["--exclusive --comment 'two words'"]},
    )
    done = kvferry(tmp_path, "sweep", "--work-dir", root, before=cluster)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[2/2] TCP/kvferry, a, 64 tokens: PASS" in done.stdout
    assert last_job(cluster, "%T|%k|%j") == f"COMPLETED|two words|{AWKWARD}"
    assert rows(root)["TCP", "a"]["num_samples"] == 6
    seen = sorted((e["ROLE"], e["SLURMD_NODENAME"], e["SLURM_PROCID"], e["ODD"]) for e in witnesses(tmp_path).values())
    assert seen == [(role, node, n, AWKWARD) for role, node in (("context", "n1"), ("generation", "n2")) for n in "01"]
    assert not list(tmp_path.rglob("PWNED"))


def test_faults_fail_the_job_and_leave_nothing_running(tmp_path, cluster):
    fault = "flip generation 0 8,freeze context 0 16,crash generation 0 24"
    write_config(tmp_path, lengths=[8, 16, 24, 32], sets={"a": watched(tmp_path, fault)}, run={"timeout_per_cell_s": 5})
    done = kvferry(tmp_path, "sweep", before=cluster)
    assert done.returncode == 1
    assert last_job(cluster, "%T") == "FAILED"
    assert survivors(tmp_path) == []
    assert statuses(rows(tmp_path / "out")["TCP", "a"]) == ["MISMATCH", "TIMEOUT", "TRANSFER_ERROR", "PASS"]


def test_ctrl_c_cancels_the_job_and_a_rerun_resumes(tmp_path, cluster):
    write_config(tmp_path, sets={"a": watched(tmp_path)})
    argv = [*cluster, "FAULT=freeze generation 0 64", *KVFERRY, "sweep"]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            wait_until((tmp_path / "witness/frozen").exists)
        finally:
            process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert last_job(cluster, "%T") == "CANCELLED"
    assert survivors(tmp_path) == []
    assert statuses(rows(tmp_path / "out")["TCP", "a"]) == ["PASS", "NO_DATA"]
    done = kvferry(tmp_path, "sweep", before=cluster)
    assert_resumes_at_64_tokens(done)


def test_a_refused_job_shows_slurms_reason(tmp_path, cluster):
    write_config(tmp_path, slurm={"partition": "nowhere"})
    done = kvferry(tmp_path, "sweep", before=cluster)
    assert done.returncode == 1
    assert "invalid partition" in done.stderr


def checkout_with_a_built_core(repo):
    """A checkout whose wheel takes the extension that is already compiled, since compiling it takes a minute."""
    checkout = Path(__file__).resolve().parents[3]
    shutil.copytree(checkout / "src/kvferry", repo / "src/kvferry", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(checkout / name, repo)
    (repo / "MANIFEST.in").write_text("recursive-include src *.so\n")
    return repo


def test_a_wheel_is_built_once_and_installed_on_each_node_and_in_containers(tmp_path, cluster):
    repo = checkout_with_a_built_core(tmp_path / "repo")
    write_config(tmp_path, lengths=[8], sets={"a": watched(tmp_path)}, environment={"kvferry_repo": str(repo)})
    done = kvferry(tmp_path, "sweep", before=cluster, **OFFLINE_PIP)
    assert done.returncode == 0, done.stdout
    (wheel,) = (tmp_path / "out").glob("job-*/*.whl")
    for env in witnesses(tmp_path).values():
        first = Path(env["PYTHONPATH"].split(":")[0])
        assert first == wheel.with_name(env["ROLE"])
        assert (first / "kvferry/tools/sweep/launch/rank.py").exists()

    image = tmp_path / "image"
    for node in ("n1", "n2"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", image / node], check=True)
        (packages,) = (image / node).glob("lib/*/site-packages")
        (packages / "base.pth").write_text(sysconfig.get_path("purelib"))
    environment = {"container_image": "my.sqsh", "container_mount": "/a:/b", "kvferry_wheel_path": str(wheel)}
    write_config(tmp_path, lengths=[8], environment=environment)
    done = kvferry(tmp_path, "sweep", "--work-dir", "boxed", before=cluster, PATH=with_pyxis(tmp_path), **OFFLINE_PIP)
    assert done.returncode == 0, done.stdout
    assert f"kvferry is in {packages}/kvferry" in next((tmp_path / "boxed/logs").glob("job-*.log")).read_text()
    calls = [call for call in (tmp_path / "calls").read_text().splitlines() if "enroot" not in call]
    assert len(calls) == 6
    for call in calls:
        assert "--container-image=my.sqsh" in call
        assert f"--container-mounts=/a:/b,{wheel}:{wheel}" in call
    assert containers(tmp_path) == ["n1/pyxis_other", "n2/pyxis_other"]


def test_a_job_that_fails_while_it_prepares_removes_its_containers(tmp_path, cluster):
    wheel = tmp_path / "kvferry.whl"
    wheel.touch()
    write_config(tmp_path, environment={"container_image": "my.sqsh", "kvferry_wheel_path": str(wheel)})
    path = with_pyxis(tmp_path, prefix="pyxis_${SLURM_JOB_ID}_")
    done = kvferry(tmp_path, "sweep", before=cluster, PATH=path, ENROOT_DATA_PATH=str(tmp_path), **OFFLINE_PIP)
    assert "installing the wheel on each node failed" in done.stdout
    assert containers(tmp_path) == ["n1/pyxis_other", "n2/pyxis_other"]


def test_a_job_that_is_cancelled_removes_its_containers(tmp_path, cluster):
    sets = {"a": watched(tmp_path, "freeze generation 0 16")}
    write_config(tmp_path, sets=sets, environment={"container_image": "my.sqsh"})
    argv = [*cluster, f"PATH={with_pyxis(tmp_path)}", *KVFERRY, "sweep"]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until((tmp_path / "witness/frozen").exists)
            assert len(containers(tmp_path)) == 4
        finally:
            subprocess.run([*cluster, "scancel", last_job(cluster, "%i")], check=True)
        shown, _ = process.communicate()
    assert containers(tmp_path) == ["n1/pyxis_other", "n2/pyxis_other"]
    assert "may be left" not in shown


def test_a_container_that_cannot_be_removed_is_named_and_fails_nothing(tmp_path, cluster):
    write_config(tmp_path, lengths=[8], environment={"container_image": "my.sqsh"})
    path = with_pyxis(tmp_path)
    (tmp_path / "tools/enroot").write_text("#!/bin/sh\nexit 1\n")
    done = kvferry(tmp_path, "sweep", before=cluster, PATH=path)
    assert done.returncode == 0, done.stdout
    assert f"the container kvferry-{last_job(cluster, '%i')}-generation may be left on n2" in done.stdout


@needs_nixl
def test_the_starter_config_runs_as_a_job(tmp_path, cluster):
    write_quick_starter(tmp_path)
    done = kvferry(tmp_path, "sweep", before=cluster, CUDA_VISIBLE_DEVICES="", **LOOPBACK)
    assert done.returncode == 0, done.stdout
    results = rows(tmp_path / "sweep-results")
    assert [results["NIXL", name]["selected_transport"][:3] for name in ("all", "tcp")] == ["cma", "tcp"]
