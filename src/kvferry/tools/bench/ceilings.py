"""The ceiling of a transfer: as many bytes in one contiguous copy, or as one buffer over one socket."""

import ctypes
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvferry.backends.copier import default_threads
from kvferry.errors import PeerLostError
from kvferry.tools.bench.listener import create_server
from kvferry.tools.bench.pair import ProcessPair, is_sender
from kvferry.tools.synthetic.memory import Array, memory_on
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_CONNECT_TIMEOUT_S = 60
_PAGE = 4096


def ceiling(pair: ProcessPair, backend: str, nbytes: int) -> tuple[str, Callable[[], float]]:
    """The ceiling's name, and a function that runs it once and returns the seconds."""
    settings = pair.settings
    if backend == "tcp" or settings.connect:
        pair.call_both(_connect, pair.sender.call(_listen))
        return "socket", lambda: pair.call_both(_socket_copy, nbytes)[1]
    if settings.on_gpu:
        return "device-copy", lambda: pair.receiver.call(_device_copy, settings.device, nbytes)
    threads = settings.config.copy_threads or default_threads()
    return f"memcpy-x{threads}", lambda: min(pair.receiver.call(_memcpy, nbytes, n) for n in {1, threads})


@remote
def free_buffers(host: RankHost) -> int:
    """Frees what the ceilings have copied between, which is otherwise kept for the next case. Returns the bytes."""
    return sum(map(len, host.scratch.pop("ceiling buffers", {}).values()))


def _buffer(host: RankHost, name: str, device: str, nbytes: int) -> Array:
    """Memory of the pools' own kind, written once so that no page fault is timed."""
    buffers, key = host.scratch.setdefault("ceiling buffers", {}), (name, device)
    if len(buffers.get(key, ())) < nbytes:
        buffers[key] = memory_on(device).zeros(nbytes + nbytes // 64)
        buffers[key][:] = 1
    return buffers[key][:nbytes]


@remote
def _memcpy(host: RankHost, nbytes: int, threads: int) -> float:
    source, destination = (_buffer(host, name, "cpu", nbytes).ctypes.data for name in ("source", "destination"))
    edges = [nbytes * thread // threads // _PAGE * _PAGE for thread in range(threads)] + [nbytes]
    executor = host.scratch.setdefault(f"threads {threads}", ThreadPoolExecutor(threads))

    def copy(thread: int) -> None:
        ctypes.memmove(destination + edges[thread], source + edges[thread], edges[thread + 1] - edges[thread])

    began = time.perf_counter()
    others = [executor.submit(copy, thread) for thread in range(1, threads)]
    copy(0)
    for other in others:
        other.result()
    return time.perf_counter() - began


@remote
def _device_copy(host: RankHost, device: str, nbytes: int) -> float:
    """Timed by events on the GPU, so it leaves out the launch, which a transfer pays."""
    import torch

    source, destination = (_buffer(host, name, device, nbytes) for name in ("source", "destination"))
    with torch.cuda.device(source.device):
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began.record()
        destination.copy_(source)
        ended.record()
        ended.synchronize()
        return float(began.elapsed_time(ended)) / 1000


@remote
def _listen(host: RankHost) -> tuple[str, int]:
    address = host.host or "127.0.0.1"
    host.scratch["server"] = create_server(address, 0)
    return address, host.scratch["server"].getsockname()[1]


@remote
def _connect(host: RankHost, address: tuple[str, int]) -> None:
    if is_sender(host):
        with host.scratch.pop("server") as server:
            server.settimeout(_CONNECT_TIMEOUT_S)
            peer, _ = server.accept()
    else:
        peer = socket.create_connection(address, _CONNECT_TIMEOUT_S)
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if "socket" in host.scratch:
        host.scratch["socket"].close()
    host.scratch["socket"] = peer


@remote
def _socket_copy(host: RankHost, nbytes: int) -> float | None:
    """The receiver returns the seconds from its go-ahead to the last byte."""
    data = memoryview(_buffer(host, "source" if is_sender(host) else "destination", "cpu", nbytes))
    peer = host.scratch["socket"]
    if is_sender(host):
        peer.sendall(b"r")  # ready
        peer.recv(1)
        peer.sendall(data)
        return None
    peer.recv(1)
    began = time.perf_counter()
    peer.sendall(b"g")  # go
    while data:
        count = peer.recv_into(data, 0, socket.MSG_WAITALL)
        if not count:
            raise PeerLostError("the sender closed the ceiling's socket")
        data = data[count:]
    return time.perf_counter() - began
