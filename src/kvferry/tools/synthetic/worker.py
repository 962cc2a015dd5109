"""A RankHost in another process, and the loop that such a process runs."""

import ctypes
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Concatenate, ParamSpec, Self, TypeVar

from kvferry.config import drop_environment_settings
from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import Call, CallResult, Inbox, frame

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("kvferry")
_EXIT_S = 10.0


class Worker:
    """A child process, or one on another machine behind `connection`, which it takes over. It ends when closed."""

    def __init__(
        self,
        name: str,
        env: dict[str, str] | None = None,
        connection: socket.socket | None = None,
        timeout_s: float = 180.0,
    ) -> None:
        self.name, self.timeout_s = name, timeout_s
        self.process: subprocess.Popen[bytes] | None = None
        if connection is None:
            connection, theirs = socket.socketpair()
            with theirs:
                self.process = spawn(theirs.fileno(), env=env)
        self._socket = connection
        self._socket.settimeout(timeout_s)
        self._lines = self._socket.makefile("rb")
        self._inbox = Inbox(CallResult)
        self._num_unanswered = 0

    def call(self, function: Callable[Concatenate[RankHost, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs a `remote` function there, for example `worker.call(RankHost.fill, request)`."""
        return self.start(function, *args, **kwargs)()

    def start(
        self, function: Callable[Concatenate[RankHost, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], R]:
        """Like `call`, but returns a function that waits for the result. Collect a worker's results in order."""
        try:
            self._socket.sendall(frame(Call.of(function, *args, **kwargs)))
        except OSError:
            raise self._lost() from None
        self._num_unanswered += 1
        return lambda: self._result_of(function)

    def close(self) -> None:
        """Lets an idle process exit by itself, and kills any other."""
        self._lines.close()
        self._socket.close()
        if self.process is None or self.process.returncode is not None:
            return
        try:
            if self.process.wait(0 if self._num_unanswered else _EXIT_S):
                log.warning("the %s process exited with status %d", self.name, self.process.returncode)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _result_of(self, function: Callable[..., R]) -> R:
        try:
            answer = self._inbox.read(self._lines)
        except TimeoutError:
            late = f"{function.__qualname__} in {self.timeout_s:g} s"
            raise KVFerryError(f"the {self.name} process did not finish {late}") from None
        except (EOFError, OSError):
            raise self._lost() from None
        self._num_unanswered -= 1
        if answer.error is not None:
            kind = UsageError if answer.is_usage_error else KVFerryError
            raise kind(f"{self.name}: {answer.error}")
        return answer.decode(function)

    def _lost(self) -> KVFerryError:
        self.kill()
        how = f"with status {self.process.returncode}" if self.process else "or has another version of kvferry"
        return KVFerryError(f"the {self.name} process ended {how}")


def spawn(descriptor: int, host: str = "", env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Starts a process that serves the socket. Its output goes to stderr, and Ctrl-C reaches only its parent."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "kvferry.tools.synthetic.worker", host],
        stdin=descriptor,
        stdout=descriptor,
        env={"OMP_NUM_THREADS": "1", **os.environ, **(env or {})},
        process_group=0,
    )


def serve(host: RankHost) -> None:
    """Answers the calls on standard input until it ends, then closes `host`. All other output goes to stderr."""
    logging.basicConfig(format="%(name)s: %(message)s")
    drop_environment_settings()  # a container on another node has its own
    log.setLevel(os.environ.get("KVFERRY_LOG", "warning").upper())
    inbox, libc = Inbox(Call), ctypes.CDLL(None)
    with suppress(EOFError, ConnectionError), closing(host), open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while True:
            answer = _answer(inbox.read(sys.stdin.buffer), host)
            libc.fflush(None)  # What UCX has printed must not be lost if the process is killed.
            answers.write(frame(answer))
            answers.flush()


def _answer(call: Call, host: RankHost) -> CallResult:
    try:
        return CallResult(call.run(host))
    except KVFerryError as error:
        return CallResult(error=str(error), is_usage_error=isinstance(error, UsageError))
    except Exception as error:
        log.exception("%s failed", call.name)
        return CallResult(error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    serve(RankHost(sys.argv[1] or None))
