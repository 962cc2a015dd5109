"""The dtypes in which engines store a KV cache, and what each does to a cache's shape."""

from dataclasses import replace
from typing import Literal, get_args

from kvferry.errors import UsageError
from kvferry.models.geometry import Cache

KvDtype = Literal[
    "auto", "bfloat16", "float16", "float32", "fp8", "nvfp4", "fp8_ds_mla", "nvfp4_ds_mla",
    "bf16", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "nvfp4_4over6",
]  # fmt: skip
"""The names that TensorRT-LLM, vLLM and SGLang give to the cache dtypes whose size is known."""

FP8 = "float8_e4m3fn"
_SYNONYMS = {"bf16": "bfloat16", "fp8_e4m3": "fp8", "fp8_inc": "fp8", "nvfp4_4over6": "nvfp4"}
_ITEMS = {"fp8": FP8, "fp8_e5m2": "float8_e5m2"}
_NVFP4_BLOCK = 16


def canonical_dtype(name: str) -> str:
    """The one name of a dtype that has several. Raises UsageError for a name that is not a KvDtype."""
    if name not in get_args(KvDtype):
        raise UsageError(f"the size of a {name!r} cache is not known; the dtypes are {', '.join(get_args(KvDtype))}")
    return _SYNONYMS.get(name, name)


def stored(cache: Cache) -> tuple[Cache, ...]:
    """What an engine allocates for a cache whose dtype is a canonical KvDtype: the values, and any block scales."""
    if cache.dtype.endswith("_ds_mla"):
        raise UsageError(f"the cache dtype {cache.dtype} is for MLA, and this model caches {cache.role}s")
    if cache.dtype != "nvfp4":
        return (replace(cache, dtype=_ITEMS.get(cache.dtype, cache.dtype)),)
    dim = cache.axes["dim"]
    if dim % _NVFP4_BLOCK:
        raise UsageError(f"an NVFP4 cache needs a multiple of {_NVFP4_BLOCK}, and the {cache.role} is {dim} wide")
    values = replace(cache, axes=cache.axes | {"dim": dim // 2})
    scales = replace(cache, role=f"{cache.role}_scale", axes=cache.axes | {"dim": dim // _NVFP4_BLOCK}, dtype=FP8)
    return values, scales


def stored_latent(layers: tuple[int, ...], rank: int, rope: int, dtype: str) -> tuple[Cache, ...]:
    """MLA's cache. The `_ds_mla` dtypes pack a token's quantised latent, its scales and its RoPE part in one record."""
    if dtype.endswith("_ds_mla") and not rope:
        raise UsageError(f"the cache dtype {dtype} has a RoPE part, and this model's qk_rope_head_dim is 0")
    if dtype == "fp8_ds_mla":  # A float32 scale for each 128 values, and RoPE in bfloat16.
        record = rank + 4 * -(-rank // 128) + 2 * rope
    elif dtype == "nvfp4_ds_mla":  # An FP8 scale for each 16 values, and RoPE in FP8.
        record = -(-rank // 2) + -(-rank // _NVFP4_BLOCK) + rope
    else:
        return stored(Cache("latent", layers, {"dim": rank + rope}, dtype))
    return (Cache("latent", layers, {"dim": record}, "uint8"),)
