"""The outcome of one backend, in one environment set, at one request length."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from kvferry.tools.sweep.plan import EnvironmentSet

Status = Literal["PASS", "NO_DATA", "TRANSFER_ERROR", "TIMEOUT", "MISMATCH"]
UCX_INITIATORS = {"nixl": "generation", "ucx": "context"}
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


def median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def p90(values: Sequence[float]) -> float | None:
    """The 90th percentile, by nearest rank."""
    return sorted(values)[math.ceil(len(values) * 9 / 10) - 1] if values else None
