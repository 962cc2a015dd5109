import pytest

from kvferry.errors import UsageError
from tests.models.configs import PLAIN, geometry

FLOAT8 = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": False}}
MODELOPT = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("document", "quant_document", "source"),
    [
        (PLAIN, MODELOPT, "kv_cache_quant_algo in hf_quant_config.json"),
        (PLAIN, FLOAT8, "kv_cache_scheme in hf_quant_config.json"),
        (PLAIN | {"quantization_config": {"kv_cache_scheme": None}}, MODELOPT, "hf_quant_config.json"),
        (PLAIN | {"quantization_config": MODELOPT}, None, "kv_cache_quant_algo in config.json's quantization_config"),
        (PLAIN | {"quantization_config": {"kv_cache_scheme": "FP8"}}, None, "quantization_config"),
        (PLAIN | MODELOPT, None, "config.json's quantization"),
        (PLAIN | {"compression_config": FLOAT8}, None, "compression_config"),
        ({"text_config": PLAIN | {"quantization_config": FLOAT8}}, None, "quantization_config"),
        ({"text_config": PLAIN, "quantization_config": FLOAT8}, None, "quantization_config"),
    ],
)
def test_a_checkpoint_that_asks_for_fp8_gets_it_and_says_where(document, quant_document, source):
    found = geometry(document, quant_document)
    assert found.groups == geometry(PLAIN, kv_dtype="fp8").groups
    assert found.kv_dtype_source.endswith(source)


@pytest.mark.parametrize("algorithm", [None, "none"])
def test_quantised_weights_alone_leave_the_cache_as_it_is(algorithm):
    document = PLAIN | {"quantization_config": {"quant_method": "fp8"}}
    assert geometry(document, {"quantization": {"kv_cache_quant_algo": algorithm}}).kv_dtype == "bfloat16"


def test_quarks_scales_are_pointed_out_but_not_followed():
    quark = {"export": {"kv_cache_group": ["*k_proj"]}, "kv_cache_quant_config": {"*k_proj": {}}}
    found = geometry(PLAIN | {"quantization_config": quark})
    assert found.kv_dtype == "bfloat16"
    assert "Quark" in found.notices[0]


@pytest.mark.parametrize(
    ("keys", "quant_document", "words"),
    [
        ({}, {"quantization": {"kv_cache_quant_algo": "INT8"}}, "kv_cache_quant_algo = 'INT8'"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}}, None, "kv_cache_scheme"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, MODELOPT, "fp8 by .* and nvfp4 by"),
        ({"quantization_config": {"kv_cache_dtype": "fp8"}}, None, "kv_cache_dtype = 'fp8'"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 4, "group_size": 32}}}, None, "kv_cache_scheme"),
        ({}, [], "must be a JSON object"),
    ],
)
def test_a_request_that_is_not_understood_needs_the_dtype_to_be_set(keys, quant_document, words):
    with pytest.raises(UsageError, match=words):
        geometry(PLAIN | keys, quant_document)
    assert geometry(PLAIN | keys, quant_document, kv_dtype="float16").kv_dtype_source == "the settings"
