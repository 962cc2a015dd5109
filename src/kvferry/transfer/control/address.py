"""The name of one incarnation of one rank."""

import re
from functools import lru_cache
from typing import NamedTuple

from kvferry.errors import UsageError
from kvferry.host_port import join_host_port

_PATTERN = re.compile(r"kvferry://(\[[\w:.%-]{2,80}\]|[\w.-]{1,253}):(\d{1,5})/([0-9a-f]{16})-([0-9a-f]{16})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int
    instance: str  # the incarnation of the instance's rank 0
    incarnation: str

    def __str__(self) -> str:
        return f"kvferry://{join_host_port(self.host, self.port)}/{self.instance}-{self.incarnation}"


def parse(text: object) -> Address:
    if isinstance(text, str) and (address := _parse(text)):
        return address
    raise _not_an_address(text)


def _not_an_address(text: object) -> UsageError:
    return UsageError(f"{text!r} is not the `address` of a Transceiver (kvferry://host:port/...)")


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    if (match := _PATTERN.fullmatch(text)) and 0 < int(match[2]) < 65536:
        return Address(match[1].strip("[]"), int(match[2]), match[3], match[4])
    return None


def instance_and_entry(text: object) -> tuple[str, str]:
    """The instance of a caller's `source`, and that address as its rank would write it."""
    if not isinstance(text, str):
        raise _not_an_address(text)
    return _instance_and_entry(text)


@lru_cache(maxsize=4096)
def _instance_and_entry(text: str) -> tuple[str, str]:
    address = parse(text)
    return address.instance, str(address)
