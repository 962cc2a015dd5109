"""The name of one incarnation of one rank, and that of whichever rank has a port."""

import re
from functools import lru_cache
from typing import NamedTuple

from kvferry.errors import UsageError
from kvferry.host_port import as_ip, join_host_port, plain_host

_PATTERN = re.compile(r"kvferry://(\[[\w:.%-]{2,80}\]|[\w.-]{1,253}):(\d{1,5})/([0-9a-f]{16})-([0-9a-f]{16})", re.ASCII)
_PORT = re.compile(r"[0-9]{1,5}")


class Address(NamedTuple):
    host: str
    port: int
    instance: str  # the incarnation of the instance's rank 0
    incarnation: str

    def __str__(self) -> str:
        return f"kvferry://{join_host_port(self.host, self.port)}/{self.instance}-{self.incarnation}"


class HostPort(NamedTuple):
    host: str
    port: int

    @property
    def instance(self) -> str:
        """The core appends ids to it, so no instance's name may begin with another's."""
        return f"/{self}/"

    def __str__(self) -> str:
        return join_host_port(self.host, self.port)


def parse(text: object) -> Address:
    if not isinstance(text, str):
        raise _not_an_address(text)
    return _parse(text)


def _not_an_address(text: object) -> UsageError:
    return UsageError(f"{text!r:.400} is not the `address` of a Transceiver (kvferry://host:port/...)")


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address:
    if (match := _PATTERN.fullmatch(text)) and 0 < int(match[2]) < 65536:
        return Address(match[1].strip("[]"), int(match[2]), match[3], match[4])
    raise _not_an_address(text)


def parse_source(text: object) -> Address | HostPort:
    """Raises UsageError."""
    if isinstance(text, str) and text.startswith("kvferry:/"):
        return parse(text)
    try:
        return _parse_host_port(text)
    except UsageError as error:
        raise UsageError(f"source {text!r:.80} is not the `address` of a Transceiver, nor host:port: {error}") from None


def _parse_host_port(text: object) -> HostPort:
    if not isinstance(text, str):
        raise UsageError("it is not a string")
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        raise UsageError("it has no port")
    if not _PORT.fullmatch(port) or not 0 < int(port) < 65536:
        raise UsageError("its port must be a number from 1 to 65535")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host and as_ip(host):
        raise UsageError("an IPv6 address stands in brackets, as in [::1]:8998")
    return HostPort(plain_host(host), int(port))


def instance_and_entry(text: object) -> tuple[str, str]:
    """The core's name for the instance of a caller's `source`, and the usual spelling of that source."""
    return _instance_and_entry(text) if isinstance(text, str) else _instance_and_entry.__wrapped__(text)


@lru_cache(maxsize=4096)
def _instance_and_entry(text: object) -> tuple[str, str]:
    source = parse_source(text)
    return source.instance, str(source)
