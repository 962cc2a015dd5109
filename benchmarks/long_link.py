"""Two network namespaces, joined by a link with a delay, a rate and a drop-tail queue. It needs root and iproute2.

The link is a thread between two TUN devices, since many kernels lack netem. The devices offload checksums and
segmentation as a NIC does, so the thread handles up to 64 KiB at a time, while TCP counts in segments of the MTU.
"""

import ctypes
import fcntl
import heapq
import itertools
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

ADDRESSES = ("10.213.0.1", "10.213.0.2")
MTU = 9000
QUEUE_S = 0.02
"""A packet that would wait longer than this for its turn is dropped."""

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2
PORTS = slice(30, 34)  # behind 10 bytes of virtio's header and 20 of IPv4's
PACKET_BYTES = 65_536 + 10

Flow = tuple[int, bytes]
"""One direction of a connection: the device that it enters by, and its two ports."""


@dataclass(frozen=True)
class Link:
    """Rates are in Gb/s, for each direction. `flow_gbps` caps each connection, as clouds do."""

    round_trip_ms: float
    gbps: float
    flow_gbps: float | None = None
    congestion_control: str = "cubic"


class Namespace:
    """A thread in a network namespace of its own, which ends with the last process that was started in it."""

    def __init__(self, address: str, peer: str, congestion_control: str) -> None:
        self.address = address
        self._thread = ThreadPoolExecutor(1)
        self.device = self._thread.submit(self._set_up, peer, congestion_control).result()

    def start(self, command: list[str], **options: Any) -> "subprocess.Popen[str]":
        return self._thread.submit(lambda: subprocess.Popen(command, text=True, **options)).result()

    def close(self) -> None:
        os.close(self.device)
        self._thread.shutdown()

    def _set_up(self, peer: str, congestion_control: str) -> int:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace, which takes root")
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"wire", IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
        fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
        for words in (
            "link set lo up",
            f"address add {self.address}/32 dev wire",
            f"link set wire up mtu {MTU} txqueuelen 10000",
            f"route add {peer} dev wire congctl {congestion_control}",
        ):
            subprocess.run(["ip", *words.split()], check=True)
        return device


class DelayLine:
    """Carries packets between two devices, until `close`. `carried` counts each flow's bytes."""

    def __init__(self, link: Link, near: int, far: int) -> None:
        self.carried: Counter[Flow] = Counter()
        self._link, self._other = link, {near: far, far: near}
        self._free_at: dict[int | Flow, float] = defaultdict(float)  # when a direction or a flow has emptied its queue
        self._under_way: list[tuple[float, int, int, bytes]] = []  # a heap of (arrival, number, device, packet)
        self._numbers = itertools.count()
        self._closed = False
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join()

    def _run(self) -> None:
        try:  # TCP would take this thread's wait for a core for congestion
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        except PermissionError:
            print("the link may not run at real-time priority, so its delay will vary", file=sys.stderr)
        while not self._closed:
            wait_s = self._under_way[0][0] - time.monotonic() if self._under_way else 0.1
            for device in select.select(list(self._other), [], [], max(wait_s, 0))[0]:
                self._take(device)
            now = time.monotonic()
            while self._under_way and self._under_way[0][0] <= now:
                _, _, device, packet = heapq.heappop(self._under_way)
                os.write(device, packet)

    def _take(self, device: int) -> None:
        """A packet takes its time in the link's queue and in its flow's, and leaves when both have let it."""
        packet = os.read(device, PACKET_BYTES)
        link, flow, now = self._link, (device, packet[PORTS]), time.monotonic()
        rates: dict[int | Flow, float] = {device: link.gbps, flow: link.flow_gbps or link.gbps}
        if any(self._free_at[queue] > now + QUEUE_S for queue in rates):
            return
        for queue, gbps in rates.items():
            self._free_at[queue] = max(self._free_at[queue], now) + 8e-9 * len(packet) / gbps
        arrival = max(self._free_at[queue] for queue in rates) + link.round_trip_ms / 2000
        heapq.heappush(self._under_way, (arrival, next(self._numbers), self._other[device], packet))
        self.carried[flow] += len(packet)


@contextmanager
def joined_by(link: Link) -> Iterator[tuple[Namespace, Namespace, DelayLine]]:
    with ExitStack() as stack:
        near = Namespace(ADDRESSES[0], ADDRESSES[1], link.congestion_control)
        stack.callback(near.close)
        far = Namespace(ADDRESSES[1], ADDRESSES[0], link.congestion_control)
        stack.callback(far.close)
        line = DelayLine(link, near.device, far.device)
        stack.callback(line.close)
        yield near, far, line
