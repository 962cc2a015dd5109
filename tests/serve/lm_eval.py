"""lm-evaluation-harness on two small tasks of our own, against any server of /v1/completions."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.serve.prompts import NAMES, THINGS, varied_prompts

LM_EVAL = os.environ.get("KVFERRY_LM_EVAL") or shutil.which("lm_eval")
needs_lm_eval = pytest.mark.skipif(
    not LM_EVAL, reason="needs lm-evaluation-harness: put `lm_eval` on PATH, or its path in KVFERRY_LM_EVAL"
)
NUM_DOCUMENTS = 4
_TASKS = {
    "ferry_choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "ferry_continue": {
        "output_type": "generate_until",
        "doc_to_text": "opening",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


_PROGRAM = """
import json, sys
import lm_eval
from lm_eval.tasks import TaskManager

folder, tasks, *servers = map(json.loads, sys.argv[1:])
manager = TaskManager(include_path=folder, include_defaults=False)
for number, settings in enumerate(servers):
    run = lm_eval.simple_evaluate("local-completions", settings, tasks, batch_size=3, task_manager=manager)
    with open(f"{folder}/{number}.json", "w") as out:
        json.dump({name: run[name] for name in ("results", "samples")}, out, default=str)
"""
"""The command `lm_eval` would first read its thousands of built-in tasks, for each server."""


def check_same_scores(folder, tokenizer, *servers):
    """Each server is its URL and its name for the model."""
    _write_tasks(folder)
    common = {"tokenizer": str(tokenizer), "tokenizer_backend": "huggingface", "max_length": 512, "max_retries": 1}
    settings = [common | {"base_url": f"{url}/v1/completions", "model": str(model)} for url, model in servers]
    arguments = map(json.dumps, [str(folder), list(_TASKS), *settings])
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hf"), "NO_PROXY": "*"}
    command = [Path(LM_EVAL).resolve().with_name("python"), "-c", _PROGRAM, *arguments]
    done = subprocess.run(command, env=os.environ | offline, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    (scores, likelihoods, texts), expected = (_read(folder / f"{number}.json") for number in range(2))
    assert (scores, texts) == (expected[0], expected[2])
    assert likelihoods == pytest.approx(expected[1], abs=1e-3)
    assert len(set(likelihoods)) == 3 * NUM_DOCUMENTS
    assert len(set(texts)) > 1


def _write_tasks(folder):
    documents = [
        {
            "question": f"{NAMES[n]} lost a {THINGS[n]}. The next day {NAMES[n]} found the",
            "choices": THINGS[n // 3 * 3 :][:3],
            "answer": n % 3,
            "opening": opening,
        }
        for n, opening in enumerate(varied_prompts(NUM_DOCUMENTS))
    ]
    path = folder / "documents.jsonl"
    path.write_text("\n".join(map(json.dumps, documents)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    for name, task in _TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | task))


def _read(path):
    run = json.loads(path.read_text())
    scores = run["results"]["ferry_choose"]["acc,none"], run["results"]["ferry_continue"]["exact_match,none"]
    chosen, continued = ([sample["filtered_resps"] for sample in run["samples"][name]] for name in _TASKS)
    return scores, [value for choices in chosen for value, _ in choices], [text for [text] in continued]
