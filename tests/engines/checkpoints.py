"""Small checkpoints and adapters on disk, written without torch."""

import json

import numpy as np
import pytest

save_file = pytest.importorskip("safetensors.numpy", reason="writes the checkpoints").save_file

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "rope_theta": 10000.0, "max_position_embeddings": 4096}


def tensors_of(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"embed.weight": (300, 128), "layers.0.k_proj.weight": (64, 128), "layers.0.norm.weight": (128,)}
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def save_checkpoint(folder, tensors=None, num_files=1, **config):
    folder.mkdir(exist_ok=True)
    items = list((tensors or tensors_of()).items())
    for index in range(num_files):
        save_file(dict(items[index::num_files]), folder / f"model-{index}.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


def save_adapter(folder, seed=0, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors_of(seed), folder / "new")
    (folder / "new").replace(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8} | config))
    return str(folder)
