"""Parses the protocol tables that UCX prints: in a log under `UCX_PROTO_INFO`, or when asked about a worker."""

import math
import re
from dataclasses import dataclass, field

_LINE = re.compile(r"(?:\[(?P<writer>[^\[\]]*:[^\[\]]*)\]\s*)?\|(?P<columns>.*)\|\s*$")
_TITLE = re.compile(r"(?P<endpoint>.*?)cfg#(?P<config>\d+)(?P<operation>.*)")
_SIZES = re.compile(r"(?:\d+[KMGT]?\.\.)?(?:(?P<number>\d+)(?P<unit>[KMGT]?)|inf)")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_LANE = re.compile(r"(?<![\w/:.-])[a-z]\w*/[\w:.-]*")


@dataclass(frozen=True)
class ProtocolRow:
    """A row of a table: how messages of up to `max_bytes` move. A lane is `transport/device`."""

    max_bytes: float
    emulated: bool
    lanes: tuple[str, ...]


@dataclass
class ProtocolTable:
    """The protocols of one operation, on the endpoints that share configuration number `config`."""

    to_self: bool
    config: int
    operation: str
    """UCX's words for the operation and for the kinds of memory."""
    rows: list[ProtocolRow] = field(default_factory=list)

    def protocol_for(self, nbytes: float) -> ProtocolRow | None:
        return next((row for row in self.rows if nbytes <= row.max_bytes), None)


def read_tables(text: str) -> list[ProtocolTable]:
    """Skips lines that belong to no table. The lines of several processes and threads may be interleaved."""
    tables: list[ProtocolTable] = []
    latest: dict[str | None, ProtocolTable] = {}
    for line in text.splitlines():
        match = _LINE.search(line) if "|" in line else None
        if match is None:
            continue
        columns = [column.strip() for column in match["columns"].split("|")]
        title = _TITLE.match(" ".join(columns))
        table = latest.get(match["writer"])
        if title:
            to_self = title["endpoint"].split()[-1:] == ["self"]
            tables.append(ProtocolTable(to_self, int(title["config"]), title["operation"]))
            latest[match["writer"]] = tables[-1]
        elif table and len(columns) == 1 and not table.rows:
            table.operation += f" {columns[0]}"
        elif table and (row := _read_row(columns)):
            table.rows.append(row)
    return tables


def _read_row(columns: list[str]) -> ProtocolRow | None:
    if len(columns) == 4 and columns[0] != "0":  # `UCX_PROTO_INFO=used` first says how often the row was used.
        columns = columns[1:]
    if len(columns) != 3:
        return None
    sizes = _SIZES.fullmatch(columns[0])
    lanes = tuple(dict.fromkeys(_LANE.findall(columns[2])))
    if not sizes or not lanes:
        return None
    max_bytes = int(sizes["number"]) * _UNITS[sizes["unit"]] if sizes["number"] else math.inf
    return ProtocolRow(max_bytes, "software emulation" in columns[1], lanes)
