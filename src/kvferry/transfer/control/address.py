"""The name of one incarnation of one rank."""

import re
from functools import lru_cache
from typing import NamedTuple

from kvferry.errors import UsageError

_PATTERN = re.compile(r"kvferry://(\[[\w:.%-]{2,80}\]|[\w.-]{1,253}):(\d{1,5})/([0-9a-f]{16})-([0-9a-f]{16})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int
    instance: str  # the incarnation of the instance's rank 0
    incarnation: str

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"kvferry://{host}:{self.port}/{self.instance}-{self.incarnation}"


def parse(text: object) -> Address:
    if isinstance(text, str) and (address := _parse(text)):
        return address
    raise UsageError(f"{text!r} is not the `address` of a Transceiver (kvferry://host:port/...)")


@lru_cache(maxsize=4096)
def _parse(text: str) -> Address | None:
    if (match := _PATTERN.fullmatch(text)) and 0 < int(match[2]) < 65536:
        return Address(match[1].strip("[]"), int(match[2]), match[3], match[4])
    return None
