"""NIXL through its own Python class, with an agent in each process."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvferry.backends.nixl.agent import package, ucx_params
from kvferry.backends.ucx.environment import context_options, current, loading_ucx
from kvferry.cache.blocks import Int64s
from kvferry.errors import BackendError
from kvferry.tools.bench.compare.fragments import Ranges
from kvferry.tools.bench.pair import ProcessPair
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_SPLIT_BATCH = 16  # NIXL's default of 1024 would keep its threads from lists of a few large fragments


class StockAgent:
    """A NIXL agent with one peer. It has no progress thread, which would take a core, so its callers poll."""

    def __init__(self, ranges: Ranges, device: int | None, threads: int, tcp: bool) -> None:
        self.kind = "DRAM" if device is None else "VRAM"
        self.device = device or 0
        self.peer = ""
        with loading_ucx():
            nixl = package()
            logging.getLogger("nixl").setLevel(logging.WARNING)
            config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
            self.nixl = nixl.nixl_agent(secrets.token_hex(8), config)
            self.nixl.agent.getPluginParams("UCX")  # loads the plugin
        transports = {"TLS": "tcp"} if tcp else {}
        params = ucx_params(context_options(True, device, **transports))
        if threads:
            params.update(num_threads=str(threads), split_batch_size=str(_SPLIT_BATCH))
        with current(device):
            self.nixl.create_backend("UCX", params)
            self.nixl.register_memory([(*span, self.device, "") for span in ranges], self.kind)

    def prepare(self, ours: Int64s, theirs: Int64s, sizes: Int64s) -> None:
        """Makes both descriptor lists, from the addresses in this process and in the peer."""
        self.num_descriptors = len(sizes)
        devices = np.full(len(sizes), self.device)
        self._ours = self.nixl.prep_xfer_dlist("NIXL_INIT_AGENT", np.column_stack([ours, sizes, devices]), self.kind)
        self._theirs = self.nixl.prep_xfer_dlist(self.peer, np.column_stack([theirs, sizes, devices]), self.kind)

    def move(self, operation: str, first: int, stop: int, notification: bytes) -> None:
        """Moves a range of the prepared descriptors, and waits. An empty notification is not sent."""
        indexes = np.arange(first, stop, dtype=np.int32)
        handle = self.nixl.make_prepped_xfer(operation, self._ours, indexes, self._theirs, indexes, notification)
        state = self.nixl.transfer(handle)
        while state == "PROC":
            state = self.nixl.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise BackendError("a NIXL transfer failed")

    def await_notifications(self, interval_s: float = 0.0) -> list[bytes]:
        while not (notifications := self.nixl.get_new_notifs().get(self.peer)):
            if interval_s:
                time.sleep(interval_s)
        return list(notifications)


def agent_of(host: RankHost) -> StockAgent:
    agent: StockAgent = host.scratch["nixl"]
    return agent


@contextmanager
def connected(pair: ProcessPair, buffers: list[Ranges], threads: int = 0, tcp: bool = False) -> Iterator[None]:
    """Gives each process an agent, for `agent_of`. `buffers` has the sender's memory, then the receiver's."""
    started = pair.sender.start(_start, buffers[0], threads, tcp)
    receiver_metadata = pair.receiver.call(_start, buffers[1], threads, tcp)
    sender_metadata = started()
    pair.sender.call(_connect, receiver_metadata)
    pair.receiver.call(_connect, sender_metadata)
    yield
    pair.call_both(free, "nixl")


@remote
def _start(host: RankHost, ranges: Ranges, threads: int, tcp: bool) -> bytes:
    host.scratch["nixl"] = StockAgent(ranges, host.ranks[0].pool.table.device, threads, tcp)
    return bytes(agent_of(host).nixl.get_agent_metadata())


@remote
def _connect(host: RankHost, metadata: bytes) -> None:
    agent = agent_of(host)
    agent.peer = agent.nixl.add_remote_agent(metadata).decode()


@remote
def free(host: RankHost, key: str) -> None:
    del host.scratch[key]
