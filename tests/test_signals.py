"""A signal handler may interrupt any call, and then close or raise."""

import signal
import threading
from contextlib import contextmanager

import pytest

import kvferry as kf


@contextmanager
def on_signal(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def pending_send():
    ferry = kf.Transceiver(kf.PageTable([]), model="m")
    return ferry, ferry.send("r", blocks={}, tokens=1)


def test_close_from_a_handler_that_interrupts_wait():
    ferry, transfer = pending_send()
    with on_signal(ferry.close), ferry:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        assert transfer.wait(20) is kf.Status.CANCELLED


def test_close_from_a_handler_that_interrupts_a_call_with_the_lock(monkeypatch):
    ferry, transfer = pending_send()
    monkeypatch.setattr(ferry._local.ledger, "drain", lambda: signal.raise_signal(signal.SIGUSR1))
    with on_signal(ferry.close), ferry:
        ferry.poll()
        assert transfer.wait(20) is kf.Status.CANCELLED


def test_close_returns_after_an_interrupt_in_mid_call(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ferry, transfer = pending_send()
    monkeypatch.setattr(ferry._sending.machine, "post", interrupt)
    with pytest.raises(KeyboardInterrupt), ferry:
        ferry.send("other", blocks={}, tokens=1)
    assert transfer.status is kf.Status.CANCELLED
