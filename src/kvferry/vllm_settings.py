"""What the vLLM connector makes of `kv_connector_extra_config`. The readers of deployment files follow it too."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kvferry.config import TransceiverConfig, read_model_identity
from kvferry.errors import UsageError

MODULE = "kvferry.engines.vllm"
"""The connector's `kv_connector_module_path`."""


@dataclasses.dataclass(frozen=True)
class TurnSettings:
    """How decode keeps a prompt and its answer for the next turn. The first three names are NixlConnector's."""

    bidirectional_kv_xfer: bool = False
    decoder_kv_blocks_ttl: float = 480
    kv_recompute_threshold: int = 0
    decoder_kv_blocks_fraction: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.bidirectional_kv_xfer, bool):
            raise UsageError(f"bidirectional_kv_xfer must be true or false, not {self.bidirectional_kv_xfer!r}")
        _seconds("decoder_kv_blocks_ttl", self.decoder_kv_blocks_ttl)
        threshold, fraction = self.kv_recompute_threshold, self.decoder_kv_blocks_fraction
        if type(threshold) is not int or threshold < 0:
            raise UsageError(f"kv_recompute_threshold must be a number of tokens, not {threshold!r}")
        if type(fraction) not in (int, float) or not 0 < fraction <= 1:
            raise UsageError(f"decoder_kv_blocks_fraction must be above 0 and at most 1, not {fraction!r}")


TURN_KEYS = tuple(field.name for field in dataclasses.fields(TurnSettings))
_TRANSCEIVER_KEYS = tuple(field.name for field in dataclasses.fields(TransceiverConfig))
_OWN_KEYS = (*_TRANSCEIVER_KEYS, "model_identity", *TURN_KEYS)
_NIXL_CONNECTOR_KEYS = (
    "backends",
    "enable_cross_layers_blocks",
    "enforce_handshake_compat",
    "engine_ttl",
    "kv_lease_duration",
    "mamba_checkpoint_backoff",
    "num_threads",
    "push_registration_timeout",
    "transfer_mode",
    "ucx_backend_params",
)


class ExtraConfig(NamedTuple):
    transceiver: dict[str, Any]
    """Arguments of TransceiverConfig, which checks them."""
    model_identity: str | None
    """Two servers that state the same one pair, whatever their checkpoints."""
    no_effect: list[str]
    """NixlConnector's settings that were given and mean nothing here."""
    turns: TurnSettings


def is_kvferry(connector: str | None, module_path: str | None) -> bool:
    """Whether a `kv_transfer_config` names KVFerryConnector, under either of its names."""
    return module_path == MODULE if connector == "NixlConnector" else connector == "KVFerryConnector"


def unknown_keys(keys: Iterable[str]) -> list[str]:
    return sorted(set(keys) - {*_OWN_KEYS, *_NIXL_CONNECTOR_KEYS})


def read_extra_config(extra: Mapping[str, Any]) -> ExtraConfig:
    """kvferry's own settings win over NixlConnector's. Raises UsageError for a key that neither has."""
    if unknown := unknown_keys(extra):
        raise UsageError(
            f"kv_connector_extra_config has no setting {', '.join(unknown)}; "
            f"it takes {', '.join(_OWN_KEYS)}, and NixlConnector's settings"
        )
    transceiver = {key: extra[key] for key in _TRANSCEIVER_KEYS if key in extra}
    no_effect = [key for key in _NIXL_CONNECTOR_KEYS if key in extra]
    if "kv_lease_duration" in extra and "timeout_s" not in extra:
        transceiver["timeout_s"] = _seconds("kv_lease_duration", extra["kv_lease_duration"])
        no_effect.remove("kv_lease_duration")
    if "backends" in extra and "nixl_plugin" not in extra and extra.get("backend", "auto") in ("auto", "nixl"):
        first, *others = _plugins(extra["backends"])
        transceiver["nixl_plugin"] = first
        no_effect.remove("backends")
        no_effect += [f"{plugin} in backends" for plugin in others]
    turns = {key: extra[key] for key in TURN_KEYS if key in extra}
    if not turns.get("bidirectional_kv_xfer"):
        no_effect += [key for key in turns if key != "bidirectional_kv_xfer"]
        turns = {}
    return ExtraConfig(transceiver, read_model_identity(extra), no_effect, TurnSettings(**turns))


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return value


def _plugins(value: object) -> list[str]:
    if not isinstance(value, list) or not value or not all(isinstance(name, str) and name for name in value):
        raise UsageError(f'backends must be a list of NIXL\'s plugins, such as ["UCX"], not {value!r}')
    return value
