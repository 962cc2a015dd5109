"""`host:port` as text. An IPv6 host stands in brackets."""

import re

from kvferry.errors import UsageError

_HOST_PORT = re.compile(r"(.+):([0-9]{1,5})")


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_host_port(text: str) -> tuple[str, int]:
    """The host, without brackets, and the port, which may be 0. Raises UsageError for any other text."""
    match = _HOST_PORT.fullmatch(text)
    if match is None or int(match[2]) > 65535:
        raise UsageError(f"an address is HOST:PORT, not {text!r}")
    return match[1].strip("[]"), int(match[2])
