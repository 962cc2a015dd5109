"""Moves the two processes into a network namespace of their own, which has nothing but loopback."""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.tools.bench.pair import ProcessPair
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_NEW_USER, _NEW_NET = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def isolate(pair: ProcessPair) -> None:
    """Starts new processes, because threads that already run would stay outside."""
    pair.close()
    pair.receiver.call(_join, pair.sender.call(_create))


def _libc(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise KVFerryError(f"cannot enter a network namespace: {name}: {os.strerror(ctypes.get_errno())}")


@remote
def _create(host: RankHost) -> int:
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        _libc("unshare", _NEW_NET)
    else:
        _libc("unshare", _NEW_NET | _NEW_USER)
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    return os.getpid()


@remote
def _join(host: RankHost, pid: int) -> None:
    kinds = ["net"] if os.geteuid() == 0 else ["user", "net"]
    for kind in kinds:
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            _libc("setns", namespace.fileno(), 0)
