"""What the scheduler's half of the connector tells the workers' halves."""

import logging
from dataclasses import dataclass, field
from typing import Any

from kvferry.engines.ticket import Ticket

logger = logging.getLogger("vllm.kvferry")

ADDRESSES_CALL = "kvferry_addresses"
"""The connector gives the engine core a method of this name, by which the API server asks where the ranks are."""


def adopt_library_log() -> None:
    """The library's lines get vLLM's handlers and level, unless the operator has given them handlers of their own."""
    library = logging.getLogger("kvferry")
    if not library.handlers:
        library.parent = logger
        library.setLevel(library.level)  # forgets which levels were enabled


@dataclass
class StepCommands:
    """What the scheduler asks of every worker in one step, by vLLM's request id."""

    transfers: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)
    """The request's id, `send` or `receive`, and that call's arguments."""
    origins: dict[str, Any] = field(default_factory=dict)
    """The Origin of each of those requests."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Loads to report as failed without trying, and why. This is the only way to reach vLLM's failure policy."""
    releases: list[str] = field(default_factory=list)
    """Loads that missed their offer, and may now be reported as ended. See `misses`."""
    cancels: list[str] = field(default_factory=list)
    holds: list[Ticket] = field(default_factory=list)
    declines: list[Ticket] = field(default_factory=list)
    computing: list[str] = field(default_factory=list)
    """Requests in this step that may be offered later. An offer waits for the last step that listed its request."""
    forget: list[str] = field(default_factory=list)
    """Requests once listed in `computing` that have finished without an offer."""

    def __bool__(self) -> bool:
        return any(vars(self).values())
