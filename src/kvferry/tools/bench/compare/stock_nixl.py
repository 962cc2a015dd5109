"""NIXL through its own Python class, with an agent in each process."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvferry.backends.nixl.agent import package, ucx_params
from kvferry.backends.ucx.environment import context_options, current, loading_ucx
from kvferry.cache.blocks import Int64s
from kvferry.errors import BackendError
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

Ranges = list[tuple[int, int]]
_SPLIT_BATCH = 16  # NIXL's default of 1024 would keep its threads from lists of a few large fragments


class StockAgent:
    """It has no progress thread, which would take a core: whoever waits for it polls."""

    def __init__(self, ranges: Ranges, device: int | None, threads: int, tcp: bool) -> None:
        self.kind, self.device, self.peer = "DRAM" if device is None else "VRAM", device or 0, ""
        with loading_ucx():
            nixl = package()
            logging.getLogger("nixl").setLevel(logging.WARNING)
            config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
            self.nixl = nixl.nixl_agent(secrets.token_hex(8), config)
            self.nixl.agent.getPluginParams("UCX")  # loads the plugin
        params = ucx_params(context_options(True, device, **({"TLS": "tcp"} if tcp else {})))
        with current(device):
            pool = {"num_threads": str(threads), "split_batch_size": str(_SPLIT_BATCH)}
            self.nixl.create_backend("UCX", params | pool if threads else params)
            self.nixl.register_memory([(*span, self.device, "") for span in ranges], self.kind)

    def prepare(self, addresses: Int64s, sizes: Int64s, theirs: bool) -> Any:
        rows = np.column_stack([addresses, sizes, np.full(len(sizes), self.device)])
        return self.nixl.prep_xfer_dlist(self.peer if theirs else "NIXL_INIT_AGENT", rows, self.kind)

    def move(self, operation: str, local: Any, their: Any, indexes: Int64s, note: bytes = b"") -> None:
        picked = indexes.astype(np.int32)
        handle = self.nixl.make_prepped_xfer(operation, local, picked, their, picked, note)
        state = self.nixl.transfer(handle)
        while state == "PROC":
            state = self.nixl.check_xfer_state(handle)
        handle.release()
        if state != "DONE":
            raise BackendError("a NIXL transfer failed")

    def notes(self, nap_s: float = 0.0) -> list[bytes]:
        """Waits for at least one."""
        while not (notes := self.nixl.get_new_notifs().get(self.peer)):
            if nap_s:
                time.sleep(nap_s)
        return list(notes)


def agent_of(station: RankHost) -> StockAgent:
    agent: StockAgent = station.scratch["nixl"]["agent"]
    return agent


@contextmanager
def connected(rig: Rig, sending: Ranges, receiving: Ranges, threads: int = 0, tcp: bool = False) -> Iterator[None]:
    """Meanwhile `station.scratch["nixl"]` holds the agent, and all that must end with it."""
    workers = rig.sender, rig.receiver
    started = [w.start(_start, ranges, threads, tcp) for w, ranges in zip(workers, (sending, receiving), strict=True)]
    metadata = [answer() for answer in started]
    for worker, theirs in zip(workers, reversed(metadata), strict=True):
        worker.call(_connect, theirs)
    yield
    for answer in [worker.start(_stop) for worker in workers]:
        answer()


@remote
def _start(station: RankHost, ranges: Ranges, threads: int, tcp: bool) -> bytes:
    station.scratch["nixl"] = {"agent": StockAgent(ranges, station.ranks[0].pool.table.device, threads, tcp)}
    return bytes(agent_of(station).nixl.get_agent_metadata())


@remote
def _connect(station: RankHost, metadata: bytes) -> None:
    agent = agent_of(station)
    agent.peer = agent.nixl.add_remote_agent(metadata).decode()


@remote
def _stop(station: RankHost) -> None:
    del station.scratch["nixl"]
