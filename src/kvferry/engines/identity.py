"""What decides the contents of a cache, in terms that do not depend on the engine, its parallelism or its paths.

Weights change while a server runs, so an Identity travels in each offer's `aux`, and not in the handshake's facts.
A receiver asks for a `mismatch` when its transfer is DONE, and uses the cache only if there is none.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from kvferry.engines.config_identity import as_text, relevant

MODEL = "as each offer says"
"""The `model` of an engine's Transceiver. A name would keep apart two copies of one checkpoint."""
SETTING = "model_identity"

HeadScales = list[tuple[float, float] | None]
"""A layer's FP8 scales for keys and values: one pair, or one for each head with None for those of other ranks."""

_UNSCALED: HeadScales = [(1.0, 1.0)]
_AUX_PREFIX = "identity."
_MAX_LISTED = 4
_MLA_MODULE = re.compile(r"(\.mla_attn|\.attn_mqa)+$")  # which vLLM and SGLang name differently


class Mismatch(NamedTuple):
    reason: str
    is_stale: bool = False
    """Whether only this one cache is at fault, and not the pair of servers."""


@dataclass(frozen=True, eq=False)
class Identity:
    """What one rank makes its cache with. An update makes a new one."""

    config: dict[str, str]
    weights: str
    label: str | None = None
    """The operator's `model_identity`, which stands in for all the rest but the scales."""
    by_rank: bool = False
    """Whether `weights` covers only this rank's share, so that only a peer with the same sharding can match."""
    scales: dict[str, HeadScales] = field(default_factory=dict)
    adapter: str | None = None
    fault: str | None = None
    """Why it matches nothing."""
    stale: str | None = None
    """Why the offered cache may be older than the rest says."""

    def aux(self, rank: int) -> dict[str, Any]:
        """This rank's part of an offer's `aux`."""
        return {f"{_AUX_PREFIX}{rank}": self._encoded}

    def mismatch(self, aux: Mapping[str, Any], rank: int) -> Mismatch | None:
        """Why rank `rank`, which has this identity, must not use the cache that came with `aux`."""
        senders = tuple(item for item in aux.items() if item[0].startswith(_AUX_PREFIX))
        if not senders:
            return Mismatch("prefill did not say which model made its cache: upgrade its kvferry")
        try:
            return _mismatch(self, rank, senders)
        except (msgspec.MsgspecError, TypeError) as error:
            return Mismatch(f"prefill's identity cannot be read: {error}")

    @functools.cached_property
    def _encoded(self) -> bytes:
        scales = {_MLA_MODULE.sub("", layer): heads for layer, heads in self.scales.items() if heads != _UNSCALED}
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return msgspec.msgpack.encode(fields | {"scales": scales})


def describe_config(config: Mapping[str, Any], **settings: object) -> dict[str, str]:
    """An Identity's `config`. `settings` are the engine's own, and count where they are not None."""
    return dict(relevant(config)) | {key: as_text(value) for key, value in settings.items() if value is not None}


@functools.lru_cache(maxsize=256)
def _mismatch(own: Identity, rank: int, encoded: tuple[tuple[str, bytes], ...]) -> Mismatch | None:
    by_key = {key: msgspec.msgpack.decode(data, type=Identity) for key, data in encoded}
    senders = list(by_key.values())
    counterpart = by_key.get(f"{_AUX_PREFIX}{rank}") if own.by_rank else None
    for sender in senders:
        if own.label != sender.label:
            return Mismatch(_differs(SETTING, sender.label, own.label))
        if own.label is None and (differences := _differences(own, sender, counterpart or sender)):
            more = f"; and {len(differences) - _MAX_LISTED} more" if len(differences) > _MAX_LISTED else ""
            listed = "; ".join(differences[:_MAX_LISTED]) + more
            return Mismatch(f"{listed}. To pair the two servers all the same, give both one {SETTING}")
    for layer, heads in own.scales.items():
        key = _MLA_MODULE.sub("", layer)
        if not _same_scales(heads, [sender.scales[key] for sender in senders if key in sender.scales]):
            return Mismatch(f"the FP8 scales of {layer} differ, so decode would misread prefill's cache")
    stale = next((sender.stale for sender in senders if sender.stale), None)
    return Mismatch(stale, is_stale=True) if stale and own.label is None else None


def _differences(own: Identity, sender: Identity, counterpart: Identity) -> list[str]:
    if sender.fault or own.fault:
        return [f"on prefill, {sender.fault}" if sender.fault else f"on decode, {own.fault}"]
    pairs = {"the weights' fingerprint": (counterpart.weights, own.weights)}
    if not sender.stale:
        pairs["the adapter's fingerprint"] = (sender.adapter or "", own.adapter or "")
    for key in sorted(own.config.keys() | sender.config.keys()):
        pairs[key] = (sender.config.get(key, ""), own.config.get(key, ""))
    return [_differs(what, theirs, ours) for what, (theirs, ours) in pairs.items() if theirs != ours]


def _same_scales(own: HeadScales, senders: Sequence[HeadScales]) -> bool:
    senders = senders or [_UNSCALED]
    if any(len(sender) != len(own) for sender in senders):
        return False
    for head, pair in enumerate(own):
        if pair is not None and {sender[head] for sender in senders} - {None} != {pair}:
            return False
    return True


def _differs(what: str, on_prefill: str | None, on_decode: str | None) -> str:
    return f"{what} is {on_prefill or 'not set'} on prefill and {on_decode or 'not set'} on decode"
