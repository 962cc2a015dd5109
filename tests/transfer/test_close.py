"""close() ends everything and leaves nothing; until then any thread or task may use a Transceiver."""

import asyncio
import gc
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvferry as kf
from tests.transfer.rig import Event, Rank, done, failed, move, no_more, port, resources, until


def test_closing_a_sender_cancels_its_sends_and_tells_its_receivers(pair, backend):
    sender, receiver = pair(backend)
    outs = [sender.send("streams", streaming=True), sender.send("queued", stream=Event()), sender.send("unasked")]
    incs = [receiver.receive(request, sender) for request in ("streams", "queued", "unsent")]
    until(lambda: sender.ferry.receivers_waiting("unsent"))
    sender.ferry.close()
    assert {out.status for out in outs} == {kf.Status.CANCELLED}
    assert sender.ferry.poll() == outs
    failed(incs[0], kf.PeerCancelledError)
    failed(incs[1], kf.PeerCancelledError)
    failed(incs[2], kf.PeerLostError, "has closed")


def test_closing_a_receiver_cancels_its_receives_and_declines_its_holds(pair, backend):
    sender, receiver = pair(backend)
    outs = [sender.send("streams", streaming=True), sender.send("held")]
    inc = receiver.receive("streams", sender)
    receiver.ferry.hold("held", sender.address)
    until(lambda: "holds" in sender.waiting_for("held"))
    receiver.ferry.close()
    assert inc.status is kf.Status.CANCELLED
    failed(outs[0], kf.PeerCancelledError, "cancelled")
    failed(outs[1], kf.PeerCancelledError, "declined")


def test_a_sender_may_close_as_soon_as_it_is_done(rank, backend):
    receiver = rank(backend)
    for _ in range(3):
        sender = rank(backend)
        inc = receiver.receive("r", sender)
        done(sender.send("r"))
        sender.ferry.close()
        done(inc)


def test_a_closed_transceiver_refuses_new_work_and_frees_its_port(pair, rank):
    sender, receiver = pair()
    inc = move(sender, receiver)
    for _ in range(2):
        sender.ferry.close()
        receiver.ferry.close()
    inc.cancel()
    for call in (sender.send, lambda r: receiver.receive(r, sender), lambda r: receiver.ferry.hold(r, sender.address)):
        with pytest.raises(kf.UsageError, match="closed"):
            call("r")
    assert port(rank(port=port(sender.address)).address) == port(sender.address)


@pytest.mark.parametrize("step", [None, "Welcome", "Open", "Opened", "Offer", "Commit"])
def test_nothing_outlives_close(backend, tap, step):
    def use():
        sender, receiver = (Rank(backend, dim=2048, checksums=True) for _ in range(2))
        with sender.ferry, receiver.ferry:
            tap.dam(step)
            transfers = sender.send("r"), receiver.receive("r", sender)
            tap.caught() if step else done(*transfers)
        tap.release()

    use()  # a library may start something once for the whole process
    gc.collect()
    before = resources()
    use()
    until(lambda: gc.collect() is not None and no_more(resources(), before))


def test_close_lets_go_of_threads_descriptors_and_rings_while_the_object_lives(pair, rank):
    for backend in ("shm", "staged", "tcp"):
        gc.collect()
        before = resources()
        ranks = pair(backend, dim=2048)
        move(*ranks)
        for each in ranks:
            each.ferry.close()
        pools = 0 if backend == "staged" else 2  # each has a mapping and two descriptors
        allowed = before | {"mappings": before["mappings"] + pools, "fds": before["fds"] + 2 * pools}
        until(lambda allowed=allowed: no_more(resources(), allowed))


def test_a_program_that_never_closes_still_exits_and_tells_its_peer(rank):
    sender = rank("tcp")
    out = sender.send("r", streaming=True)
    out.advance(layers=1)
    program = f"""
from tests.transfer.rig import Rank, until
rank = Rank("tcp")
rank.receive("r", {sender.address!r})
until(lambda: not rank.clean())
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    failed(out, kf.PeerCancelledError)


def test_transfers_can_be_awaited(pair, backend):
    sender, receiver = pair(backend)

    async def main():
        inc, doomed = receiver.receive("r", sender), receiver.receive("doomed", sender, [6, 7])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(inc, 0.01)
        asyncio.get_running_loop().call_later(0.01, doomed.cancel)
        return await asyncio.gather(inc, sender.send("r"), doomed), await inc

    assert asyncio.run(main()) == ([kf.Status.DONE, kf.Status.DONE, kf.Status.CANCELLED], kf.Status.DONE)
    assert receiver.holds("r")


def test_close_wakes_every_thread_that_waits(pair):
    sender, _ = pair()
    outs = [sender.send(f"r{n}") for n in range(4)]
    with ThreadPoolExecutor(4) as threads:
        waits = threads.map(lambda out: out.wait(60), outs)
        outs[0].wait(0.05)
        sender.ferry.close()
        assert list(waits) == [kf.Status.CANCELLED] * 4


def test_many_threads_share_two_transceivers(pair, backend):
    sender, receiver = pair(backend)

    def work(slot):
        rng, polled = random.Random(slot), []
        for number in range(40):
            request = f"{slot}-{number}"
            out, inc = sender.send(request, [slot]), receiver.receive(request, sender, [slot])
            if rng.random() < 0.2:
                rng.choice([out, inc]).cancel()
                assert kf.Status.PENDING not in (out.wait(30), inc.wait(30))
            else:
                done(*rng.sample([out, inc], 2))
            assert inc.status is not kf.Status.DONE or receiver.holds(request, [slot])
            polled += receiver.ferry.poll()
        return polled

    with ThreadPoolExecutor(8) as threads:
        polled = [transfer.id for some in threads.map(work, range(8)) for transfer in some]
    assert len(polled) == len(set(polled)) == 8 * 40


CLOSE_INSIDE_LOGGING = """
import logging, signal
from tests.transfer.rig import Rank

class Interrupted(logging.Handler):
    def emit(self, record):
        if record.name == "engine":
            signal.raise_signal(signal.SIGTERM)

rank = Rank()
logging.basicConfig(level=logging.DEBUG, handlers=[Interrupted()])
signal.signal(signal.SIGTERM, lambda *_: rank.ferry.close())
sent = rank.send("r")
logging.getLogger("engine").info("the handler's lock is held")
print(sent.status.name)
"""


def test_a_signal_handler_may_close_while_its_thread_is_logging():
    command, root = [sys.executable, "-c", CLOSE_INSIDE_LOGGING], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=30)
    assert result.stdout == "CANCELLED\n", result.stderr
