"""One layer's cache on one rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvferry.engines.names import Shards, TensorParallel, planes
from kvferry.errors import UsageError

_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class UnknownLayout(UsageError):
    """A layer's pages cannot be taken apart. `hint` is a flag of vLLM's that would change that, or empty."""

    def __init__(self, layer: str, reason: str, hint: str = "") -> None:
        super().__init__(layer, reason, hint)
        self.layer, self.reason, self.hint = layer, reason, hint

    def __str__(self) -> str:
        advice = f"; try {self.hint}" if self.hint else ""
        return f"KVFerryConnector does not know the cache layout of {self.layer}: {self.reason}{advice}"


@dataclass(frozen=True)
class Layer:
    name: str
    module: Any
    spec: Any
    pages: Any
    """[block, kernel block, head, token, content]. A block may be several of the kernel's: an outer token axis."""
    tp: TensorParallel
    total_kv_heads: Callable[[], int]
    conv_dim_first: bool

    @property
    def is_on_cpu(self) -> bool:
        return bool(self.pages.device.type == "cpu")

    @property
    def cache_dtype(self) -> str:
        """The layer's own `--kv-cache-dtype`, which a backend may have changed."""
        return getattr(self.module, "kv_cache_dtype", None) or getattr(self.spec, "cache_dtype_str", None) or "auto"

    def element_dtype(self) -> str | None:
        """The dtype of a cache of plain numbers, if the tensor's does not say it. Raises UnknownLayout for others."""
        if not self.spec.kv_quant_mode:
            return None
        if self.cache_dtype not in _FP8:
            raise self.unknown(f"its cache dtype is {self.cache_dtype}", "--kv-cache-dtype fp8")
        return _FP8[self.cache_dtype]

    def expect(self, heads: int, content: int, compressed: bool = False) -> None:
        """Raises UnknownLayout unless a page has that many heads, and rows of that width, one for each token."""
        *_, own_heads, _, own_content = self.pages.shape
        ratio = self.spec.tokens_per_state
        whole_rows = ratio == 1 or (compressed and isinstance(ratio, int))
        if (own_heads, own_content) != (heads, content) or not whole_rows:
            raise self.unknown(f"its backend packs it as {tuple(self.pages.shape[2:])}, with {ratio} tokens a row")

    def head_shard(self) -> Shards:
        """This rank's first KV head and the total, which only the config can tell if each rank has one."""
        num_local = self.spec.num_kv_heads
        total = self.total_kv_heads() if num_local == 1 and self.tp.size > 1 else num_local * self.tp.size
        shards = self.tp.head_shard(num_local, total)
        if shards is None:
            raise self.unknown(f"it has 1 KV head on each of {self.tp.size} ranks, but the model has {total}")
        return shards

    def planes(self, rows: Any, *widths: int) -> list[Any]:
        """For [..., row, content] that in truth holds one part of all its rows, then the next: a view of each part."""
        *_, num_rows, content = rows.shape
        if num_rows > 1 and rows.stride(-2) != content:
            raise self.unknown("the rows of a head are not adjacent", "VLLM_KV_CACHE_LAYOUT=LBHNC")
        return planes(rows.view(*rows.shape[:-2], -1), num_rows, widths)

    def unknown(self, reason: str, hint: str = "") -> UnknownLayout:
        return UnknownLayout(self.name, reason, hint)
