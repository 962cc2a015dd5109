"""A Transceiver's settings, and those that the environment gives."""

import ipaddress
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

from kvferry.allowed_sources import AllowedSources
from kvferry.errors import UsageError
from kvferry.keys import MAX_KEYS

log = logging.getLogger("kvferry")

_WHOLE_NUMBERS = {
    "port": (0, 65535),
    "advertise_port": (1, 65535),
    "max_transfers": (1, 1 << 24),
    "staging_mb": (1, 1 << 20),
    "chunk_mb": (1, 1024),
    "copy_threads": (1, 256),
    "max_sms": (0, 4096),
    "spin_ms": (0, 50),
}
_TEXTS = ("backend", "host", "advertise_host", "name", "planner", "nixl_plugin")
_FLAGS = ("checksums", "allow_tcp_fallback", "direct", "bounded_replay_on_generation", "tracing")
_MAX_NAME_LENGTH = 128

VARIABLES = {setting: f"KVFERRY_{setting.upper()}" for setting in ("host", "advertise_host", "advertise_port", "name")}
"""The settings that the environment gives where the caller does not."""


class _NotGiven(str):
    """A default that gives way to the environment."""


_LOOPBACK = _NotGiven("127.0.0.1")


@dataclass(frozen=True)
class TransceiverConfig:
    """The settings of one `Transceiver`. It is immutable.

    Where they are not given, `host`, `advertise_host`, `advertise_port` and `name` come from the environment:
    `KVFERRY_HOST`, `KVFERRY_ADVERTISE_HOST`, `KVFERRY_ADVERTISE_PORT` and `KVFERRY_NAME`.

    Attributes:
        backend: `auto`, `shm`, `cuda_ipc`, `tcp`, `nixl`, `ucx` or a plug-in's name. A named one is never replaced.
        host: The address or name to listen on. `auto` is the own address of the node where the Transceiver is made.
        port: The port to listen on. 0 picks a free one.
        key: The shared secret, or a list of them, of which the first is used and all are accepted. By default
            `KVFERRY_KEY`, the file in `KVFERRY_KEY_FILE`, or else this user's key file.
        timeout_s: A transfer fails after this long without progress.
        planner: The id of a planner to force.
        advertise_host: The host that peers dial, if it is not `host`. It may be `auto` too.
        heartbeat_s: A peer that is silent for this long counts as frozen.
        max_transfers: The most sends, receives and holds in flight, of each.
        staging_mb: The size of each staging ring, in MiB.
        chunk_mb: The size of a staged chunk, in MiB. By default 4 on the host and 16 on a GPU.
        copy_threads: The number of threads for host copies. By default up to 4.
        max_sms: The most SMs that a GPU copy takes, or 0 for all. By default three quarters.
        spin_ms: How long the core and `Transfer.wait` poll before they sleep. By default 50 for a GPU pool on more
            than 4 cores, and else 0.
        checksums: Compare a CRC-32 of both sides' blocks after each copy.
        allow_tcp_fallback: Whether a link may run over TCP.
        direct: Let `nixl` read straight into the pool. Such a read cannot be cancelled.
        nixl_plugin: The NIXL plug-in, such as `LIBFABRIC`.
        bounded_replay_on_generation: Whether the decode side recomputes the tail of each prompt. Both sides must agree.
        allowed_sources: The networks, IP addresses and host names that a `source` may name, each with a port or
            without. By default any.
        advertise_port: The port that peers dial, if it is not `port`, as behind a port mapping. `port` must be fixed.
        name: What logs and metrics call this rank, on its peers too. By default its host and port.
        slow_s: A transfer that takes longer than this logs where its time went.
        tracing: Give OpenTelemetry a span for each transfer.

    Raises:
        UsageError: A value is out of range, or two settings contradict each other.
    """

    backend: str = "auto"
    host: str = _LOOPBACK
    port: int = 0
    key: str | Sequence[str] | None = field(default=None, repr=False)
    timeout_s: float = 60.0
    planner: str | None = None
    _: KW_ONLY
    advertise_host: str | None = None
    heartbeat_s: float = 10.0
    max_transfers: int = 16384
    staging_mb: int = 256
    chunk_mb: int | None = None
    copy_threads: int | None = None
    max_sms: int | None = None
    spin_ms: int | None = None
    checksums: bool = False
    allow_tcp_fallback: bool = True
    direct: bool = False
    nixl_plugin: str = "UCX"
    bounded_replay_on_generation: bool = False
    allowed_sources: Sequence[str] | None = None
    advertise_port: int | None = None
    name: str | None = None
    slow_s: float = 5.0
    tracing: bool = False

    def __post_init__(self) -> None:
        from_environment = environment_settings()
        for name, value in from_environment.items():
            if getattr(self, name) is getattr(TransceiverConfig, name):
                object.__setattr__(self, name, value)
        if self.host is _LOOPBACK:
            object.__setattr__(self, "host", str.__str__(_LOOPBACK))
        for name, value in vars(self).items():
            if value is None and getattr(TransceiverConfig, name) is None:
                continue
            if name in _TEXTS:
                if not isinstance(value, str) or not value:
                    raise UsageError(f"{name} must be a string that is not empty")
            elif name == "key":
                keys = value if isinstance(value, list | tuple) else [value]
                if not keys or not all(isinstance(key, str) and key for key in keys):
                    raise UsageError("key must be a string that is not empty, or a list of such")
                if len(keys) > MAX_KEYS:
                    raise UsageError(f"key may list at most {MAX_KEYS} keys, not {len(keys)}")
                object.__setattr__(self, name, value if isinstance(value, str) else tuple(value))
            elif name in _FLAGS:
                if not isinstance(value, bool):
                    raise UsageError(f"{name} must be True or False, not {value!r}")
            elif name == "allowed_sources":
                if not isinstance(value, list | tuple):
                    raise UsageError(f'allowed_sources must be a list, such as ["10.0.0.0/8"], not {value!r}')
                AllowedSources(value)
                object.__setattr__(self, name, tuple(value))
            elif name in _WHOLE_NUMBERS:
                low, high = _WHOLE_NUMBERS[name]
                if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
                    raise UsageError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
                object.__setattr__(self, name, int(value))
            elif isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                raise UsageError(f"{name} must be a positive, finite number of seconds, not {value!r}")
        if self.name and (len(self.name) > _MAX_NAME_LENGTH or not self.name.isprintable()):
            raise UsageError(f"name must have at most {_MAX_NAME_LENGTH} printable characters, not {self.name!r:.200}")
        if self.heartbeat_s < 0.25:
            raise UsageError(
                f"heartbeat_s must be at least 0.25, not {self.heartbeat_s}: healthy peers would be dropped"
            )
        if self.chunk_mb and self.chunk_mb > self.staging_mb:
            raise UsageError(f"chunk_mb ({self.chunk_mb}) does not fit in staging_mb ({self.staging_mb})")
        advertised = self.advertise_host or self.host
        if is_wildcard(advertised):
            raise UsageError(
                f"peers cannot dial {advertised!r}: set advertise_host ({VARIABLES['advertise_host']}) "
                "to this machine's name or address, or to 'auto'"
            )
        if self.advertise_port != from_environment.get("advertise_port"):  # else an adapter may yet give the port
            check_advertised_port(self)
        if self.backend not in ("auto", "nixl") and (self.direct or self.nixl_plugin != "UCX"):
            raise UsageError(f"direct and nixl_plugin are settings of the nixl backend, not of {self.backend!r}")
        if self.backend == "tcp" and not self.allow_tcp_fallback:
            raise UsageError("backend 'tcp' contradicts allow_tcp_fallback=False")


def environment_settings() -> dict[str, Any]:
    """Those of `VARIABLES` that are set. An adapter lets them win over its engine's, and lose to the operator's."""
    texts = {setting: os.environ.get(variable, "").strip() for setting, variable in VARIABLES.items()}
    settings: dict[str, Any] = {setting: text for setting, text in texts.items() if text}
    if port := settings.get("advertise_port"):
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise UsageError(f"{VARIABLES['advertise_port']} must be a whole number from 1 to 65535, not {port!r}")
        settings["advertise_port"] = int(port)
    return settings


def drop_environment_settings() -> None:
    """For a tool's process. `VARIABLES` describe the worker beside it, not the ranks that it and its children make."""
    if dropped := [variable for variable in VARIABLES.values() if os.environ.pop(variable, None)]:
        log.info("this tool's own ranks do not take %s", ", ".join(dropped))


def check_advertised_port(config: TransceiverConfig) -> None:
    if config.advertise_port and not config.port:
        raise UsageError(
            f"advertise_port ({VARIABLES['advertise_port']}) is {config.advertise_port}, but port is 0, which picks "
            "a free one: set port to the one that the mapping leads to"
        )


def read_model_identity(settings: Mapping[str, Any]) -> str | None:
    """The setting that every engine's adapter has besides those of TransceiverConfig."""
    identity = settings.get("model_identity")
    if identity is not None and (not isinstance(identity, str) or not identity):
        raise UsageError(f"model_identity must be a string that is not empty, not {identity!r}")
    return identity


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        return not host.strip("0.*")
