"""What one `receive` wants, and which pieces of it an offer makes available."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kvferry.cache.blocks import BlockChecker, Tables, check_slots
from kvferry.cache.layout import CacheLayout, View
from kvferry.errors import MissingDataError, ProtocolError, UsageError
from kvferry.transfer.messages import Stock
from kvferry.transfer.readiness import count, streams


class Piece(NamedTuple):
    tables: Tables  # the sender's
    layers: frozenset[int] | None
    tokens: tuple[int, int]


class Wish:
    def __init__(
        self,
        checker: BlockChecker,
        blocks: Mapping[str, Any],
        tokens: int,
        start: int,
        stop: int | None,
        exclude: Iterable[View],
    ) -> None:
        self.tokens = count("tokens", tokens)
        self.stop = self.tokens if stop is None else count("stop", stop, self.tokens)
        self.start = count("start", start, self.stop)
        self.excluded = checker.views(exclude)
        given, self.tables = checker.tables(blocks), Tables()
        for group in checker.live(self.excluded):
            self.tables[group.name] = checker.covering(group, given, self.stop)
        checker.refuse_repeats(self.tables, self.start, self.tokens)

    def withheld(self, ours: CacheLayout, theirs: CacheLayout, stock: Stock) -> list[tuple[int, str]]:
        """Optional buffers that the sender excludes and this rank wants. Any other raises."""
        skipped = []
        for key, (group, _) in theirs.index.items():
            if (group.name, key[1]) in stock.exclude and key in ours.index:
                own_group, buffer = ours.index[key]
                if (own_group.name, buffer.role) not in self.excluded:
                    if not buffer.optional:
                        raise MissingDataError(f"the sender excludes {buffer}, which the receiver wants")
                    skipped.append(key)
        return skipped

    def pieces(self, theirs: CacheLayout, stock: Stock, taken: dict[int, int], by_layer: bool) -> list[Piece]:
        """`taken` is the number of tokens of each layer that earlier offers gave. It is brought up to date."""
        tables = _tables(theirs, stock)
        if stock.ready is None and not taken:
            return [Piece(tables, None, (0, self.stop))]
        early = {name: slots for name, slots in tables.items() if streams(theirs.by_name[name])}
        ready = {layer: self.stop if stock.ready is None else stock.ready.get(layer, 0) for layer in theirs.layers}
        if not by_layer:
            ready = dict.fromkeys(ready, min(ready.values(), default=0))
        steps: dict[tuple[int, int], set[int]] = defaultdict(set)
        for layer, tokens in ready.items():
            if (begin := taken.get(layer, 0)) < (end := min(tokens, self.stop)):
                steps[begin, end].add(layer)
                taken[layer] = end
        pieces = [Piece(early, None if len(new) == len(ready) else frozenset(new), span) for span, new in steps.items()]
        if stock.ready is None:
            pieces.append(Piece({name: tables[name] for name in tables.keys() - early}, None, (0, self.stop)))
        return pieces


def _tables(theirs: CacheLayout, stock: Stock) -> Tables:
    tables = {}
    for group in theirs.groups:
        if stock.ready is not None and not streams(group):
            continue
        if (data := stock.blocks.get(group.name)) is not None and not len(data) % 8:
            tables[group.name] = np.frombuffer(data, np.int64)
            try:
                check_slots(group, tables[group.name])
            except UsageError as error:
                raise ProtocolError(f"the sender's {error}") from None
        elif any((group.name, role) not in stock.exclude for role in group.views):
            raise ProtocolError(f"the sender's offer has no table for its group {group.name!r}")
    return tables
