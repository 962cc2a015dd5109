"""Tells each stream what a step has computed: a chunk at the step's end, and the last chunk layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvferry import Transfer
from kvferry.engines.vllm.commands import Chunk, logger
from kvferry.errors import KVFerryError

_MIN_TOKEN_LAYERS = 512
"""A mark costs the forward pass a call, so it waits until this many tokens times layers have been computed."""


@dataclass
class _Marks:
    stream: Transfer
    chunk: Chunk
    unmarked: list[int] = field(default_factory=list)


class ChunkMarker:
    """Lives in a worker. `layers` numbers the model's own layers by name, and is empty if they run out of order."""

    def __init__(self, layers: Mapping[str, int]) -> None:
        self._layers = layers
        self._step: list[_Marks] = []
        self._layer: int | None = None
        self._forward_has_ended = False

    def begin_step(self) -> None:
        """vLLM does not tell of the end of a step that has raised, nor a pipeline's earlier stages if it speculates."""
        self.end_step(has_failed=not self._forward_has_ended)
        self._forward_has_ended = False

    def add(self, stream: Transfer, chunk: Chunk, blocks: Mapping[str, list[int]], aux: dict[str, Any] | None) -> None:
        """Call before the forward pass that computes the chunk."""
        _advance(stream, blocks=blocks, aux=aux)
        self._step.append(_Marks(stream, chunk))

    def begin_layer(self, name: str) -> None:
        """A layer may have several caches, so only the next one's beginning shows that all its writes are queued."""
        if not self._step or name not in self._layers:
            return
        finished, self._layer = self._layer, self._layers[name]
        if finished is None or finished == self._layer:
            return
        for marks in self._step:
            if marks.chunk.is_last:
                marks.unmarked.append(finished)
                if len(marks.unmarked) * marks.chunk.num_scheduled >= _MIN_TOKEN_LAYERS:
                    _advance(marks.stream, layers=marks.unmarked)
                    marks.unmarked = []

    def end_forward(self, *, has_failed: bool) -> None:
        self._forward_has_ended = not has_failed

    def end_step(self, *, has_failed: bool = False) -> None:
        """Call once all the step's writes to the cache are queued."""
        for marks in self._step:
            if has_failed:
                marks.stream.cancel()
            else:
                _advance(marks.stream, tokens=marks.chunk.num_ready)
        self._step = []
        self._layer = None


def _advance(stream: Transfer, **arguments: Any) -> None:
    try:
        stream.advance(**arguments)
    except KVFerryError as error:
        logger.warning("Stream %s is cancelled: %s", stream.id, error)
        stream.cancel()
