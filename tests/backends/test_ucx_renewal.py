import os
import resource
from types import SimpleNamespace

import pytest

from kvferry.backends.ucx.renewal import Renewing


class Worker:
    def __init__(self):
        self.lost = self.closed = False
        self.listeners = SimpleNamespace(any_lost=lambda: self.lost)

    def close(self):
        self.closed = True


def test_a_worker_that_listens_outlasts_its_links():
    workers = Renewing(Worker)
    first = workers.take()
    workers.give(first)
    assert workers.take() is first
    assert not first.closed


def test_a_replaced_worker_is_closed_with_its_last_link():
    workers = Renewing(Worker)
    old = workers.take()
    old.lost = True
    assert workers.take() is not old
    assert not old.closed
    workers.give(old)
    assert old.closed


def test_a_replacement_that_cannot_be_made_is_tried_again():
    old, new = Worker(), Worker()
    supply = [old]
    workers = Renewing(supply.pop)
    old.lost = True
    with pytest.raises(IndexError):
        workers.take()
    supply.append(new)
    assert workers.take() is new
    assert old.closed


def test_a_worker_that_made_a_link_with_few_descriptors_left_is_replaced_once_there_are_more():
    workers, limits = Renewing(Worker), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 5, limits[1]))
    try:
        old = workers.take()
        assert workers.take() is old
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    new = workers.take()
    assert new is not old
    assert workers.take() is new
