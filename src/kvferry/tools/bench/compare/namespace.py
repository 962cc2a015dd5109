"""Moves the two processes into a network namespace of their own, which has nothing but loopback."""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_NEW_USER, _NEW_NET = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def isolate(rig: Rig) -> None:
    """Starts new processes, because threads that already run would stay outside."""
    rig.close()
    rig.receiver.call(_join, rig.sender.call(_make))


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise KVFerryError(f"cannot enter a network namespace: {name}: {os.strerror(ctypes.get_errno())}")


@remote
def _make(station: RankHost) -> int:
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NEW_NET | (_NEW_USER if user else 0))
    if user:
        for name, text in (("uid_map", f"{user} {user} 1"), ("setgroups", "deny"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return os.getpid()


@remote
def _join(station: RankHost, pid: int) -> None:
    for kind in ("user", "net") if os.geteuid() else ("net",):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            _call("setns", namespace.fileno(), 0)
