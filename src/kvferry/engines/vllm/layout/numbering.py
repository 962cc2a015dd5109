"""A cache's place in the model, read from its name in vLLM."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from kvferry.engines.names import Place

_NUMBERED = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<number>\d+)(?:\.(?P<part>.*))?")
_DRAFT_STACK = re.compile(r"(^|\.)(draft_model|mtp)\.")
_ENCODER_STACK = re.compile(r"_(encoder|tower)\.")  # not a plain `encoder`, which is what ChatGLM calls its decoder
_BARE_STACK = "model.layers."


@dataclass(frozen=True)
class Name:
    """`model.layers.3.self_attn.1.attn` has the stack `model.layers.`, the number 3 and the part `self_attn.1.attn`."""

    stack: str
    number: int
    part: str

    @classmethod
    def parse(cls, name: str) -> "Name":
        match = _NUMBERED.fullmatch(name)
        return cls(match["stack"], int(match["number"]), match["part"] or "") if match else cls("", 0, name)

    @property
    def is_in_encoder(self) -> bool:
        """Whether its number counts the layers of an encoder of images or sound."""
        return bool(_ENCODER_STACK.search(self.stack))


class Numbering:
    """Places the caches of a model of `num_layers` layers. `names` are those of this rank's modules."""

    def __init__(self, names: Iterable[str], num_layers: int) -> None:
        self._num_layers = num_layers
        # A multimodal model nests its own layers, and a drafter beside it, as MiniMax-M3's, counts from 0 again.
        self._is_nested = any(f"language_model.{_BARE_STACK}" in name for name in names)

    def place(self, name: Name, is_in_model: bool) -> Place:
        """Only a cache outside the model may be a drafter's. Its number does not tell: Falcon-H1's states and a looped
        model's later rounds follow the last layer too.
        """
        prefix = f"{name.stack}{name.part}."
        if is_in_model or name.is_in_encoder:
            return Place(name.number, prefix, False)
        is_beside = self._is_nested and name.stack == _BARE_STACK and name.number < self._num_layers
        if is_beside or _DRAFT_STACK.search(name.stack):
            return Place(self._num_layers + name.number, prefix, True)
        return Place(name.number, prefix, name.number >= self._num_layers)
