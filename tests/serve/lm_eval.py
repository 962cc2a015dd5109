"""lm-evaluation-harness on two small tasks of our own, against any server of /v1/completions."""

import json
import os
import shutil
import subprocess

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


def start(folder, url, model, tokenizer):
    """Begins a run, and returns the function that waits for it: the scores, the log-likelihoods and the texts."""
    _write_tasks(folder)
    settings = f"base_url={url}/v1/completions,model={model},tokenizer={tokenizer},tokenizer_backend=huggingface"
    command = [LM_EVAL, "--model", "local-completions", "--model_args", f"{settings},max_length=512,max_retries=1"]
    command += ["--tasks", ",".join(str(folder / f"{name}.yaml") for name in _TASKS), "--batch_size", "3"]
    command += ["--log_samples", "--output_path", str(folder / "out")]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "hf"), "NO_PROXY": "*"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | offline, cwd=folder, stdout=log, stderr=log)

    def finish():
        assert process.wait() == 0, (folder / "log").read_text()[-3000:]
        results = json.loads(next(folder.rglob("results_*.json")).read_text())["results"]
        scores = results["ferry_choose"]["acc,none"], results["ferry_continue"]["exact_match,none"]
        likelihoods = [float(value) for choices in _responses(folder, "ferry_choose") for value, _ in choices]
        return scores, likelihoods, _responses(folder, "ferry_continue")

    return finish


def check_equal(result, expected):
    scores, likelihoods, texts = result
    assert (scores, texts) == (expected[0], expected[2])
    assert likelihoods == pytest.approx(expected[1], abs=1e-3)
    assert len(set(likelihoods)) == 3 * NUM_DOCUMENTS
    assert len({text for [text] in texts}) > 1


def _write_tasks(folder):
    folder.mkdir()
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


def _responses(folder, task):
    lines = next(folder.rglob(f"samples_{task}_*.jsonl")).read_text().split("\n")
    samples = sorted(map(json.loads, filter(None, lines)), key=lambda sample: sample["doc_id"])
    return [sample["filtered_resps"] for sample in samples]
