import pytest

from tests.deployment.support import DENSE, kvferry, recipe, write_model, write_yaml


@pytest.fixture
def notices(tmp_path):
    def run(engine, settings):
        path = write_yaml(tmp_path, recipe(engine, settings, settings))
        return kvferry("check", path, "--model", write_model(tmp_path, DENSE), "--plan-only").stderr

    return run


@pytest.mark.parametrize(
    ("engine", "settings", "name"),
    [
        ("trtllm", {"data_parallel_size": 2}, "data_parallel_size"),
        ("trtllm", {"kv_cache_config": {"sink_token_length": 4}}, "kv_cache_config.sink_token_length"),
        ("vllm", {"enable-dp-attention": True}, "--enable-dp-attention"),
        ("vllm", {"revision": "v2"}, "--revision"),
        ("vllm", {"attention-backend": "FLASHINFER"}, "--attention-backend"),
    ],
)
def test_a_setting_that_may_shape_the_cache_and_is_left_out_is_not_called_harmless(notices, engine, settings, name):
    assert f"leaves them out: {name}\n" in notices(engine, settings)


def test_a_setting_that_chooses_sglangs_page_size_is_not_called_harmless(notices):
    assert "--attention-backend" not in notices("sglang", {"attention-backend": "trtllm_mha"})
