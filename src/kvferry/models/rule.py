"""The parts of which a family is put together: rules that read a config, and say which keys they understand."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Generic, TypeVar

from kvferry.models.geometry import Cache, CacheGroup
from kvferry.models.model_config import ModelConfig

Function = TypeVar("Function", covariant=True)
_Read = TypeVar("_Read")


class Kind(Flag):
    """What a layer caches."""

    NOTHING = 0
    FULL = auto()
    SLIDING = auto()
    RECURRENT = auto()
    INDEXED = auto()
    """It has a sparse indexer, in a family where only some attention layers do."""


@dataclass(frozen=True)
class Layer:
    """One layer, with the dtypes of its activations, its attention cache and its recurrent state."""

    number: int
    kind: Kind
    is_draft: bool
    dtype: str
    kv_dtype: str
    ssm_dtype: str


@dataclass(frozen=True)
class Rule(Generic[Function]):
    """A function of a config, and the keys that it reads or knows to have no effect."""

    read: Function
    keys: str


PatternRule = Rule[Callable[[ModelConfig, int], list[Kind]]]
"""The kind of each of so many layers."""
CacheRule = Rule[Callable[[ModelConfig, Layer], Iterable[Cache]]]
"""A layer's attention caches, or its recurrent state."""
GroupRule = Rule[Callable[[ModelConfig, Layer], Iterable[CacheGroup]]]
"""An attention layer's caches that need block tables of their own."""


def understands(keys: str) -> Callable[[_Read], Rule[_Read]]:
    """Makes a function a Rule. Spaces divide the keys, and a dot reaches into a nested object."""
    return lambda read: Rule(read, keys)
