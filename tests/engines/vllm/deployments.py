"""What the tests of whole deployments share: a tiny model with random weights, and a judge of its answers."""

import random
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.engines.vllm.proxy import PROXIED
from tests.engines.vllm.servers import CPU, ENVIRONMENT, NO_VLLM, VLLM

MARKS = [pytest.mark.vllm, pytest.mark.timeout(1200), pytest.mark.skipif(not VLLM, reason=NO_VLLM)]
FLAGS = f"--dtype=float32 --skip-tokenizer-init --no-enable-prefix-caching --kv-cache-memory-bytes={64 << 20}"
PLUGIN_PATH = f"{ENVIRONMENT['PYTHONPATH']}:{Path(__file__).with_name('plugins')}"
"""A server's PYTHONPATH. It could not import from `tests`, which is also a package of vLLM's source."""
TIMEOUT_S = 600
"""Longer than any wait for blocks, so that an offer that nobody ends shows as a leak."""
TOLERANCE = 2e-3
GATED = replace(
    CPU,
    flags=f"{CPU.flags} {FLAGS} --enable-prefix-caching {PROXIED} --worker-extension-cls=gate.Gate",
    environment=CPU.environment | {"PYTHONPATH": PLUGIN_PATH, "VLLM_SERVER_DEV_MODE": "1"},
)
"""For a tiny model behind proxy.py, with plugins/gate.py."""

SHAPE = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}


class TinyModel:
    """Saved in `path` for vLLM. transformers computes what its answers should be."""

    def __init__(self, folder, model_type="llama", seed=0, **fields):
        self._torch = pytest.importorskip("torch", reason="makes the model")
        transformers = pytest.importorskip("transformers", reason="makes the model")
        self._torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(model_type, **SHAPE | fields, initializer_range=0.1)
        self._model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.path = folder / "model"
        self._model.save_pretrained(self.path)

    def check(self, prompt, answer):
        choice = answer["choices"][0]
        tokens = choice["token_ids"]
        with self._torch.no_grad():
            logits = self._model(self._torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected.numpy(), rtol=0, atol=TOLERANCE)


def difference(a, b):
    """The largest gap between two answers' log-probabilities; infinite if their tokens differ."""
    a, b = a["choices"][0], b["choices"][0]
    if a["token_ids"] != b["token_ids"]:
        return np.inf
    return np.abs(np.subtract(_log_probabilities(a), _log_probabilities(b))).max()


def _log_probabilities(choice):
    logprobs = choice["logprobs"]
    return logprobs.get("token_logprobs") or [token["logprob"] for token in logprobs["content"]]


def python_with(module, package):
    """The interpreter of vLLM's environment. Skips the test if that lacks the module."""
    python = str(Path(VLLM).with_name("python"))
    if subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode:
        pytest.skip(f"needs {package} in vLLM's environment")
    return python


def random_prompt(seed, length=150):
    return random.Random(str(seed)).choices(range(3, 512), k=length)


def transfers(server, kind, outcome):
    return server.metric("kvferry_transfers_total", kind=kind, outcome=outcome)
