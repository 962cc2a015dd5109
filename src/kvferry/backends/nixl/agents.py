"""One Transceiver's NIXL agents."""

import math
import threading
from functools import partial
from typing import Literal

from kvferry.backends.context import Context
from kvferry.backends.fabric import is_loopback
from kvferry.backends.nixl.agent import Agent
from kvferry.backends.nixl.trials import Trials
from kvferry.backends.ucx.renewal import Renewing

Purpose = Literal["send", "read", "mail"]

_LONGEST_PATIENCE_S = 900  # about when Linux gives up by itself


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
        self.trials = Trials(context)
        self._agents: dict[tuple[Purpose, bool], Renewing[Agent]] = {}
        self._spare: list[Agent] = []
        self._spare.append(self._make("send", self.loopback))  # now, so that trouble shows at start-up
        self._spare[0].metadata()
        if context.config.nixl_plugin != "UCX":  # its thread polls, which a rank that never sends can do without
            self._spare.pop().close()

    def get(self, purpose: Purpose, loopback: bool) -> Renewing[Agent]:
        """An agent whose `spec` the core has got is never given back, since the core keeps it until it stops."""
        with self._lock:
            if (purpose, loopback) not in self._agents:
                self._agents[purpose, loopback] = Renewing(partial(self._make, purpose, loopback))
            return self._agents[purpose, loopback]

    def close(self) -> None:
        for agent in self._spare:
            agent.close()
        for agents in self._agents.values():
            agents.close()

    def _make(self, purpose: Purpose, loopback: bool) -> Agent:
        plugin, device = self._context.config.nixl_plugin, self._context.table.device
        if purpose == "read":
            # A read cannot be taken back, so `close` would wait while TCP repeats one that a firewall drops.
            patience_s = min(math.ceil(self._context.config.heartbeat_s), _LONGEST_PATIENCE_S)
            options = {"TCP_USER_TIMEOUT": f"{patience_s}s"}
            num_threads = self._context._read_threads
            return Agent(plugin, loopback, device, progress_thread=False, num_threads=num_threads, ucx_defaults=options)
        if self._spare and loopback == self.loopback:
            return self._spare.pop()
        return Agent(plugin, loopback, device)
