import json

import numpy as np
import pytest

from kvferry.engines.fingerprint import Fingerprint, local_folder, weight_files
from kvferry.errors import UsageError
from tests.engines.checkpoints import save_checkpoint, save_file, tensors_of


def fingerprint(folder):
    return Fingerprint.of_files(weight_files(folder)).hexdigest()


def test_it_does_not_depend_on_the_files(tmp_path):
    one, three = save_checkpoint(tmp_path / "one"), save_checkpoint(tmp_path / "three", num_files=3)
    assert fingerprint(one) == fingerprint(three)


@pytest.mark.parametrize("name", tensors_of())
@pytest.mark.parametrize("index", [0, -1])
def test_it_depends_on_both_ends_of_every_tensor(tmp_path, name, index):
    changed = tensors_of()
    changed[name].flat[index] += 1
    assert fingerprint(save_checkpoint(tmp_path / "a")) != fingerprint(save_checkpoint(tmp_path / "b", changed))


def test_it_depends_on_names_and_shapes(tmp_path):
    data = np.arange(8, dtype=np.float32)
    variants = [{"a": data}, {"b": data}, {"a": data.reshape(2, 4)}]
    assert len({fingerprint(save_checkpoint(tmp_path, tensors)) for tensors in variants}) == len(variants)


def test_only_the_files_in_the_index_count(tmp_path):
    expected = fingerprint(save_checkpoint(tmp_path))
    save_file(tensors_of(1), tmp_path / "consolidated.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "model-0.safetensors"}}))
    assert fingerprint(tmp_path) == expected


def test_the_index_may_list_files_in_a_subfolder(tmp_path):
    expected = fingerprint(save_checkpoint(tmp_path / "tensors", num_files=2))
    (tmp_path / "tensors/model-0.safetensors").rename(tmp_path / "model-0.safetensors")
    index = {"weight_map": {"x": "model-0.safetensors", "y": "tensors/model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert fingerprint(tmp_path) == expected


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\2\0\0\0\0\0\0\0[]"])
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(UsageError, match=f"cannot fingerprint the weights in {tmp_path}"):
        fingerprint(tmp_path)


@pytest.mark.slow
def test_a_hub_model_is_found_in_the_cache(tmp_path):
    pytest.importorskip("huggingface_hub", reason="keeps the cache")
    repository = tmp_path / "models--org--name"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    snapshot = save_checkpoint(repository / "snapshots" / ("a" * 40))
    assert local_folder("org/name", cache_dir=str(tmp_path)) == snapshot
    assert local_folder("org/name", "v2", str(tmp_path)) is None
    assert local_folder("/no/such/folder") is None


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_and_pickles_give_that_of_the_safetensors(tmp_path, device):
    torch = pytest.importorskip("torch", reason="makes the tensors")
    arrays = tensors_of() | {"scale": np.array(0.5, np.float32)}
    arrays |= {f"layers.0.experts.{n}.weight": np.full(2, n, np.float32) for n in range(5000)}
    expected = fingerprint(save_checkpoint(tmp_path / "safe", arrays))
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    assert Fingerprint.of_tensors(reversed(tensors.items())).hexdigest() == expected
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    torch.save(["not weights"], tmp_path / "training_args.bin")
    assert fingerprint(tmp_path) == expected


@pytest.mark.slow
def test_a_view_of_one_element_or_none_may_have_any_stride():
    torch = pytest.importorskip("torch", reason="makes the tensors")
    views = {"column": torch.ones(1, 4)[:, 0], "expanded": torch.tensor(1.0).expand(1), "empty": torch.ones(0, 4)[:, 0]}
    copies = {name: torch.ones(view.shape) for name, view in views.items()}
    assert Fingerprint.of_tensors(views.items()).hexdigest() == Fingerprint.of_tensors(copies.items()).hexdigest()
