"""This node's own address, read from the kernel's tables. Nothing is sent, and no name is looked up."""

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvferry.config import TransceiverConfig
from kvferry.errors import UsageError

_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_IFF_RUNNING = 0x40
_IFA_F_UNSTABLE = 0x01 | 0x08 | 0x20 | 0x40  # temporary, duplicate, deprecated or tentative

Addresses = dict[str, str]
"""One address for each interface that has one."""


def with_node_address(config: TransceiverConfig) -> TransceiverConfig:
    """`config` with this node's address wherever it has a host of `auto`."""
    if config.host == "auto":
        config = replace(config, host=node_address())
    if config.advertise_host == "auto":
        config = replace(config, advertise_host=node_address())
    return config


def node_address() -> str:
    """The address of the default route's interface, or else the only one. IPv4 comes first. Raises UsageError."""
    ipv4, ipv6 = _usable(_ipv4_addresses()), _usable(_ipv6_addresses())
    for addresses, interfaces in ((ipv4, _ipv4_default_interfaces()), (ipv6, _ipv6_default_interfaces())):
        for interface in interfaces:
            if interface in addresses:
                return addresses[interface]
    candidates = ipv4 or ipv6
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    if not candidates:
        raise UsageError("host 'auto' finds no address: no interface is up with one that other nodes could reach")
    listed = ", ".join(f"{address} on {interface}" for interface, address in candidates.items())
    raise UsageError(f"host 'auto' cannot choose, since this node has no default route: name one of {listed}")


def _usable(addresses: Addresses) -> Addresses:
    usable = {}
    for interface, address in addresses.items():
        if interface != "lo" and _reaches_other_nodes(address) and _is_running(interface):
            usable[interface] = address
    return usable


def _reaches_other_nodes(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return not parsed.is_loopback and not parsed.is_link_local


def _is_running(interface: str) -> bool:
    answer = _query(interface, _SIOCGIFFLAGS)
    return answer is not None and bool(struct.unpack_from("H", answer)[0] & _IFF_RUNNING)


def _ipv4_addresses() -> Addresses:
    answers = {interface: _query(interface, _SIOCGIFADDR) for _, interface in socket.if_nameindex()}
    return {interface: socket.inet_ntoa(answer[4:8]) for interface, answer in answers.items() if answer}


def _ipv6_addresses() -> Addresses:
    addresses: Addresses = {}
    for digits, _, _, scope, flags, interface in _table("if_inet6"):
        if int(scope, 16) == 0 and not int(flags, 16) & _IFA_F_UNSTABLE:
            addresses.setdefault(interface, str(ipaddress.IPv6Address(int(digits, 16))))
    return addresses


def _ipv4_default_interfaces() -> list[str]:
    """Lowest metric first."""
    routes = [(int(metric), name) for name, *_, metric, mask, _, _, _ in _table("route")[1:] if int(mask, 16) == 0]
    return [name for _, name in sorted(routes)]


def _ipv6_default_interfaces() -> list[str]:
    """Lowest metric first."""
    routes = [(int(metric, 16), name) for _, bits, *_, metric, _, _, _, name in _table("ipv6_route") if bits == "00"]
    return [name for _, name in sorted(routes)]


def _query(interface: str, request: int) -> bytes | None:
    """What follows the name in the kernel's `struct ifreq`, or None if the interface has no such thing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle, suppress(OSError):
        return fcntl.ioctl(handle, request, struct.pack("16s24x", interface.encode()))[16:]
    return None


def _table(name: str) -> list[list[str]]:
    try:
        return [line.split() for line in Path("/proc/net", name).read_text().splitlines()]
    except FileNotFoundError:  # a kernel without IPv6
        return []
