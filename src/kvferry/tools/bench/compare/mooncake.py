"""Mooncake's TCP engine. It listens on every interface, so it runs only in a namespace that has just loopback."""

import importlib
import itertools
import os
import time

from kvferry.errors import BackendError
from kvferry.tools.bench.compare.fragments import TUNING_FRAGMENTS, Ranges, Result, addresses, median_seconds, pools_of
from kvferry.tools.bench.pair import ProcessPair
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_BATCHES = (256, 1024)  # fragments a call; its queue refuses many more


def mooncake(pair: ProcessPair) -> Result:
    """The best of reads and writes with each batch size. Call `import_mooncake` in both processes first."""
    pools = pair.call_both(pools_of)
    sender, receiver = (worker.call(_start) for worker in pair.workers)

    def run(operation: str, batch: int, count: int | None = None) -> float:
        active, peer = (pair.receiver, sender) if operation == "read" else (pair.sender, receiver)
        return active.call(_move, peer, pools, operation, batch, count)

    tried = []
    for operation, batch in itertools.product(("read", "write"), _BATCHES):
        tried += [(run(operation, batch, TUNING_FRAGMENTS), operation, batch) for _ in range(2)]
    _, operation, batch = min(tried)
    seconds = median_seconds(pair, lambda: run(operation, batch))
    return Result("Mooncake", seconds, f"{operation},batch={batch},connection-pool")


@remote
def import_mooncake(host: RankHost) -> str | None:
    """Returns why it cannot be imported, or None."""
    os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        return f"{error}: pip install --no-deps mooncake-transfer-engine-non-cuda; it needs libibverbs and libcurl"
    return None


@remote
def _start(host: RankHost) -> str:
    engine = host.scratch["mooncake"] = importlib.import_module("mooncake.engine").TransferEngine()
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
        raise BackendError("Mooncake cannot start")
    for address, nbytes in pools_of(host):
        if engine.register_memory(address, nbytes):
            raise BackendError("Mooncake cannot register a pool")
    return f"127.0.0.1:{engine.get_rpc_port()}"


@remote
def _move(host: RankHost, peer: str, pools: list[Ranges], operation: str, batch: int, count: int | None) -> float:
    ours, theirs, sizes = (column.tolist() for column in addresses(host, pools, count))
    move = getattr(host.scratch["mooncake"], f"batch_transfer_sync_{operation}")
    began = time.perf_counter()
    for first in range(0, len(sizes), batch):
        part = slice(first, first + batch)
        if move(peer, ours[part], theirs[part], sizes[part]):
            raise BackendError("a Mooncake transfer failed")
    return time.perf_counter() - began
