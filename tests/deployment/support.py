"""Files and models for the tests of `deployment`, `check` and `serve`, and the command line within this process."""

import contextlib
import io
import json
from dataclasses import dataclass
from unittest import mock

import yaml

from kvferry.cli import main

DENSE = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "num_hidden_layers": 7,
    "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64, "hidden_size": 768, "intermediate_size": 768,
    "vocab_size": 128, "max_position_embeddings": 4096,
}  # fmt: skip
DENSE_TOKEN_BYTES = 7 * 2 * 4 * 64 * 2
MLA = {
    "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "dtype": "bfloat16",
    "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 16, "hidden_size": 256,
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_routed_experts": 8, "num_nextn_predict_layers": 1,
    "vocab_size": 128, "max_position_embeddings": 4096,
}  # fmt: skip
MLA_LAYER_BYTES = 576 * 2
SPARSE = MLA | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_topk": 2048}
HYBRID = DENSE | {
    "model_type": "falcon_h1", "architectures": ["FalconH1ForCausalLM"], "mamba_n_heads": 8, "mamba_d_head": 64,
    "mamba_d_ssm": 512, "mamba_d_state": 64, "mamba_n_groups": 1, "mamba_d_conv": 4,
}  # fmt: skip


def write_model(parent, config, name="model"):
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_yaml(folder, document, name="deployment.yaml"):
    path = folder / name
    path.write_text(document if isinstance(document, str) else yaml.safe_dump(document))
    return path


def recipe(engine, prefill, decode, **top):
    """An srt-slurm recipe of schema 1."""
    return {"backend": {"type": engine, f"{engine}_config": {"prefill": prefill, "decode": decode}}} | top


@dataclass
class Finished:
    returncode: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def kvferry(*arguments):
    """Runs the command here, which saves starting Python. A traceback fails the test."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    argv = mock.patch("sys.argv", ["kvferry", *map(str, arguments)])
    no_logging = mock.patch("logging.basicConfig")
    with argv, no_logging, contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Finished(status, stdout.getvalue(), stderr.getvalue())
