"""A `Rank` in a child process, called from asyncio. Only the two ends of a private socket pair see its pickles."""

import asyncio
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

import torch

from kvferry.engines.transformers.rank import Rank
from kvferry.engines.transformers.settings import Settings
from kvferry.errors import KVFerryError
from kvferry.process import die_with

log = logging.getLogger(__name__)
_PULSE_S = 1.0


class RankProcess:
    """Construct it on the main thread, before any event loop runs. Calls run in the order in which they were made."""

    def __init__(self, settings: Settings, rank: int, rendezvous: str) -> None:
        self._socket, theirs = socket.socketpair()
        # A fork saves importing torch again, but CUDA does not survive one.
        context: Any = multiprocessing.get_context("fork" if torch.version.cuda is None else "spawn")
        arguments = (theirs, os.getpid(), logging.getLogger("kvferry").level, settings, rank, rendezvous)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._rank = rank
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._heard_at = time.monotonic()

    @property
    def silent_s(self) -> float:
        """A rank has a pulse even in the midst of a long call, provided that the call lets go of the GIL."""
        return time.monotonic() - self._heard_at

    async def start(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.ended = asyncio.create_task(self._read(reader))

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """The call is on its way when this returns, whether or not the result is awaited."""
        future = asyncio.get_running_loop().create_future()
        if self.ended.done():
            future.set_exception(self._death())
        else:
            self._calls[number := next(self._numbers)] = future
            self._writer.write(pickle.dumps((number, method, arguments)))
        return future

    def post(self, method: str, *arguments: Any) -> None:
        """A call whose result nobody wants."""
        if not self.ended.done():
            self._writer.write(pickle.dumps((None, method, arguments)))

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    async def _read(self, reader: asyncio.StreamReader) -> KVFerryError:
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                number, result = pickle.loads(await reader.readexactly(size))
                self._heard_at = time.monotonic()
                if (future := self._calls.pop(number, None)) and not future.done():
                    (future.set_exception if isinstance(result, KVFerryError) else future.set_result)(result)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._process.join(1)
            for future in self._calls.values():
                if not future.done():
                    future.set_exception(self._death())
            return self._death()
        finally:
            self._writer.close()

    def _death(self) -> KVFerryError:
        return KVFerryError(f"the process of rank {self._rank} ended with status {self._process.exitcode}")


def _serve(channel: socket.socket, parent: int, level: int, settings: Settings, number: int, rendezvous: str) -> None:
    die_with(parent, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("kvferry").setLevel(level)
    lock = threading.Lock()

    def reply(call: int | None, result: Any) -> None:
        if isinstance(result, Future):
            result.add_done_callback(lambda future: reply(call, future.result()))
            return
        data = pickle.dumps((call, result))
        with lock:
            channel.sendall(len(data).to_bytes(4) + data)

    def pulse() -> None:
        while True:
            time.sleep(min(_PULSE_S, settings.transfer.timeout_s / 4) if settings.transfer else _PULSE_S)
            reply(None, None)
            try:
                if rank:
                    rank.renew()
            except Exception:
                log.exception("rank %d could not renew its offers", number)

    rank: Rank | None = None
    threading.Thread(target=pulse, name="kvferry-pulse", daemon=True).start()
    calls = channel.makefile("rb")
    while calls.peek(1):
        call, method, arguments = pickle.load(calls)
        try:
            rank = rank or Rank(settings, number, rendezvous)
            result = getattr(rank, method)(*arguments)
        except KVFerryError as error:
            result = error
        except Exception as error:
            if settings.shards > 1:  # the other ranks may be waiting for this one in a collective
                raise
            log.exception("%s failed", method)
            result = KVFerryError(f"{method} failed: {error!r}")
        reply(call, result)
