"""A failure is kept for the sending ranks that have yet to be met."""

from types import SimpleNamespace

import pytest

from kvferry.native.events import NeedAborts
from kvferry.transfer.recv.aborts import Aborts


@pytest.fixture
def timers():
    return []


@pytest.fixture
def aborts(timers):
    reactor = SimpleNamespace(call_later=lambda _, callback: timers.append(callback))
    return Aborts(core=None, reactor=reactor, timeout_s=60)


def failure(request_id, told=()):
    return NeedAborts("instance", "entry", request_id, ("PeerCancelledError", "cancelled"), list(told))


def test_a_reused_id_is_kept_for_a_timeout_of_its_own(aborts, timers):
    aborts.add(failure("r"), [])
    aborts.add(failure("r"), [])
    timers[0]()
    assert aborts.untold(["late"]) == ["late"]
    timers[1]()
    assert aborts.untold(["late"]) == []


def test_a_reused_id_counts_as_the_newest_failure(aborts):
    aborts.add(failure("r"), [])
    aborts.add(failure("other", told=["late"]), [])
    aborts.add(failure("r"), [])
    assert aborts.untold(["late"]) == ["late"]
