"""One rank of a sweep: `python -m kvferry.tools.sweep.rank PROTOCOL ROLE [RANK]`, obeying its standard input."""

import ctypes
import faulthandler
import ipaddress
import os
import signal
import sys
import traceback
from importlib.util import find_spec

import msgspec

import kvferry as kf
from kvferry.errors import UsageError
from kvferry.native.gpus import num_gpus
from kvferry.tools.sweep.messages import (
    MARK,
    PROTOCOL,
    REASON_BYTES,
    Command,
    Join,
    Move,
    Prepare,
    Reply,
    Start,
    Verify,
)
from kvferry.tools.sweep.plan import ROLES
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import Instance, RankHost

_PR_SET_PDEATHSIG = 1


class Rank:
    def __init__(self, role: str, rank: int) -> None:
        self._role, self._rank = role, rank
        self._station = RankHost()
        self._arrived = False

    def obey(self, command: Command) -> Reply:
        station = self._station
        match command:
            case Start():
                self._instance = _instance(command, self._role, self._rank)
                address = station.open(self._instance, [0]) if self._rank == 0 else ""
                return Reply(device=self._instance.device, address=address)
            case Join(leaders):
                self._source = leaders["context"]
                if self._rank > 0:
                    station.open(self._instance, [self._rank], leaders[self._role])
            case Prepare(number, length):
                self._request, self._arrived = Request(length, seed=number), False
                if self._role == "context":
                    station.fill(self._request)
                    station.send(str(number), self._request)
                else:
                    station.clear()
            case Move():
                return self._move(str(self._request.seed))
            case Verify():
                if self._arrived and (faults := station.faults(self._request)):
                    return Reply("MISMATCH", faults[0].removeprefix(f"rank {self._rank}, "))
        return Reply()

    def close(self) -> None:
        self._station.close()

    def _move(self, id: str) -> Reply:
        if self._role == "context":
            seconds, (outcome,) = 0.0, self._station.finish(id)[1]
        else:
            seconds, (outcome,) = self._station.timed_receive(id, self._source, self._request)
        if outcome.error:
            return Reply("TRANSFER_ERROR", outcome.error)
        self._arrived = self._role == "generation"
        return Reply(
            backend=outcome.backend or "", nbytes=self._station.only.pool.nbytes(self._request), seconds=seconds
        )


def _instance(start: Start, role: str, rank: int) -> Instance:
    workload, host = start.workload, start.hosts[role] if start.hosts else "127.0.0.1"
    config = kf.TransceiverConfig(
        backend=start.backend,
        host=_listen_on(host),
        advertise_host=host,
        key=start.key,
        timeout_s=start.timeout_s,
        heartbeat_s=start.timeout_s,
        staging_mb=workload.staging_mb or kf.TransceiverConfig.staging_mb,
    )
    device = _device(start, role, rank)
    return Instance(workload.geometry, workload.side(role), start.longest, device, config, salt=ROLES.index(role))


def _listen_on(host: str) -> str:
    """A node's name often means loopback on the node itself, so only an address is bound as it is."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return "0.0.0.0"


def gpu_count() -> int:
    """The GPUs that torch can use. Without a driver, torch is not even imported."""
    if num_gpus() == 0 or find_spec("torch") is None:
        return 0
    import torch

    return int(torch.cuda.device_count())


def _device(start: Start, role: str, rank: int) -> str:
    memory = start.workload.memory
    count = 0 if memory == "host" else gpu_count()
    if count == 0:
        if memory == "gpu":
            raise UsageError("hardware.memory is gpu, but torch is missing or finds no GPU")
        return "cpu"
    if start.hosts is None:
        index = start.workload.ranks.index((role, rank)) % count
    else:
        index = 0 if "SLURM_GPUS_PER_TASK" in os.environ else rank
    if index >= count:
        raise UsageError(f"each rank needs a GPU of its own, but the job has only {count} on this node")
    import torch

    torch.cuda.set_device(index)
    return f"cuda:{index}"


def main(protocol: str, role: str, rank: str = "") -> None:
    if protocol != PROTOCOL:
        sys.exit("the kvferry on this node and the one that runs the sweep are of different versions")
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    replies = os.dup(1)
    os.dup2(2, 1)  # UCX prints its tables on standard output.
    worker = Rank(role, int(rank or os.environ["SLURM_PROCID"]))
    for line in sys.stdin.buffer:
        try:
            reply = worker.obey(msgspec.json.decode(line, type=Command))
        except Exception as error:  # Whatever it is, it is this cell's result.
            traceback.print_exc()
            reply = Reply("TRANSFER_ERROR", f"{type(error).__name__}: {error}")
        if reply.reason:
            print(f"{reply.status}: {reply.reason}", file=sys.stderr, flush=True)
        reply.reason = " ".join(reply.reason.split()).encode(errors="replace")[:REASON_BYTES].decode(errors="ignore")
        libc.fflush(None)
        os.write(replies, MARK + msgspec.json.encode(reply) + b"\n")
    worker.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
