"""A `ModelRunner` in a child process, called from asyncio. Calls are pickled over a private socket pair."""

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

from kvferry.engines.transformers.runner import ModelRunner
from kvferry.engines.transformers.settings import EngineSettings
from kvferry.errors import KVFerryError
from kvferry.process import die_with

log = logging.getLogger(__name__)
_HEARTBEAT_S = 1.0
_HEARTBEAT_ID = -1


class RunnerProcess:
    """Construct it on the main thread, before any event loop runs. Calls run in the order in which they were made."""

    def __init__(self, settings: EngineSettings, rank: int, rendezvous: str) -> None:
        self._socket, child_socket = socket.socketpair()
        # A fork saves importing torch again, but CUDA does not survive one.
        context: Any = multiprocessing.get_context("fork" if torch.version.cuda is None else "spawn")
        log_level = logging.getLogger("kvferry").level
        arguments = (child_socket, os.getpid(), log_level, settings, rank, rendezvous)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        child_socket.close()
        self._rank = rank
        self._call_ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._heard_at = time.monotonic()
        self.stalled_s = 0.0
        """For how long the runner had been in one call, at its last heartbeat."""

    @property
    def silent_s(self) -> float:
        """Seconds since the last message. Heartbeats go on during a long call, if that call releases the GIL."""
        return time.monotonic() - self._heard_at

    async def start(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self.ended = asyncio.create_task(self._read(reader))

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Call a method of the runner. It is on its way when this returns, whether or not the result is awaited."""
        future = asyncio.get_running_loop().create_future()
        if self.ended.done():
            future.set_exception(self._exit_error())
        else:
            call_id = next(self._call_ids)
            self._calls[call_id] = future
            self._writer.write(pickle.dumps((call_id, method, arguments)))
        return future

    def post(self, method: str, *arguments: Any) -> None:
        """Call a method of the runner, and discard its result or error."""
        if not self.ended.done():
            self._writer.write(pickle.dumps((None, method, arguments)))

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    async def _read(self, reader: asyncio.StreamReader) -> KVFerryError:
        """Resolve calls until the process ends, and return the error that says so."""
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                call_id, result = pickle.loads(await reader.readexactly(size))
                self._heard_at = time.monotonic()
                if call_id == _HEARTBEAT_ID:
                    self.stalled_s = result
                future = self._calls.pop(call_id, None)
                if future is None or future.done():  # a heartbeat, a posted call or a cancelled one
                    continue
                if isinstance(result, KVFerryError):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        except (asyncio.IncompleteReadError, ConnectionError):
            self._process.join(1)
            for future in self._calls.values():
                if not future.done():
                    future.set_exception(self._exit_error())
            return self._exit_error()
        finally:
            self._writer.close()

    def _exit_error(self) -> KVFerryError:
        return KVFerryError(f"the process of rank {self._rank} ended with status {self._process.exitcode}")


def _serve(
    channel: socket.socket, parent: int, log_level: int, settings: EngineSettings, rank: int, rendezvous: str
) -> None:
    """The child's main loop. The first call loads the model, so that a failure to load is that call's error."""
    die_with(parent, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("kvferry").setLevel(log_level)
    send_lock = threading.Lock()
    runner: ModelRunner | None = None
    call_began: float | None = None

    def reply(call_id: int | None, result: Any) -> None:
        if isinstance(result, Future):
            result.add_done_callback(lambda future: reply(call_id, future.result()))
            return
        data = pickle.dumps((call_id, result))
        with send_lock:
            channel.sendall(len(data).to_bytes(4) + data)

    def heartbeat() -> None:
        interval_s = min(_HEARTBEAT_S, settings.transfer.timeout_s / 4) if settings.transfer else _HEARTBEAT_S
        while True:
            time.sleep(interval_s)
            began = call_began
            reply(_HEARTBEAT_ID, time.monotonic() - began if began else 0.0)
            try:
                if runner:
                    runner.keep_alive()
            except Exception:
                log.exception("rank %d could not renew its offers", rank)

    threading.Thread(target=heartbeat, name="kvferry-heartbeat", daemon=True).start()
    calls = channel.makefile("rb")
    while calls.peek(1):
        call_id, method, arguments = pickle.load(calls)
        try:
            runner = runner or ModelRunner(settings, rank, rendezvous)
            call_began = time.monotonic()
            result = getattr(runner, method)(*arguments)
        except KVFerryError as error:
            result = error
        except Exception as error:
            if settings.num_shards > 1:  # the other ranks may be waiting for this one in a collective
                raise
            log.exception("%s failed", method)
            result = KVFerryError(f"{method} failed: {error!r}")
        call_began = None
        reply(call_id, result)
