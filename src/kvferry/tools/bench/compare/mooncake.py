"""Mooncake's TCP engine. It listens on every interface, so it runs only in a namespace that has just loopback."""

import importlib
import os
import time
from functools import partial

from kvferry.errors import BackendError
from kvferry.tools.bench.compare.course import SAMPLE, Course, Result, pools, race
from kvferry.tools.bench.rig import Rig
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_BATCHES = (256, 1024)  # fragments a call; its queue refuses many more


def mooncake(rig: Rig, course: Course) -> Result:
    """Tries reads and writes with each batch size."""
    bases = [address for address, _ in rig.sender.call(pools)], rig.receiver.call(pools)[0][0]
    sender, receiver = rig.sender.call(_start), rig.receiver.call(_start)

    def run(operation: str, batch: int, count: int | None) -> float:
        active, peer = (rig.receiver, sender) if operation == "read" else (rig.sender, receiver)
        return active.call(_move, peer, course, *bases, operation, batch, count)

    settings = [(operation, batch) for operation in ("read", "write") for batch in _BATCHES]
    operation, batch = min(settings, key=lambda setting: min(run(setting[0], setting[1], SAMPLE) for _ in range(2)))
    seconds = race(rig, course, partial(run, operation, batch, None))
    return Result("Mooncake", seconds, f"{operation},batch={batch},connection-pool")


@remote
def obstacle(station: RankHost) -> str | None:
    os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        return f"{error}: pip install --no-deps mooncake-transfer-engine-non-cuda; it needs libibverbs and libcurl"
    return None


@remote
def _start(station: RankHost) -> str:
    engine = station.scratch["mooncake"] = importlib.import_module("mooncake.engine").TransferEngine()
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or any(
        engine.register_memory(*pool) for pool in pools(station)
    ):
        raise BackendError("Mooncake cannot start")
    return f"127.0.0.1:{engine.get_rpc_port()}"


@remote
def _move(
    station: RankHost,
    peer: str,
    course: Course,
    sources: list[int],
    destination: int,
    operation: str,
    batch: int,
    count: int | None,
) -> float:
    source, target, size = course.addresses(sources, destination)[:count].T.tolist()
    local, their = (target, source) if operation == "read" else (source, target)
    move = getattr(station.scratch["mooncake"], f"batch_transfer_sync_{operation}")
    began = time.perf_counter()
    for at in range(0, len(size), batch):
        if move(peer, local[at : at + batch], their[at : at + batch], size[at : at + batch]):
            raise BackendError("a Mooncake transfer failed")
    return time.perf_counter() - began
