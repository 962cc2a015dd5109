"""What the scheduler's half of the connector tells the workers' halves."""

import copy
import logging
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvferry.engines.vllm.identity import Origin

logger = logging.getLogger("vllm.kvferry")

ADDRESSES_CALL = "kvferry_addresses"
"""The connector gives the engine core a method of this name, by which the API server asks where the ranks are."""


def adopt_library_log() -> None:
    """The library's lines get vLLM's handlers and level, unless the operator has given them handlers of their own."""
    library = logging.getLogger("kvferry")
    if not library.handlers:
        library.parent = logger
        library.setLevel(library.level)  # forgets which levels were enabled


class SideStart(NamedTuple):
    """A transfer that goes by number. It is a receive if its arguments have a `source`."""

    purpose: Literal["notice", "stream", "turn"]
    request_id: str
    arguments: dict[str, Any]
    origin: Origin = Origin()


class SideEnd(NamedTuple):
    """Its end on one worker."""

    number: int
    outcome: str
    reason: str = ""
    aux: dict[str, Any] | None = None


class Chunk(NamedTuple):
    """What a step computes of a stream."""

    blocks: dict[str, list[int]]
    num_scheduled: int
    num_ready: int
    """How many of the request's tokens may cross after the step."""
    is_last: bool


@dataclass
class StepCommands:
    """What the scheduler asks of every worker in one step, by vLLM's request id or a side transfer's number."""

    transfers: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)
    """The request's id, `send` or `receive`, and that call's arguments."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """The Origin of each of those requests."""
    optional: list[str] = field(default_factory=list)
    """Those of the loads for which any failure is a miss."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Loads to report as failed without trying, and why. This is the only way to reach vLLM's failure policy."""
    releases: list[str] = field(default_factory=list)
    """Loads that missed their offer, and may now be reported as ended. See `misses`."""
    cancels: list[str] = field(default_factory=list)
    holds: list[tuple[str, str]] = field(default_factory=list)
    declines: list[tuple[str, str]] = field(default_factory=list)
    """Both by an offer's id and source."""
    computing: list[str] = field(default_factory=list)
    """Requests in this step that may be offered later. An offer waits for the last step that listed its request."""
    forget: list[str] = field(default_factory=list)
    """Requests once listed in `computing` that have finished without an offer."""
    side_starts: dict[int, SideStart] = field(default_factory=dict)
    notices: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The `aux` that completes each."""
    chunks: dict[int, Chunk] = field(default_factory=dict)
    side_cancels: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def take(self) -> "StepCommands":
        """Move all commands to a new object."""
        taken = copy.copy(self)
        vars(self).update(vars(StepCommands()))
        return taken
