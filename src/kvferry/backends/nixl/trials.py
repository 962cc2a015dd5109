"""Tries each sender's host with an agent that is made for that alone, under other plugins than UCX.

LIBFABRIC greets a peer while it holds the agent's lock: for a minute if no answer comes, and for good if the greeting
cannot leave. On the agent that reads, that would stop every link, and `close`.
"""

import threading
from concurrent.futures import Future
from functools import partial

from kvferry.backends.context import Context
from kvferry.backends.fabric import settle
from kvferry.backends.nixl.agent import Agent


class Trials:
    """Thread-safe. Nothing waits for a trial that hangs, and a host has at most one."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._trials: dict[str, Future[None]] = {}

    def of(self, host: str, metadata: bytes) -> Future[None]:
        """The one that has passed or still runs, or else a new one, with the agent whose `metadata` this is."""
        context = self._context
        with self._lock:
            trial = self._trials.get(host)
            if trial is None or (trial.done() and trial.exception()):
                agent = Agent(context.config.nixl_plugin, False, context.table.device, progress_thread=False)
                trial = self._trials[host] = Future()
                with context.reactor:
                    context.reactor.run_in_thread(partial(_greet, agent, metadata), partial(settle, trial), join=False)
            return trial


def _greet(agent: Agent, metadata: bytes) -> None:
    try:
        agent.await_greeting(agent.connect(metadata))
    finally:
        agent.close()
