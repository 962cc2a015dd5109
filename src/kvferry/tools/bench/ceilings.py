"""The plainest way to move the same number of bytes: one contiguous copy, or one buffer over one socket."""

import ctypes
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvferry.backends.copier import default_threads
from kvferry.errors import PeerLostError
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.memory import Array, memory_on
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_SOCKET_S = 60


def ceiling(rig: Rig, backend: str, nbytes: int) -> tuple[str, Callable[[], float]]:
    """Its name, and a function that runs it once and gives the seconds."""
    settings = rig.settings
    if backend == "tcp" or settings.connect:
        rig.receiver.call(_dial, rig.sender.call(_listen))
        rig.sender.call(_accept)

        def over_socket() -> float:
            sent = rig.sender.start(_send, nbytes)
            seconds = rig.receiver.call(_receive, nbytes)
            sent()
            return seconds

        return "socket", over_socket
    if settings.on_gpu:
        return "device-copy", lambda: rig.receiver.call(_device_copy, settings.device, nbytes)
    threads = settings.config.copy_threads or default_threads()
    return f"memcpy-x{threads}", lambda: min(rig.receiver.call(_memcpy, nbytes, n) for n in {1, threads})


def _buffer(station: RankHost, name: str, device: str, nbytes: int) -> Array:
    """Memory of the pools' own kind, written once so that no page fault is timed."""
    if len(station.scratch.get(key := f"{name} {device}", ())) < nbytes:
        station.scratch[key] = memory_on(device).zeros(nbytes + nbytes // 64)
        station.scratch[key][:] = 1
    return station.scratch[key][:nbytes]


@remote
def _memcpy(station: RankHost, nbytes: int, threads: int) -> float:
    source, destination = (_buffer(station, name, "cpu", nbytes).ctypes.data for name in ("source", "destination"))
    edges = [nbytes * thread // threads // 4096 * 4096 for thread in range(threads)] + [nbytes]
    helpers = station.scratch.setdefault(f"threads {threads}", ThreadPoolExecutor(threads))

    def copy(thread: int) -> None:
        ctypes.memmove(destination + edges[thread], source + edges[thread], edges[thread + 1] - edges[thread])

    began = time.perf_counter()
    others = [helpers.submit(copy, thread) for thread in range(1, threads)]
    copy(0)
    for other in others:
        other.result()
    return time.perf_counter() - began


@remote
def _device_copy(station: RankHost, device: str, nbytes: int) -> float:
    """Timed by events on the GPU, so it leaves out the launch, which a transfer pays."""
    import torch

    source, destination = (_buffer(station, name, device, nbytes) for name in ("source", "destination"))
    with torch.cuda.device(source.device):
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began.record()
        destination.copy_(source)
        ended.record()
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1000


@remote
def _listen(station: RankHost) -> tuple[str, int]:
    host = station.host or "127.0.0.1"
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    station.scratch["server"] = server
    return host, server.getsockname()[1]


@remote
def _dial(station: RankHost, address: tuple[str, int]) -> None:
    _keep(station, socket.create_connection(address, _SOCKET_S))


@remote
def _accept(station: RankHost) -> None:
    with station.scratch.pop("server") as server:
        server.settimeout(_SOCKET_S)
        _keep(station, server.accept()[0])


def _keep(station: RankHost, peer: socket.socket) -> None:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if earlier := station.scratch.get("socket"):
        earlier.close()
    station.scratch["socket"] = peer


@remote
def _send(station: RankHost, nbytes: int) -> None:
    data, peer = _buffer(station, "source", "cpu", nbytes), station.scratch["socket"]
    peer.sendall(b"r")
    peer.recv(1)
    peer.sendall(data)


@remote
def _receive(station: RankHost, nbytes: int) -> float:
    rest, peer = memoryview(_buffer(station, "destination", "cpu", nbytes)), station.scratch["socket"]
    peer.recv(1)
    began = time.perf_counter()
    peer.sendall(b"g")
    while rest:
        if not (count := peer.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise PeerLostError("the sender closed the ceiling's socket")
        rest = rest[count:]
    return time.perf_counter() - began
