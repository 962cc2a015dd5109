"""`host:port` as text. An IPv6 host stands in brackets."""

import ipaddress
import re

from kvferry.errors import UsageError

_HOST_PORT = re.compile(r"(.+):([0-9]{1,5})")
_NAME = re.compile(r"(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", re.ASCII)
_NUMBER_AT_END = re.compile(r"(^|\.)(\d+|0x[0-9a-f]*)\.?$", re.IGNORECASE)  # the resolver reads 127.1 as an address
_INTERFACE = re.compile(r"[\w.-]{0,15}", re.ASCII)
_MAX_NAME_LENGTH = 253


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_host_port(text: str) -> tuple[str, int]:
    """The host, without brackets, and the port, which may be 0. Raises UsageError for any other text."""
    match = _HOST_PORT.fullmatch(text)
    if match is None or int(match[2]) > 65535:
        raise UsageError(f"an address is HOST:PORT, not {text!r}")
    return match[1].strip("[]"), int(match[2])


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """None for a name. An IPv4 address that is written as IPv6 comes back as IPv4."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_ip(host)
    return address.is_loopback if address else host.lower().rstrip(".") == "localhost"


def plain_host(host: str) -> str:
    """The usual spelling of an IP address or a name. Raises UsageError for any other text."""
    if (address := as_ip(host)) and _INTERFACE.fullmatch(host.partition("%")[2]):
        return str(address)
    if len(host) > _MAX_NAME_LENGTH or not _NAME.fullmatch(host) or _NUMBER_AT_END.search(host):
        raise UsageError(f"{host!r:.80} is neither an IP address nor a host name")
    return host.lower()
