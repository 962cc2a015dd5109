"""A `Process` that makes several calls with no gap between them, holds the GIL, and runs out of resources."""

import ctypes
import logging
import os
import re
import resource
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import kvferry as kf
from tests.transfer import plugins
from tests.transfer.process import Process, start_child
from tests.transfer.rig import BLOCK, PATIENCE_S, Rank

_LIBC = ctypes.PyDLL(None)
_UNPRIVILEGED = 40_000 + os.getpid() % 20_000  # the limit on threads counts by user, and does not bind root


class Remote(Process):
    def __init__(self, **options):
        super().__init__("tests.transfer.remote", **options)

    def start(self, *calls):
        """Each call is the name of a method of `Child`, and its arguments."""
        assert self.address
        self.pipe.send(calls)

    def result(self):
        return self._answer()

    def do(self, *call):
        self.start(call)
        return self.result()

    @contextmanager
    def holding_gil(self, folder, *calls):
        """From just after `calls`, to the end of the block."""
        os.mkfifo(gate := folder / "gate")
        self.start(*calls, ("keep_gil", str(gate)))
        try:
            yield
            assert not self.pipe.poll(), "it has let go of the GIL"
        finally:
            os.close(os.open(gate, os.O_WRONLY))
            gate.unlink()
        self.result()


def start_remote(stack, **options):
    stack.callback((child := Remote(**options)).kill)
    return child


def remake(rank, options, architecture):
    rank.ferry.close()
    topology, config = kf.Topology(attention_dp=True), kf.TransceiverConfig(**options)
    return kf.Transceiver(rank.table, model="m", topology=topology, architecture=architecture, config=config)


class Child:
    def __init__(self, rank):
        self.rank, self.ranks, self.transfers = rank, [rank], {}
        self.limits, self.ballast = {}, []

    def grow(self, num_ranks, options):
        """The addresses of all ranks, the new ones too."""
        self.ranks += [Rank(**options) for _ in range(num_ranks - len(self.ranks))]
        return [rank.address for rank in self.ranks]

    def become(self, options, architecture):
        """Gives the rank a new Transceiver, and returns its address."""
        self.rank.ferry = remake(self.rank, options, architecture)
        return self.rank.ferry.address

    def use(self, number):
        self.rank = self.ranks[number]

    def send(self, request, options=None):
        self.transfers[request] = self.rank.send(request, **self._request(options))

    def receive(self, request, source, options=None):
        self.transfers[request] = self.rank.receive(request, source, **self._request(options))

    def advance(self, request, options):
        self.transfers[request].advance(**options)

    def cancel(self, request):
        self.transfers[request].cancel()

    def fill(self, request):
        self.rank.fill(request)

    def hold(self, request, source):
        self.rank.ferry.hold(request, source)

    def outcome(self, request):
        transfer = self.transfers[request]
        return "DONE" if transfer.wait(PATIENCE_S) is kf.Status.DONE else repr(transfer)

    def holds(self, *arguments):
        return self.rank.holds(*arguments)

    def idle(self):
        return self.rank.idle()

    def keep_gil(self, path):
        """Opening a named pipe through PyDLL blocks with the GIL held, until the other end is opened."""
        _LIBC.close(_LIBC.open(os.fsencode(path), os.O_RDONLY))

    def attempt(self, method, *arguments):
        """The name of the KVFerryError that a call raises, if any."""
        try:
            getattr(self, method)(*arguments)
        except kf.KVFerryError as error:
            return type(error).__name__

    def construct(self, backend):
        kf.Transceiver(self.rank.table, model="m", config=kf.TransceiverConfig(backend, staging_mb=1)).close()

    def exhaust(self, what, spare):
        """Leaves `spare` threads, descriptors, or pieces of 64 KiB."""
        if what == "threads":
            os.setresuid(_UNPRIVILEGED, _UNPRIVILEGED, 0)
            self._limit(resource.RLIMIT_NPROC, len(os.listdir("/proc/self/task")) + spare)
        elif what == "descriptors":
            self._limit(resource.RLIMIT_NOFILE, 400)
            with suppress(OSError):
                while True:
                    self.ballast.append(os.dup(0))
            for _ in range(spare):
                os.close(self.ballast.pop())
        else:
            size_kb = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1])
            self._limit(resource.RLIMIT_AS, (size_kb + 64 * spare) << 10)

    def relieve(self):
        while self.limits:
            resource.setrlimit(*self.limits.popitem())
        while self.ballast:
            os.close(self.ballast.pop())
        if os.getresuid()[2] == 0:
            os.setresuid(0, 0, 0)

    def _request(self, options):
        """A range of slots is left for kvferry to expand, since that may be where memory runs out."""
        options = dict(options or {})
        if isinstance(slots := options.get("slots"), range):
            options |= {"slots": (), "blocks": {"full": slots}, "tokens": BLOCK * len(slots)}
        return options

    def _limit(self, kind, soft):
        self.limits[kind] = resource.getrlimit(kind)
        resource.setrlimit(kind, (soft, self.limits[kind][1]))


def _serve():
    sys.path.append(str(plugins.SITE))
    logging.getLogger("kvferry").setLevel(logging.ERROR)
    pipe, rank = start_child()
    child = Child(rank)
    while True:
        results = [getattr(child, method)(*arguments) for method, *arguments in pipe.recv()]
        pipe.send(results[-1])


if __name__ == "__main__":
    _serve()
