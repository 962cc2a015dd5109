"""A TCP relay on loopback whose connections share one rate. It needs no privilege, unlike `long_link`.

It runs in a process of its own, so that its threads do not hold up the benchmark's clock.
"""

import math
import multiprocessing
import socket
import threading
import time
from contextlib import contextmanager, suppress

SLICE_S = 0.002
"""The link's time that one read takes at most, and the most that a late or idle link makes up for."""
SMALL_BYTES = 4096
"""A read below this passes the queue, as a control message does under fair queueing."""
MAX_READ_BYTES = 1 << 20

_processes = multiprocessing.get_context("spawn")


class SlowLink:
    """Callers dial `port`. The rate holds for the bytes that come back to them, and has no limit until it is set."""

    def __init__(self, port):
        self.port = port
        self._rate = _processes.RawValue("d", math.inf)
        self._carried = _processes.RawValue("q", 0)

    def set_rate(self, bytes_per_s):
        self._rate.value = bytes_per_s

    @property
    def carried_bytes(self):
        return self._carried.value

    def _serve(self, listener, target_port):
        self._lock, self._free_at = threading.Lock(), 0.0
        while True:
            caller, _ = listener.accept()
            threading.Thread(target=self._relay, args=(caller, target_port), daemon=True).start()

    def _relay(self, caller, target_port):
        with caller, socket.create_connection(("127.0.0.1", target_port)) as target:
            for end in (caller, target):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            outward = threading.Thread(target=self._copy, args=(caller, target, False), daemon=True)
            outward.start()
            self._copy(target, caller, True)
            outward.join()

    def _copy(self, source, sink, is_shaped):
        buffer = memoryview(bytearray(MAX_READ_BYTES))
        with suppress(OSError):
            while nbytes := source.recv_into(buffer, self._read_size()):
                if is_shaped:
                    self._wait_for_turn(nbytes)
                sink.sendall(buffer[:nbytes])
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def _read_size(self):
        return int(min(max(self._rate.value * SLICE_S, SMALL_BYTES), MAX_READ_BYTES))

    def _wait_for_turn(self, nbytes):
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - SLICE_S) + nbytes / self._rate.value
            self._carried.value += nbytes
            wait_s = self._free_at - now
        if wait_s > 0 and nbytes >= SMALL_BYTES:
            time.sleep(wait_s)


@contextmanager
def slow_link_to(target_port):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = SlowLink(listener.getsockname()[1])
        process = _processes.Process(target=link._serve, args=(listener, target_port), daemon=True)
        process.start()
    try:
        yield link
    finally:
        process.kill()
        process.join()
