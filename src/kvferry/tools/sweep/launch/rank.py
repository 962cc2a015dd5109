"""One rank of a sweep: `python -m kvferry.tools.sweep.launch.rank ROLE [RANK]`. Under `srun`, Slurm gives the rank.

Calls come on standard input, which `srun` carries between nodes. So a sweep needs no port of its own, and the key is
on no command line, in no environment and in no file.
"""

import faulthandler
import ipaddress
import os
import signal
import sys
from typing import NamedTuple

import kvferry as kf
from kvferry.errors import UsageError
from kvferry.process import die_with
from kvferry.tools.sweep.plan import ROLES, Plan, Workload
from kvferry.tools.synthetic.memory import num_torch_gpus
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance, RankHost
from kvferry.tools.synthetic.remote import remote
from kvferry.tools.synthetic.worker import serve


class Moved(NamedTuple):
    backend: str
    nbytes: int
    seconds: float


class SweepRank(RankHost):
    """Every rank of both roles gets the same calls, in the order of these methods: `srun` copies its input to all."""

    def __init__(self, role: str, rank: str = "") -> None:
        super().__init__()
        self._role = role
        self._rank = int(rank or os.environ["SLURM_PROCID"])

    @remote
    def start(self, plan: Plan, backend: str, nixl_plugin: str, key: str, hosts: dict[str, str]) -> tuple[str, str]:
        """Picks a device, and on rank 0 opens the Transceiver. Returns the device and rank 0's address."""
        workload, host = plan.workload, hosts.get(self._role, "127.0.0.1")
        timeout_s = 2 * plan.sweep_s  # later than the sweep's own limits, so that whatever is stuck is called TIMEOUT
        config = kf.TransceiverConfig(
            backend=backend,
            nixl_plugin=nixl_plugin,
            host=_address_to_bind(host),
            advertise_host=host,
            key=key,
            timeout_s=timeout_s,
            heartbeat_s=timeout_s,
            staging_mb=workload.staging_mb or kf.TransceiverConfig.staging_mb,
        )
        device = self._pick_device(workload, one_host=not hosts)
        side, salt = workload.side(self._role), ROLES.index(self._role)
        self._instance = Instance(workload.geometry, side, plan.lengths[-1], device, config, salt)
        return device, self.open(self._instance, [0]) if self._rank == 0 else ""

    @remote
    def join(self, leaders: dict[str, str]) -> None:
        """Opens the other ranks' Transceivers."""
        self._source = leaders["context"]
        if self._rank > 0:
            self.open(self._instance, [self._rank], leaders[self._role])

    @remote
    def prepare(self, request: Request) -> None:
        self._has_received = False
        if self._role == "context":
            self.fill(request)
            self.send(str(request.seed), request)
        else:
            self.clear()

    @remote
    def move(self, request: Request) -> Moved:
        """Generation ranks receive, and time it. Context ranks wait for the end. Raises if the transfer fails."""
        seconds = 0.0
        if self._role == "context":
            _, (outcome,) = self.finish(str(request.seed))
        else:
            seconds, (outcome,) = self.timed_receive(str(request.seed), self._source, request)
        if outcome.error:
            raise kf.KVFerryError(outcome.error)
        self._has_received = self._role == "generation"
        return Moved(outcome.backend, self.only.pool.nbytes(request), seconds)

    @remote
    def verify(self, request: Request) -> list[str]:
        """Finds wrong bytes. It is a call of its own so that it slows no other rank's transfer."""
        return self.faults(request) if self._has_received else []

    def _pick_device(self, workload: Workload, one_host: bool) -> str:
        num_gpus = 0 if workload.memory == "host" else num_torch_gpus()
        if num_gpus == 0:
            if workload.memory == "gpu":
                raise UsageError("hardware.memory is gpu, but torch is missing or finds no GPU")
            return "cpu"
        if one_host:
            index = workload.ranks.index((self._role, self._rank)) % num_gpus
        else:
            index = 0 if "SLURM_GPUS_PER_TASK" in os.environ else self._rank
        if index >= num_gpus:
            raise UsageError(f"each rank needs a GPU of its own, but the job has only {num_gpus} on this node")
        import torch

        torch.cuda.set_device(index)
        return f"cuda:{index}"


def _address_to_bind(host: str) -> str:
    """A node's name often means loopback on the node itself, so only a numeric address is bound as it is."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return "0.0.0.0"


if __name__ == "__main__":
    die_with(os.getppid(), signal.SIGKILL)
    faulthandler.enable()
    serve(SweepRank(*sys.argv[1:]))
