"""A rank with a small pool of one plain layout, which it fills from the oracle and compares with it."""

import math
import os
import time
import zlib
from pathlib import Path

import numpy as np

import kvferry as kf
from kvferry.models.geometry import plain_geometry
from kvferry.tools.synthetic import oracle
from kvferry.tools.synthetic.sharding import ShardingSpec

LAYERS, BLOCK, HEADS = 2, 4, 4
POISON = 0xEEEEEEEE
SENT, RECEIVED = (3, 1), (2, 5)
PATIENCE_S = 30
"""Only a test that is about to fail waits this long."""


class Rank:
    """Backend "staged" is shm with a pool of ordinary memory. A block takes 128 * dim bytes over all heads."""

    def __init__(self, backend="shm", topology=None, rank=0, leader=None, slots=8, dim=8, model="m", **config):
        shareable = config.pop("shareable", backend != "staged")
        topology = topology or kf.Topology()
        [group] = plain_geometry(model, LAYERS, HEADS, dim, "float32").groups
        self._cache = group.caches[0]
        self._part = ShardingSpec(topology.tp, attention_dp=topology.attention_dp).part(group, self._cache, rank)
        shape = (LAYERS, slots, BLOCK, len(self._part["head"]), dim)
        nbytes = 4 * math.prod(shape)
        memory = kf.allocate(nbytes) if shareable else np.empty(nbytes, np.uint8)
        self.pool = memory.view(np.uint32).reshape(shape)
        self.pool[:] = POISON
        shards = {"head": (self._part["head"].start, HEADS)}
        buffers = [kf.Buffer(self.pool[n], "block token head dim", n, "key", shards) for n in range(LAYERS)]
        self.table = kf.PageTable([kf.LayerGroup("full", buffers)])
        settings = {"backend": "shm" if backend == "staged" else backend, "timeout_s": 60, "heartbeat_s": 60}
        config = kf.TransceiverConfig(**settings | {"staging_mb": 1} | config)
        self.ferry = kf.Transceiver(self.table, model=model, topology=topology, rank=rank, leader=leader, config=config)
        self.address = self.ferry.address

    def values(self, request, blocks):
        seed = zlib.crc32(request.encode())
        offsets = oracle.entry_offsets(seed, np.arange(blocks * BLOCK).reshape(blocks, BLOCK))
        layers = [oracle.entry_table("cpu", seed, self._cache, layer, self._part)[offsets] for layer in range(LAYERS)]
        return np.stack(layers).view(np.uint32)

    def fill(self, request, slots=SENT):
        self.pool[:, list(slots)] = self.values(request, len(slots))

    def scribble(self, slots):
        self.pool[:, list(slots)] = POISON

    def holds(self, request, slots=RECEIVED):
        return np.array_equal(self.pool[:, list(slots)], self.values(request, len(slots)))

    def clean(self, slots=slice(None)):
        return bool((self.pool[:, slots if isinstance(slots, slice) else list(slots)] == POISON).all())

    def clean_outside(self, slots=RECEIVED):
        return self.clean(set(range(self.pool.shape[1])) - set(slots))

    def send(self, request, slots=SENT, fill=True, **options):
        if fill:
            self.fill(request, slots)
        return self.ferry.send(request, **{"blocks": {"full": list(slots)}, "tokens": BLOCK * len(slots)} | options)

    def receive(self, request, source, slots=RECEIVED, **options):
        options = {"blocks": {"full": list(slots)}, "tokens": BLOCK * len(slots)} | options
        return self.ferry.receive(request, source=getattr(source, "address", source), **options)

    def waiting_for(self, request):
        """What `dump` says of a request, or "" if it does not list it."""
        dump = self.ferry.dump()
        return "".join(entry["waiting_for"] for entry in dump["sends"] + dump["receives"] if entry["id"] == request)

    def idle(self):
        dump = self.ferry.dump()
        return not dump["sends"] and not dump["receives"]


class Event:
    """Stands for work that is queued on a stream."""

    finished = False

    def query(self):
        return self.finished


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return result


def done(*transfers):
    assert [transfer.wait(PATIENCE_S) for transfer in transfers] == [kf.Status.DONE] * len(transfers), transfers


def failed(transfer, kind, text=""):
    assert transfer.wait(PATIENCE_S) is kf.Status.FAILED, transfer
    assert isinstance(transfer.error, kind), transfer
    assert text in str(transfer.error), transfer


def pending(*transfers):
    """They have had a moment in which to end by mistake."""
    transfers[0].wait(0.05)
    assert {transfer.status for transfer in transfers} == {kf.Status.PENDING}, transfers


def move(senders, receivers, request="next", **options):
    """One whole request, between ranks or lists of ranks."""
    senders, receivers = (ranks if isinstance(ranks, list) else [ranks] for ranks in (senders, receivers))
    sends = [rank.send(request) for rank in senders]
    receives = [rank.receive(request, senders[0], **options) for rank in receivers]
    done(*receives, *sends)
    assert all(rank.holds(request) for rank in receivers)
    return receives[0]


def port(address):
    return int(address.rpartition("/")[0].rpartition(":")[2])


def resources(pid="self"):
    """What a process holds. `mappings` counts pools and rings."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    counts = {name: len(os.listdir(f"/proc/{pid}/{path}")) for name, path in (("threads", "task"), ("fds", "fd"))}
    return counts | {"mappings": maps.count("memfd:kvferry")}


def no_more(now, before):
    return all(now[name] <= count for name, count in before.items())
