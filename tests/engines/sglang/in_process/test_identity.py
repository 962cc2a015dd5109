from types import SimpleNamespace

import pytest

from tests.engines.sglang.models import tiny_model

pytestmark = pytest.mark.sglang


@pytest.fixture
def runner(tmp_path):
    """Stands for SGLang's, with its own config of a checkpoint."""
    import torch
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import get_context

    class Model(torch.nn.Module):
        def load_weights(self, weights):
            list(weights)

    with get_context().override_server_args():
        config = ModelConfig(str(tiny_model(tmp_path, "llama")))
        adapters = SimpleNamespace(lora_refs={"7": SimpleNamespace(lora_name="sql", lora_path=str(tmp_path))})
        yield SimpleNamespace(model=Model(), model_config=config, lora_manager=adapters, kv_cache_dtype=torch.float32)


@pytest.fixture
def identity(runner):
    from kvferry.engines.sglang.identity import ModelIdentity

    return ModelIdentity(runner, None)


def test_all_that_decides_a_cache_is_in_its_context(identity):
    import torch
    from sglang.srt.managers.embed_types import PositionalEmbeds

    plain = dict.fromkeys(["lora_id", "input_embeds", "token_type_ids", "positional_embed_overrides"])
    plain["bidir_prefix_len"] = -1
    changes = [{}, {"lora_id": "7"}, {"token_type_ids": [0, 1]}, {"bidir_prefix_len": 1}]
    changes += [{"input_embeds": [[1.0, value]]} for value in (2.0, 3.0)]
    for value, position in ((1.0, 0), (2.0, 0), (1.0, 1)):
        changes.append({"positional_embed_overrides": PositionalEmbeds(torch.full((1, 4), value), [position])})
    contexts = [identity.context(SimpleNamespace(**plain | change)) for change in changes]
    assert contexts[:2] == [b"", b"lora:sql"]
    assert len(set(contexts)) == len(changes)


def test_an_adapter_without_files_matches_nothing(identity):
    adapted = identity.of("7")
    assert "no adapter_model file" in adapted.mismatch(adapted.aux(0), 0).reason


def test_an_update_changes_the_fingerprint_and_the_old_tensor_restores_it(runner, identity):
    from safetensors.torch import load_file

    name, before = "model.norm.weight", identity.of(None).weights
    tensor = load_file(f"{runner.model_config.model_path}/model.safetensors")[name]
    runner.model.load_weights([(name, tensor + 1)])
    assert identity.of(None).weights != before
    runner.model.load_weights([(name, tensor)])
    assert identity.of(None).weights == before
