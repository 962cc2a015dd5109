"""The setting `allowed_sources`: where a rank may dial for the `source` of a request."""

import ipaddress
from collections.abc import Iterable
from typing import NamedTuple

from kvferry.errors import UsageError
from kvferry.host_port import as_ip, plain_host, split_host_port

_FORMS = "10.0.0.0/8, 10.0.0.7:8998, [fd00::/8]:8998 or prefill-0"

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class _Entry(NamedTuple):
    hosts: _Network | str
    port: int | None


class AllowedSources:
    """A listed name is allowed whatever it resolves to. Any other host needs an IP address in a listed network."""

    def __init__(self, entries: Iterable[str]) -> None:
        """Raises UsageError."""
        self._entries = [_read(entry) for entry in entries]

    def may_look_up(self, name: str, port: int) -> bool:
        return any(hosts == name.lower() or not isinstance(hosts, str) for hosts in self._at(port))

    def may_dial(self, host: str, ip: str, port: int) -> bool:
        """`ip` is an address of `host`."""
        address = as_ip(ip)
        return any(
            hosts == host.lower() if isinstance(hosts, str) else address is not None and address in hosts
            for hosts in self._at(port)
        )

    def _at(self, port: int) -> list[_Network | str]:
        return [entry.hosts for entry in self._entries if entry.port in (None, port)]


def _read(entry: object) -> _Entry:
    try:
        if not isinstance(entry, str):
            raise ValueError("it is not a string")
        has_port = entry.count(":") == 1 or "]:" in entry
        host, port = split_host_port(entry) if has_port else (entry.strip("[]"), None)
        if port == 0:
            raise ValueError("no rank listens on port 0")
        return _Entry(_network(host) if "/" in host or as_ip(host) else plain_host(host), port)
    except ValueError as error:
        raise UsageError(f"allowed_sources cannot hold {entry!r}: {error}. Entries look like {_FORMS}") from None


def _network(text: str) -> _Network:
    network = ipaddress.ip_network(text)
    if isinstance(network, ipaddress.IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return ipaddress.IPv4Network((mapped, network.prefixlen - 96))
    return network
