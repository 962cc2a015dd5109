"""Which transport UCX chose, from the tables that `UCX_PROTO_INFO` makes it print."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LINE = re.compile(r"(?:\[(?P<writer>[^\[\]]*:[^\[\]]*)\]\s*)?\|(?P<columns>.*)\|\s*$")
_RANGE = re.compile(r"(?:\d+[KMGT]?\.\.)?(?:(?P<number>\d+)(?P<unit>[KMGT]?)|inf)")
_LANE = re.compile(r"(?<![\w/:.-])([a-z]\w*)/")
_IGNORED = re.compile(r"UCX +WARN +(unused environment variables?: .+|[\w ]+ '.+?' (?:is|are) not available)")
_READS = ("ucp_get", "rendezvous data fetch")
_WRITES = ("ucp_put", "rendezvous data send", "tagged message by ucp_tag_send* from")


@dataclass(frozen=True)
class Protocol:
    """One row of a table: how messages of up to `largest` bytes move."""

    largest: float
    description: str
    lanes: tuple[str, ...]

    @property
    def emulated(self) -> bool:
        return "software emulation" in self.description

    @property
    def names(self) -> list[str]:
        return [f"{lane}(sw-emul)" if self.emulated else lane for lane in self.lanes]


@dataclass
class Table:
    """`title` names the endpoint, the operation and the two kinds of memory."""

    title: str
    rows: list[Protocol] = field(default_factory=list)

    @property
    def endpoint(self) -> str:
        return self.title.partition("cfg#")[0]

    @property
    def operation(self) -> str:
        return self.title.partition("cfg#")[2]


def read_tables(log: str) -> list[Table]:
    """Several processes and threads may share the log. Lines that are not rows of a table are passed over."""
    tables: list[Table] = []
    current: dict[str | None, Table] = {}
    for line in log.splitlines():
        if "|" not in line or not (match := _LINE.search(line)):
            continue
        writer, columns = match["writer"], [column.strip() for column in match["columns"].split("|")]
        if re.search(r"cfg#\d", columns[0]):
            tables.append(Table(" ".join(columns)))
            current[writer] = tables[-1]
        elif (table := current.get(writer)) is None:
            continue
        elif len(columns) == 1 and not table.rows:
            table.title += f" {columns[0]}"
        elif row := _row(columns):
            table.rows.append(row)
    return tables


def ignored_settings(log: str) -> list[str]:
    """UCX goes on without a misspelt variable, or a transport or device that is absent, and only warns."""
    return _IGNORED.findall(log)


def _row(columns: list[str]) -> Protocol | None:
    """`UCX_PROTO_INFO=used` puts a column of counts first."""
    if len(columns) not in (3, 4) or columns[:-3] == ["0"] or not (sizes := _RANGE.fullmatch(columns[-3])):
        return None
    largest = int(sizes["number"]) * 1024 ** " KMGT".index(sizes["unit"] or " ") if sizes["number"] else math.inf
    lanes = tuple(dict.fromkeys(_LANE.findall(columns[-1])))
    return Protocol(largest, columns[-2], lanes) if lanes else None


def chosen(tables: Iterable[Table], memory: str, nbytes: int) -> list[Protocol]:
    """How a process's payloads of `nbytes` moved, when its pool lies in `memory` (`host` or `cuda`).

    UCX also prints tables for control messages, for a process's path to itself, and for the small writes that it
    prepares on every new endpoint. So of the tables towards a peer, those for the pool's kind of memory beat others
    (staging may lie elsewhere), and then reads beat sends: NIXL reads, and only UCXX sends tagged messages.
    """

    def weight(table: Table) -> tuple[bool, bool]:
        return ("cuda" in table.operation) == (memory == "cuda"), any(word in table.operation for word in _READS)

    payload = [
        table
        for table in tables
        if table.rows
        and table.endpoint.split()[-1:] != ["self"]
        and any(word in table.operation for word in _READS + _WRITES)
    ]
    best = max(map(weight, payload), default=None)
    rows = (next((row for row in t.rows if nbytes <= row.largest), None) for t in payload if weight(t) == best)
    return [row for row in rows if row is not None]
