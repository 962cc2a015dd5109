"""A rank in a process of its own, which a test can kill or freeze."""

import os
import signal
import subprocess
import sys
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from kvferry.process import die_with
from tests.transfer.rig import PATIENCE_S, Rank


class Process:
    """`options` are those of `Rank`. The child runs `main`, under the command `prefix` if there is one."""

    def __init__(self, main="tests.transfer.process", prefix=(), **options):
        self.options = options
        self.pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [*prefix, sys.executable, "-m", main, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        self.pid = self._child.pid
        self.pipe.send(options)

    @cached_property
    def address(self):
        return self._answer()

    def call(self, method, *arguments, **options):
        assert self.address
        self.pipe.send((method, arguments, options))
        return self._answer()

    def freeze(self):
        self._child.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self._child.send_signal(signal.SIGCONT)

    def kill(self):
        self._child.kill()
        self._child.wait()
        self.pipe.close()

    def _answer(self):
        assert self.pipe.poll(2 * PATIENCE_S), "the child does not answer"
        return self.pipe.recv()


def start_child():
    """The child's pipe and rank. It dies with its parent, even while it is frozen."""
    die_with(os.getppid(), signal.SIGKILL)
    pipe = Connection(int(sys.argv[1]))
    rank = Rank(**pipe.recv())
    pipe.send(rank.address)
    return pipe, rank


def _serve():
    pipe, rank = start_child()
    transfers = {}
    while True:
        method, arguments, options = pipe.recv()
        if method == "outcome":
            transfer = transfers[arguments[0]]
            pipe.send((transfer.wait(PATIENCE_S).name, type(transfer.error).__name__ if transfer.error else None))
            continue
        if method == "fork":  # a last call: the new process lives until the pipe is closed
            if os.fork():
                signal.pause()
            pipe.send(None)
            pipe.poll(None)
            os._exit(0)
        result = (getattr(rank, method, None) or getattr(rank.ferry, method))(*arguments, **options)
        if method in ("send", "receive"):
            transfers[result.id], result = result, None
        pipe.send(result)


if __name__ == "__main__":
    _serve()
