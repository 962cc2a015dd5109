"""What a sender has ready of one request, as it grows."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kvferry.cache.blocks import NO_SLOTS, BlockChecker, Tables
from kvferry.cache.layout import GroupLayout, View
from kvferry.errors import UsageError
from kvferry.transfer.messages import Stock, encode_small


def streams(group: GroupLayout) -> bool:
    """Windows and recurrent state change until prefill ends, so they go last."""
    return bool(group.rows) and not group.window


def count(name: str, value: Any, most: int = 1 << 40) -> int:
    try:
        if 0 <= (number := operator.index(value)) <= most:
            return number
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}") from None
    raise UsageError(f"{name} must lie between 0 and {most}, not {value!r}")


def refuse_late_aux(offered: dict[str, Any], aux: dict[str, Any] | None) -> None:
    if aux and encode_small("aux", offered | aux) != encode_small("aux", offered):
        raise UsageError("aux came after the advance() that made all of this rank's layers ready; give it by then")


class Readiness:
    """A call that raises changes nothing."""

    def __init__(self, checker: BlockChecker, layers: frozenset[int], tokens: int, exclude: Iterable[View]) -> None:
        self._checker, self._layers = checker, layers
        self._tokens, self._excluded = count("tokens", tokens), checker.views(exclude)
        self._tables: Tables = {}
        self._offered: Tables = {}
        self._ready: dict[int, int] | None = {}
        self.aux: dict[str, Any] = {}

    def begin(self, blocks: Mapping[str, Any], aux: dict[str, Any] | None, streaming: bool) -> Stock:
        return self._update({} if streaming else None, blocks, aux)

    def advance(
        self,
        tokens: int | None,
        layers: int | Iterable[int] | None,
        blocks: Mapping[str, Any] | None,
        aux: dict[str, Any] | None,
    ) -> Stock | None:
        """None if there is nothing new to offer."""
        if tokens is None and layers is None and blocks is None and aux is None:
            raise UsageError("advance() needs tokens, layers, blocks or aux")
        upto = self._tokens if tokens is None else count("tokens", tokens, self._tokens)
        if self._ready is None:
            refuse_late_aux(self.aux, aux)
            return None
        ready = self._ready
        if tokens is not None or layers is not None:
            ready = ready | {layer: max(upto, ready.get(layer, 0)) for layer in self._own(layers)}
            if upto == self._tokens and all(ready.get(layer) == upto for layer in self._layers):
                return self._update(None, blocks, aux)
        return self._update(ready, blocks, aux)

    def _own(self, layers: int | Iterable[int] | None) -> Iterable[int]:
        if layers is None:
            return self._layers
        if isinstance(layers, Iterable) and getattr(layers, "ndim", None) != 0:
            return self._layers.intersection(count("a layer", layer) for layer in layers)
        below = count("layers", layers)
        return [layer for layer in self._layers if layer < below]

    def _update(
        self, ready: dict[int, int] | None, blocks: Mapping[str, Any] | None, aux: dict[str, Any] | None
    ) -> Stock:
        tables = self._tables if blocks is None else self._tables | self._checker.tables(blocks)
        offered = {}
        for group in self._checker.live(self._excluded):
            if ready is None or streams(group):
                tokens = self._tokens if ready is None else max(ready.get(b.layer, 0) for b in group.buffers)
                slots = offered[group.name] = self._checker.covering(group, tables, tokens)
                before = self._offered.get(group.name, NO_SLOTS)
                if len(before) and not np.array_equal(before, slots[: len(before)]):
                    raise UsageError(f"blocks[{group.name!r}] must be the whole table, with its ready blocks unchanged")
        if aux is not None and not isinstance(aux, dict):
            raise UsageError(f"aux must be a dict, not {type(aux).__name__}")
        merged = self.aux | aux if aux else self.aux
        encoded = encode_small("aux", merged) if merged else b""
        self._tables, self._offered, self._ready, self.aux = tables, offered, ready, merged
        wire = {name: slots.tobytes() for name, slots in offered.items()}
        return Stock(self._tokens, wire, list(self._excluded), ready, encoded if ready is None else b"")
