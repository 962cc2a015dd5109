"""The name of one incarnation of one rank, and that of whichever rank has a port."""

import re
from functools import lru_cache
from typing import NamedTuple

from kvferry.errors import UsageError
from kvferry.host_port import as_ip, join_host_port, plain_host, split_host_port

_PATTERN = re.compile(r"kvferry://(\[[\w:.%-]{2,80}\]|[\w.-]{1,253}):(\d{1,5})/([0-9a-f]{16})-([0-9a-f]{16})", re.ASCII)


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


def port_of(address: Address | HostPort) -> HostPort:
    return HostPort(address.host.lower(), address.port)


def host_and_port(address: str) -> str:
    """Of a Transceiver's `address`."""
    parsed = parse(address)
    return join_host_port(parsed.host, parsed.port)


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


def parse_source(text: str) -> Address | HostPort:
    """Raises UsageError."""
    if text.startswith("kvferry:/"):
        return parse(text)
    try:
        host, port = split_host_port(text)
    except UsageError:
        host, port = "", 0
    if not port:
        raise _not_a_source(text, "it needs a host, and a port from 1 to 65535")
    if ":" in host and as_ip(host) and not text.startswith("["):
        raise _not_a_source(text, "an IPv6 address stands in brackets, as in [::1]:8998")
    try:
        return HostPort(plain_host(host), port)
    except UsageError as error:
        raise _not_a_source(text, str(error)) from None


def _not_a_source(text: object, reason: str) -> UsageError:
    return UsageError(f"source {text!r:.80} is not the `address` of a Transceiver, nor host:port: {reason}")


def instance_and_entry(text: object) -> tuple[str, str]:
    """The core's name for the instance of a caller's `source`, and the usual spelling of that source."""
    if not isinstance(text, str):
        raise _not_a_source(text, "it is not a string")
    return _instance_and_entry(text)


@lru_cache(maxsize=4096)
def _instance_and_entry(text: str) -> tuple[str, str]:
    source = parse_source(text)
    return source.instance, str(source)
