"""Which transport carried a cell's payload, from what UCX printed in the ranks' logs."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvferry.backends.ucx.tables import ProtocolRow, ProtocolTable, read_tables
from kvferry.tools.sweep.cell import Cell
from kvferry.tools.sweep.store import Store

_IGNORED_SETTING = re.compile(r"UCX +WARN +(unused environment variables?: .+|[\w ]+ '.+?' (?:is|are) not available)")
_READS = ("ucp_get", "rendezvous data fetch")
_WRITES = ("ucp_put", "rendezvous data send", "tagged message by ucp_tag_send* from")


class UcxLog(NamedTuple):
    tables: list[ProtocolTable]
    ignored_settings: list[str]
    """UCX goes on without a misspelt variable, or a transport or device that is absent, and only warns."""


def read_log(store: Store, name: str) -> UcxLog:
    text = (store.read(store.logs / name) or b"").decode(errors="replace")
    if text and not text.endswith("\n"):
        store.problems.append(f"logs/{name} is truncated")
    return UcxLog(read_tables(text), _IGNORED_SETTING.findall(text))


def transport_and_flags(cell: Cell, logs: list[UcxLog]) -> tuple[str, list[str]]:
    if cell.used == "nixl" and not cell.over_ucx:
        return cell.nixl_plugin.lower(), []
    if not cell.over_ucx:
        fell_back = cell.backend != "tcp" and cell.used == "tcp"
        return cell.used, ["TCP fallback"] if fell_back else []
    nbytes = max((sample.nbytes for sample in cell.samples), default=2**30)
    protocols = _payload_protocols([table for log in logs for table in log.tables], cell.memory, nbytes)
    used = {(lane.partition("/")[0], protocol.emulated) for protocol in protocols for lane in protocol.lanes}
    flags = []
    if any(emulated for _, emulated in used):
        flags.append("software emulation")
    if any(name == "tcp" for name, _ in used):
        flags.append("TCP fallback")
    if not used:
        flags.append("no UCX protocol table in the logs")
    flags += dict.fromkeys(f"UCX says: {warning}" for log in logs for warning in log.ignored_settings)
    return ",".join(sorted(f"{name}(sw-emul)" if emulated else name for name, emulated in used)), flags


def _payload_protocols(tables: Iterable[ProtocolTable], memory: str, nbytes: int) -> list[ProtocolRow]:
    """How payloads of `nbytes` moved, for a pool in `memory` (`host` or `cuda`).

    UCX also prints tables for control messages, for a process's path to itself, and for the small writes that it
    prepares on every new endpoint. So of the tables towards a peer, those for the pool's kind of memory beat others
    (staging may lie elsewhere), and then reads beat sends: NIXL reads, and only UCXX sends tagged messages.
    """

    def priority(table: ProtocolTable) -> tuple[bool, bool]:
        same_memory = ("cuda" in table.operation) == (memory == "cuda")
        return same_memory, any(words in table.operation for words in _READS)

    to_peers = [table for table in tables if table.rows and not table.to_self]
    candidates = [table for table in to_peers if any(words in table.operation for words in _READS + _WRITES)]
    best = max(map(priority, candidates), default=None)
    protocols = (table.protocol_for(nbytes) for table in candidates if priority(table) == best)
    return [protocol for protocol in protocols if protocol]
