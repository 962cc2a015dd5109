import pytest

from kvferry.errors import UsageError
from tests.models.configs import MLA, PLAIN, V4, geometry


@pytest.mark.parametrize(
    ("document", "dtype", "nbytes"),
    [
        (MLA, "fp8", 576),
        (MLA, "nvfp4", 288 + 36),
        (MLA, "fp8_ds_mla", 656),
        (MLA, "nvfp4_ds_mla", 352),
        (V4, "fp8_ds_mla", 584),
        (PLAIN, "fp8_e5m2", 128),
        (PLAIN, "bf16", 256),
    ],
)
def test_a_token_takes_the_bytes_of_the_engines_record(document, dtype, nbytes):
    assert geometry(document, kv_dtype=dtype).groups[0].entry_bytes == 4 * nbytes


def test_two_names_of_one_dtype_agree_and_the_two_fp8_formats_do_not():
    assert geometry(PLAIN, kv_dtype="fp8_e4m3") == geometry(PLAIN, kv_dtype="fp8")
    assert geometry(PLAIN, kv_dtype="fp8_e5m2").groups != geometry(PLAIN, kv_dtype="fp8").groups


@pytest.mark.parametrize(
    ("document", "dtype", "words"),
    [
        (PLAIN, "fp8_ds_mla", "is for MLA"),
        (V4, "nvfp4_ds_mla", "has no nvfp4_ds_mla"),
        (MLA | {"qk_rope_head_dim": 0}, "fp8_ds_mla", "qk_rope_head_dim is 0"),
        (PLAIN | {"head_dim": 24}, "nvfp4", "multiple of 16"),
        (PLAIN, "int3", "'int3' cache is not known"),
    ],
)
def test_a_dtype_that_the_model_cannot_have_is_refused(document, dtype, words):
    with pytest.raises(UsageError, match=words):
        geometry(document, kv_dtype=dtype)
