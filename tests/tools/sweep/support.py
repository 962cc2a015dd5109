import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

SHARED = Path(__file__).resolve().parents[4] / "shared"
FAULTS = str(Path(__file__).with_name("faults"))
KVFERRY = [sys.executable, "-m", "kvferry"]
AWKWARD = """a b 'c' "d" $(touch PWNED) `touch PWNED` $HOME; #e \\f <&> %j"""
needs_nixl = pytest.mark.skipif(not (find_spec("nixl_cu12") or find_spec("nixl_cu13")), reason="needs NIXL")
LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_MODULES": "^ib"}


def write_config(folder, backends=("TCP",), lengths=(16, 64), sets=None, **sections):
    """A small config. A section given here is merged over the default, and None removes it."""
    document = {
        "slurm": {"job_time": "00:10:00"},
        "environment": {"work_dir": str(folder / "out")},
        "hardware": {"memory": "host"},
        "test_matrix": {
            "combinations": [{"backend": backend} for backend in backends],
            "request_lengths": list(lengths),
            "num_requests_per_length": 3,
            "warmup_requests": 1,
        },
        "kv_cache": {"num_layers": 2, "num_kv_heads": 2, "head_dim": 16, "tokens_per_block": 8},
        "parallel": {"ctx_tp": 1},
        "ucx_env_sweep": [{"name": name, "env": env} for name, env in (sets or {"plain": {}}).items()],
    }
    for name, keys in sections.items():
        document[name] = document.get(name, {}) | keys if isinstance(keys, dict) else keys
    path = folder / "sweep.yaml"
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    return path


def write_quick_starter(folder):
    """The config of `--init`, with one timed request a cell, and so one round."""
    assert kvferry(folder, "sweep", "--init").returncode == 0
    path = folder / "sweep.yaml"
    document = yaml.safe_load(path.read_text())
    document["test_matrix"] |= {"num_requests_per_length": 1, "warmup_requests": 0}
    path.write_text(yaml.safe_dump(document, sort_keys=False))


def watched(folder, fault=None, **more):
    """An environment set whose ranks leave a trace in `folder`, and suffer `fault` or else the inherited FAULT."""
    (folder / "witness").mkdir(exist_ok=True)
    env = {"PYTHONPATH": FAULTS, "WITNESS": str(folder / "witness"), **more}
    return env | {"FAULT": fault} if fault else env


def assert_resumes_at_64_tokens(done):
    assert done.returncode == 0, done.stdout
    assert "16 tokens: PASS" not in done.stdout
    assert "64 tokens: PASS" in done.stdout


def witnesses(folder):
    return {int(path.stem): json.loads(path.read_text()) for path in (folder / "witness").glob("*.json")}


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def survivors(folder):
    return [pid for pid in witnesses(folder) if alive(pid)]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kvferry(folder, *args, before=(), **env):
    done = subprocess.run(
        [*before, *KVFERRY, *map(str, args)], cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def rows(root):
    """results.json by (backend, set)."""
    results = json.loads((root / "results.json").read_text())
    return {(c["combination"].split("/")[0], s["sweep"]): s for c in results["by_combination"] for s in c["sweeps"]}


def statuses(row):
    return [cell["status"] for cell in row["by_length"]]
