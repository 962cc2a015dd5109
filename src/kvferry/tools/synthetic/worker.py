"""A RankHost in another process, and the loop that such a process runs."""

import inspect
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

import msgspec

from kvferry.errors import KVFerryError, UsageError
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import MAX_MESSAGE, Answer, Call, decoder, find, pack

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("kvferry")
_EXIT_S = 10.0


class Worker:
    """A child process, or one on another machine behind `connection`. It ends when its connection does."""

    def __init__(
        self,
        name: str,
        env: dict[str, str] | None = None,
        connection: Connection | None = None,
        timeout_s: float = 180.0,
    ) -> None:
        self.name, self.timeout_s = name, timeout_s
        self.process: subprocess.Popen[bytes] | None = None
        self._unanswered = 0
        if connection is None:
            ours, theirs = socket.socketpair()
            with theirs:
                self.process = spawn(theirs.fileno(), env=env)
            connection = Connection(ours.detach())
        self._connection = connection

    def call(self, function: Callable[Concatenate[RankHost, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs a `remote` function there, for example `worker.call(RankHost.fill, request)`."""
        return self.start(function, *args, **kwargs)()

    def start(
        self, function: Callable[Concatenate[RankHost, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], R]:
        """Does not wait. Calling the result gives the answer; collect a worker's answers in order."""
        _, *bound = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
        call = Call(function.__module__, function.__qualname__, {name: pack(value) for name, value in bound})
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(call))
        except OSError:
            raise self._lost() from None
        self._unanswered += 1
        return lambda: cast(R, decoder(function, "return").decode(self._answer(call.name)))

    def close(self) -> None:
        """Lets an idle process exit by itself, and kills any other."""
        self._connection.close()
        if self.process is None or self.process.returncode is not None:
            return
        try:
            if code := self.process.wait(0 if self._unanswered else _EXIT_S):
                log.warning("the %s process exited with status %d", self.name, code)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self._connection.close()
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, name: str) -> msgspec.Raw:
        try:
            if not self._connection.poll(self.timeout_s):
                raise KVFerryError(f"the {self.name} process did not finish {name} in {self.timeout_s:g} s")
            answer = msgspec.msgpack.decode(self._connection.recv_bytes(MAX_MESSAGE), type=Answer)
        except (EOFError, OSError):
            raise self._lost() from None
        self._unanswered -= 1
        if answer.error is not None:
            raise (UsageError if answer.usage else KVFerryError)(f"{self.name}: {answer.error}")
        return answer.value

    def _lost(self) -> KVFerryError:
        self.kill()
        status = f" with status {self.process.returncode}" if self.process else ""
        return KVFerryError(f"the {self.name} process ended{status}")


def spawn(descriptor: int, host: str = "", env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Starts a process that serves the socket. Its output goes to stderr, and Ctrl-C reaches only its parent."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "kvferry.tools.synthetic.worker", str(descriptor), host],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=2,
        env={"OMP_NUM_THREADS": "1", **os.environ, **(env or {})},
        process_group=0,
    )


def _serve(connection: Connection, station: RankHost) -> None:
    while True:
        call = msgspec.msgpack.decode(connection.recv_bytes(MAX_MESSAGE), type=Call)
        try:
            function = find(call)
            arguments = {name: decoder(function, name).decode(raw) for name, raw in call.arguments.items()}
            answer = Answer(pack(function(station, **arguments)))
        except KVFerryError as error:
            answer = Answer(pack(None), str(error), isinstance(error, UsageError))
        except Exception as error:
            log.exception("%s failed", call.name)
            answer = Answer(pack(None), f"{type(error).__name__}: {error}")
        connection.send_bytes(msgspec.msgpack.encode(answer))


def _main(descriptor: str, host: str) -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    log.setLevel(os.environ.get("KVFERRY_LOG", "warning").upper())
    station = RankHost(host or None)
    try:
        _serve(Connection(int(descriptor)), station)
    except (EOFError, ConnectionError):
        log.debug("the worker's connection ended")
    finally:
        station.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
