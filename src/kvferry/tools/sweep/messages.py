"""What the driver tells the ranks on their standard input, and what they answer on their standard output.

`srun` carries both between nodes, so a sweep needs no port of its own, and the key is on no command line, in no
environment and in no file.
"""

from msgspec import Struct

from kvferry.tools.sweep.cell import Status
from kvferry.tools.sweep.plan import Workload

PROTOCOL = "1"
MARK = b"kvferry-reply "
REASON_BYTES = 500
"""`srun` splits lines of more than 1024 bytes."""


class Start(Struct, tag=True):
    """Pick a device. Each side's rank 0 opens its pool and Transceiver."""

    workload: Workload
    backend: str
    longest: int
    key: str
    timeout_s: float
    hosts: dict[str, str] | None
    """Each role's node, or None where all ranks share one host."""


class Join(Struct, tag=True):
    """The other ranks open theirs."""

    leaders: dict[str, str]


class Prepare(Struct, tag=True):
    """Context ranks fill blocks and offer them. Generation ranks clear their pools."""

    request: int
    length: int


class Move(Struct, tag=True):
    """Generation ranks receive, and time it. Context ranks wait for the end."""


class Verify(Struct, tag=True):
    """Generation ranks check every byte. It is a step of its own so that it slows no other rank's transfer."""


Command = Start | Join | Prepare | Move | Verify


class Reply(Struct, omit_defaults=True):
    """Each rank answers each command once, in order."""

    status: Status = "PASS"
    reason: str = ""
    address: str = ""
    device: str = ""
    backend: str = ""
    nbytes: int = 0
    seconds: float = 0.0
