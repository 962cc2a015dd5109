"""One Transceiver's NIXL agents."""

import threading
from typing import Literal

from kvferry.backends.context import Context
from kvferry.backends.fabric import is_loopback
from kvferry.backends.nixl.agent import Agent


class Agents:
    """One for each purpose, and for peers on loopback or not. Each is made when it is first needed.

    So no reader gets a key to memory that receives. Nor do two agents ever dial each other: UCX would give both
    directions one endpoint, which either could close.

    The one that reads has no progress thread. Its reader polls it, and such a thread would query CUDA events even while
    the engine captures a graph.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self.loopback = is_loopback(context.config.host)
        self._agents: dict[tuple[str, bool], Agent] = {}
        self._spare = [self._make("send", self.loopback)]  # now, so that trouble shows at start-up
        self._spare[0].metadata()

    def get(self, purpose: Literal["send", "read", "mail"], loopback: bool) -> Agent:
        with self._lock:
            if (purpose, loopback) not in self._agents:
                reuse = self._spare and purpose != "read" and loopback == self.loopback
                self._agents[purpose, loopback] = self._spare.pop() if reuse else self._make(purpose, loopback)
            return self._agents[purpose, loopback]

    def close(self) -> None:
        for agent in (*self._spare, *self._agents.values()):
            agent.close()

    def _make(self, purpose: str, loopback: bool) -> Agent:
        plugin, device = self._context.config.nixl_plugin, self._context.table.device
        if purpose == "read":
            return Agent(plugin, loopback, device, progress_thread=False, num_threads=self._context._read_threads)
        return Agent(plugin, loopback, device)
