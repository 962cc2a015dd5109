"""A worker's address, and the command that starts it."""

import os
import shlex
import shutil
import socket
from dataclasses import dataclass, field

from kvferry.errors import KVFerryError


@dataclass(frozen=True)
class Planned:
    """One worker. As text, it is the line that starts it in a shell."""

    role: str
    address: str
    command: list[str] = field(default_factory=list)
    """Empty for a worker that somebody else runs."""
    variables: dict[str, str] = field(default_factory=dict)
    reservations: list[socket.socket] = field(default_factory=list)
    """Keep others off its ports while the worker starts, or is down."""

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*variables, shlex.join(self.command)])


def executable(engine: str) -> str:
    variable = f"KVFERRY_{engine.upper()}"
    named = os.environ.get(variable)
    if path := shutil.which(named or engine):
        return path
    if named:
        raise KVFerryError(f"{variable} is {named!r}, which is not an executable")
    raise KVFerryError(
        f"--engine {engine} needs the {engine} command on PATH or in {variable}, with kvferry installed beside it"
    )
