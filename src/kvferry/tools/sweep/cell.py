"""The outcome of one backend, in one environment set, at one request length."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

from kvferry.deployment.nixl_plugin import DEFAULT_PLUGIN
from kvferry.tools.sweep.plan import EnvironmentSet

Status = Literal["PASS", "NO_DATA", "TRANSFER_ERROR", "TIMEOUT", "MISMATCH"]
_UCX_INITIATORS = {"nixl": "generation", "ucx": "context"}
"""The backends that run over UCX, each with the side that starts an operation, and so logs its protocol."""


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=get_args(Status).index, default="NO_DATA")


class Sample(Struct, frozen=True, array_like=True):
    """One verified request on one generation rank, from `receive` until DONE."""

    request: int
    rank: int
    nbytes: Annotated[int, Meta(ge=0)]
    seconds: Annotated[float, Meta(gt=0)]

    @property
    def rate(self) -> float:
        """In GB/s, of 1e9 bytes."""
        return self.nbytes / self.seconds / 1e9


class Cell(Struct, frozen=True):
    set: EnvironmentSet
    backend: str
    length: Annotated[int, Meta(gt=0)]
    status: Status
    reason: str = ""
    samples: tuple[Sample, ...] = ()
    used: str = ""
    """The backend that moved the bytes, which `auto` leaves open."""
    memory: str = ""
    """`host` or `cuda`, on the generation side."""
    logs: tuple[str, ...] = ()
    """The names of the logs that tell UCX's transport."""
    nixl_plugin: str = DEFAULT_PLUGIN
    """The plugin, if NIXL moved the bytes."""
    rounds: tuple[int, ...] = ()
    """The round of each timed request. It is empty in results that were stored without rounds."""
    num_pending: int = 0
    """The timed requests that are still to run. A failure leaves none."""
    timed_s: float = 0.0
    """The wall-clock time of the timed requests so far, with their filling and verifying."""
    short_of_time: bool = False
    """Whether a time limit has cost it rounds or requests."""

    @property
    def ucx_initiator(self) -> str | None:
        """The side whose logs tell UCX's transport, if UCX moved the bytes."""
        return _UCX_INITIATORS.get(self.used) if self.nixl_plugin == DEFAULT_PLUGIN else None

    @property
    def over_ucx(self) -> bool:
        return self.ucx_initiator is not None

    @property
    def settled(self) -> bool:
        """Whether a rerun keeps it. Wrong bytes stay on record: a lucky retry would not make them right."""
        return self.status in ("PASS", "MISMATCH")

    @property
    def key(self) -> tuple[str, str, int]:
        return self.set.name, self.backend, self.length

    @property
    def rate(self) -> float | None:
        """The median over ranks and requests."""
        return median([sample.rate for sample in self.samples])

    @property
    def ranks(self) -> list[int]:
        return sorted({sample.rank for sample in self.samples})

    def requests(self) -> list[list[Sample]]:
        grouped: dict[int, list[Sample]] = {}
        for sample in self.samples:
            grouped.setdefault(sample.request, []).append(sample)
        return list(grouped.values())

    def latencies_ms(self) -> list[float]:
        """Each request's time on its slowest rank."""
        return [1000 * max(sample.seconds for sample in request) for request in self.requests()]

    def rates_by_round(self) -> dict[int, float]:
        """Each round's median over ranks and requests."""
        rates: dict[int, list[float]] = {}
        for sample in self.samples:
            if 0 <= sample.request < len(self.rounds) and sample.nbytes:
                rates.setdefault(self.rounds[sample.request], []).append(sample.rate)
        return {number: statistics.median(of_round) for number, of_round in rates.items()}

    def extended(self, share: "Cell", round_number: int, num_requests: int) -> "Cell":
        """This cell with the outcome of its next `num_requests` requests."""
        described = share if share.used or not self.used else self
        return replace(
            described,
            status=share.status,
            reason=share.reason,
            samples=self.samples + share.samples,
            logs=self.logs + share.logs,
            timed_s=self.timed_s + share.timed_s,
            short_of_time=self.short_of_time,
            rounds=self.rounds + (round_number,) * num_requests,
            num_pending=self.num_pending - num_requests if share.status == "PASS" else 0,
        )


def median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def percentile(values: Sequence[float], percent: int) -> float | None:
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None
