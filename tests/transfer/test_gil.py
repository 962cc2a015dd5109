"""Between peers that have met, a transfer needs no Python on either side."""

import time
from functools import partial

import pytest

import kvferry as kf
from tests.backends.support import needs_nixl
from tests.transfer.remote import remake, start_remote
from tests.transfer.rig import done, pending, until

LARGE = {"dim": 1 << 13}  # a request is twice the ring
_NIXL = [pytest.mark.slow, needs_nixl]
LINKS = [
    pytest.param({"backend": "shm"}, {}, id="shm"),
    pytest.param({"backend": "staged"}, {}, id="staged"),
    pytest.param({"backend": "tcp"}, {}, id="tcp"),
    pytest.param({"backend": "shm", "checksums": True}, {}, id="shm checksums", marks=pytest.mark.slow),
    pytest.param({"backend": "tcp", "checksums": True}, {}, id="tcp checksums"),
    pytest.param({"backend": "nixl"}, {}, id="nixl", marks=_NIXL),
    pytest.param({"backend": "nixl", "direct": True}, {}, id="nixl direct", marks=_NIXL),
    pytest.param({"backend": "nixl"}, {"UCX_TLS": "tcp"}, id="nixl over tcp", marks=_NIXL),
]
STEPS = {
    "whole": [],
    "by token": [{"tokens": 4}, {"tokens": 8}],
    "by layer": [{"layers": 1}, {"layers": 2}],
}


@pytest.fixture
def remote(stack):
    return partial(start_remote, stack)


def warm(near, far, far_address):
    far.do("send", "to near")
    done(near.receive("to near", far_address))
    far.do("receive", "to far", near.ferry.address)
    done(near.send("to far"))


def both_ways(near, far, far_address, folder):
    """Each way of sending, while `far` holds the GIL: first as the receiver, and then as the sender."""
    warm(near, far, far_address)
    for name, steps in STEPS.items():
        with far.holding_gil(folder, ("receive", name, near.ferry.address)):
            until(partial(near.ferry.receivers_waiting, name))
            sent = near.send(name, streaming=bool(steps))
            for step in steps:
                pending(sent)
                sent.advance(**step)
            done(sent)
        assert far.do("outcome", name) == "DONE"
        assert far.do("holds", name)

        request = f"{name}, back"
        calls = [("send", request, {"streaming": bool(steps)}), *(("advance", request, step) for step in steps)]
        with far.holding_gil(folder, *calls):
            time.sleep(0.03)
            done(got := near.receive(request, far_address))
        assert near.holds(request)
        assert far.do("outcome", request) == "DONE"
    return got.stats


@pytest.mark.parametrize(("options", "environment"), LINKS)
def test_a_transfer_ends_while_one_side_holds_the_gil(rank, remote, tmp_path, monkeypatch, options, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    far = remote(**options, **LARGE)
    stats = both_ways(rank(**options, **LARGE), far, far.address, tmp_path)
    assert not environment or "tcp" in stats.transport


def test_the_mla_planner_needs_no_gil(rank, remote, stack, tmp_path):
    near, far, settings = rank(), remote(), ({"backend": "shm"}, "DeepseekV3ForCausalLM")
    near.ferry = stack.enter_context(remake(near, *settings))
    stats = both_ways(near, far, far.do("become", *settings), tmp_path)
    assert stats.planner == "kvferry.deepseek_mla_latent"


def test_any_dp_group_is_found_while_the_receiver_holds_the_gil(instance, remote, tmp_path):
    far, senders = remote(backend="tcp"), instance("tcp", tp=2, attention_dp=True)
    for number, sender in enumerate(senders):
        far.do("receive", f"warm{number}", senders[0].address)
        done(sender.send(f"warm{number}"))
    with far.holding_gil(tmp_path, ("receive", "r", senders[0].address, {"source_dp_rank": 0})):
        done(senders[1].send("r"))
    assert far.do("outcome", "r") == "DONE"
    assert far.do("holds", "r")


@pytest.mark.slow
def test_a_long_hold_loses_no_peer_and_no_held_offer(rank, remote, tmp_path):
    limits = {"backend": "tcp", "heartbeat_s": 1, "timeout_s": 1}
    near, far = rank(**limits), remote(**limits)
    warm(near, far, far.address)
    peers, sent = near.ferry.dump()["receivers"], near.send("held there")
    near.ferry.hold("held here", far.address)
    with far.holding_gil(tmp_path, ("send", "held here"), ("hold", "held there", near.address)):
        assert sent.wait(4) is kf.Status.PENDING
        assert near.ferry.dump()["receivers"] == peers
        done(near.receive("held here", far.address))
    far.do("receive", "held there", near.address)
    done(sent)
    assert near.holds("held here")
    assert far.do("outcome", "held there") == "DONE"
    assert far.do("holds", "held there")
