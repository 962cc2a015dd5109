"""A Transceiver's settings, and where its key comes from."""

import ipaddress
import math
import os
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from kvferry.allowed_sources import AllowedSources
from kvferry.errors import UsageError

_WHOLE_NUMBERS = {
    "port": (0, 65535),
    "max_transfers": (1, 1 << 24),
    "staging_mb": (1, 1 << 20),
    "chunk_mb": (1, 1024),
    "copy_threads": (1, 256),
    "max_sms": (0, 4096),
    "spin_ms": (0, 50),
}
_TEXTS = ("backend", "host", "advertise_host", "key", "planner", "nixl_plugin")
_FLAGS = ("checksums", "allow_tcp_fallback", "direct", "bounded_replay_on_generation")


@dataclass(frozen=True)
class TransceiverConfig:
    """The settings of one `Transceiver`. It is immutable.

    Attributes:
        backend: `auto`, `shm`, `cuda_ipc`, `tcp`, `nixl`, `ucx` or a plug-in's name. A named one is never replaced.
        host: The address or name to listen on. `auto` is the own address of the node where the Transceiver is made.
        port: The port to listen on. 0 picks a free one.
        key: The shared secret. By default `KVFERRY_KEY`, or else this user's key file.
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

    Raises:
        UsageError: A value is out of range, or two settings contradict each other.
    """

    backend: str = "auto"
    host: str = "127.0.0.1"
    port: int = 0
    key: str | None = field(default=None, repr=False)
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

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None and getattr(TransceiverConfig, name) is None:
                continue
            if name in _TEXTS:
                if not isinstance(value, str) or not value:
                    raise UsageError(f"{name} must be a string that is not empty")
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
        if self.heartbeat_s < 0.25:
            raise UsageError(
                f"heartbeat_s must be at least 0.25, not {self.heartbeat_s}: healthy peers would be dropped"
            )
        if self.chunk_mb and self.chunk_mb > self.staging_mb:
            raise UsageError(f"chunk_mb ({self.chunk_mb}) does not fit in staging_mb ({self.staging_mb})")
        advertised = self.advertise_host or self.host
        if _is_wildcard(advertised):
            raise UsageError(
                f"peers cannot dial {advertised!r}: set advertise_host to this machine's name or address, or to 'auto'"
            )
        if self.backend not in ("auto", "nixl") and (self.direct or self.nixl_plugin != "UCX"):
            raise UsageError(f"direct and nixl_plugin are settings of the nixl backend, not of {self.backend!r}")
        if self.backend == "tcp" and not self.allow_tcp_fallback:
            raise UsageError("backend 'tcp' contradicts allow_tcp_fallback=False")


def read_model_identity(settings: Mapping[str, Any]) -> str | None:
    """The setting that every engine's adapter has besides those of TransceiverConfig."""
    identity = settings.get("model_identity")
    if identity is not None and (not isinstance(identity, str) or not identity):
        raise UsageError(f"model_identity must be a string that is not empty, not {identity!r}")
    return identity


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        return not host.strip("0.*")


def resolve_key(key: str | None) -> str:
    """The given key, else KVFERRY_KEY, else this user's key file, which is made on first use."""
    key = key or os.environ.get("KVFERRY_KEY")
    if key:
        return key
    path = key_file()
    try:
        if not path.exists():
            _create_key_file(path)
        if path.stat().st_mode & 0o077:
            raise UsageError(f"other users have access to the key file: run chmod 600 {path}")
        key = path.read_text().strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot use the key file {path} ({error}): set KVFERRY_KEY instead") from error
    if not key:
        raise UsageError(f"the key file {path} is empty: delete it, or write a key into it")
    return key


def key_file() -> Path:
    """Where this user's key file lies, or would."""
    try:
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvferry" / "key"
    except RuntimeError as error:
        raise UsageError("this user has no home directory for a key file: set KVFERRY_KEY instead") from error


def _create_key_file(path: Path) -> None:
    """Ranks start together, so the file appears whole or not at all, and the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return
