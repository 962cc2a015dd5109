"""How soon a receiver gets its blocks back from a sender that is frozen or dead."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from kvferry.errors import KVFerryError
from kvferry.tools.bench.cases import SAME
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import MIB, ProcessPair, post
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote

_HEARTBEAT_S = 2.0


def faults(pair: ProcessPair) -> Iterator[Figure]:
    cancelled, abandoned = _start_streams(pair, 2, heartbeat_s=_HEARTBEAT_S)
    frozen = _signal_sender(pair, signal.SIGSTOP)
    yield Figure("cancel, with the sender frozen", pair.receiver.call(_cancel, cancelled) * 1e3, "ms", at_most=50)
    noticed = pair.receiver.call(_await_error, abandoned, "PeerLostError")
    yield Figure("frozen sender noticed", noticed - frozen, "s", at_most=_HEARTBEAT_S)
    _signal_sender(pair, signal.SIGCONT)

    (orphaned,) = _start_streams(pair, 1)
    killed = _signal_sender(pair, signal.SIGKILL)
    noticed = pair.receiver.call(_await_error, orphaned, "PeerLostError")
    yield Figure("killed sender noticed", noticed - killed, "s", at_most=1)
    pair.kill()


def _start_streams(pair: ProcessPair, count: int, **overrides: Any) -> list[str]:
    """Transfers whose two sides have met. The first has all but its last token ready, so none can end."""
    pair.open(SAME, SAME.request(64 * MIB), **overrides)
    pair.warm_up()
    ids = [pair.post_send(streaming=True) for _ in range(count)]
    for id in ids:
        pair.receiver.call(post, id)
        pair.sender.call(_await_receiver, id)
    pair.call_both(_hide_warnings)
    pair.sender.call(RankHost.advance, ids[0], pair.request.tokens - 1)
    return ids


def _signal_sender(pair: ProcessPair, number: signal.Signals) -> float:
    if pair.sender.process is None:
        raise KVFerryError("a sender on another machine cannot be signalled")
    sent = time.monotonic()
    pair.sender.process.send_signal(number)
    return sent


@remote
def _hide_warnings(host: RankHost) -> None:
    """This row makes transfers fail, and their warnings would read as a fault of the machine."""
    if "KVFERRY_LOG" not in os.environ:
        logging.getLogger("kvferry").setLevel(logging.ERROR)


@remote
def _await_receiver(host: RankHost, id: str) -> None:
    transfer = host.transfers[id][0]
    while not host.only.ferry.receivers_waiting(id):
        if transfer.error is not None:
            raise transfer.error
        time.sleep(0.001)


@remote
def _cancel(host: RankHost, id: str) -> float:
    began = time.monotonic()
    host.transfers[id][0].cancel()
    return _await_error(host, id, "CANCELLED") - began


@remote
def _await_error(host: RankHost, id: str, expected: str) -> float:
    ended, (outcome,) = host.finish(id)
    if expected.lower() not in str(outcome.error).lower():
        raise KVFerryError(f"the transfer should have ended with {expected}, but ended with {outcome.error or 'DONE'}")
    return ended
