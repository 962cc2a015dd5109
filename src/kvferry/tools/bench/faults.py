"""How soon a receiver gets its blocks back from a sender that is frozen or dead."""

import signal
import time
from collections.abc import Iterator

from kvferry.errors import KVFerryError
from kvferry.tools.bench.cases import CASES
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import MIB, Rig
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_HEARTBEAT_S = 2.0
_SIZE_MB = 64


def faults(rig: Rig) -> Iterator[Figure]:
    request = CASES["same"].request(_SIZE_MB * MIB)
    rig.open(CASES["same"], request, heartbeat_s=_HEARTBEAT_S)
    rig.warm_up(request)
    cancelled, abandoned = _begin(rig, request), _begin(rig, request)
    rig.sender.call(RankHost.advance, cancelled, request.tokens - 1)
    frozen = _signal(rig, signal.SIGSTOP)
    yield Figure("cancel, with the sender frozen", rig.receiver.call(_cancel, cancelled) * 1e3, "ms", at_most=50)
    yield Figure("frozen sender noticed", _lost(rig, abandoned) - frozen, "s", at_most=_HEARTBEAT_S)
    _signal(rig, signal.SIGCONT)

    rig.open(CASES["same"], request)
    rig.warm_up(request)
    orphaned = _begin(rig, request)
    rig.sender.call(RankHost.advance, orphaned, request.tokens - 1)
    killed = _signal(rig, signal.SIGKILL)
    yield Figure("killed sender noticed", _lost(rig, orphaned) - killed, "s", at_most=1)
    rig.kill()


def _begin(rig: Rig, request: Request) -> str:
    """A transfer that both sides have posted, and that cannot end while its last token is not ready."""
    id = rig.new_id()
    rig.sender.call(RankHost.send, id, request, streaming=True)
    rig.receiver.call(RankHost.receive, id, rig.source, request)
    rig.sender.call(_await_receivers, id)
    return id


def _signal(rig: Rig, number: signal.Signals) -> float:
    if rig.sender.process is None:
        raise KVFerryError("a sender on another machine cannot be signalled")
    sent = time.monotonic()
    rig.sender.process.send_signal(number)
    return sent


def _lost(rig: Rig, id: str) -> float:
    ended, (outcome,) = rig.receiver.call(RankHost.finish, id)
    if not str(outcome.error).startswith("PeerLostError"):
        raise KVFerryError(f"the transfer should have lost its peer, but ended with {outcome.error or 'DONE'}")
    return ended


@remote
def _await_receivers(station: RankHost, id: str) -> None:
    while not station.only.ferry.receivers_waiting(id):
        if (error := station.transfers[id][0].error) is not None:
            raise error
        time.sleep(0.001)


@remote
def _cancel(station: RankHost, id: str) -> float:
    began = time.monotonic()
    station.transfers[id][0].cancel()
    ended, (outcome,) = station.finish(id)
    if "cancel" not in str(outcome.error).lower():
        raise KVFerryError(f"the transfer should have been cancelled, but ended with {outcome.error or 'DONE'}")
    return ended - began
