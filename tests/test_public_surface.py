"""All that the last release made public is still there, and the plug-ins of its manual still move bytes."""

import abc
import dataclasses
import enum
import json
import subprocess
import sys

import pytest

import kvferry as kf
from kvferry.backends import Backend, Ring
from kvferry.cli.commands import bench
from tests.release import ROOT
from tests.release.surface import breaks, describe, describe_class, describe_value

RELEASED = json.loads((ROOT / "tests/release/surface.json").read_text())


def test_nothing_that_was_released_is_gone_or_changed():
    assert breaks(RELEASED, describe(RELEASED)) == []


def test_breaks_planted_in_the_package_are_caught(monkeypatch):
    monkeypatch.setattr(kf, "__all__", [name for name in kf.__all__ if name != "verdict"])
    monkeypatch.setattr(kf, "BusyError", type("BusyError", (Exception,), {}))
    monkeypatch.setattr(kf.Transceiver, "hold", lambda self, request, source: None)
    monkeypatch.setattr(Ring, "slots_in_use", property(lambda self: self.absent))
    monkeypatch.setattr(Backend, "__abstractmethods__", Backend.__abstractmethods__ | {"close"})
    monkeypatch.setattr(bench, "command", lambda: None)
    assert {
        "kvferry.verdict: is gone",
        "kvferry.BusyError: no longer derives from KVFerryError",
        "kvferry.Transceiver.hold: parameter request is now required",
        "kvferry.backends.Ring.slots_in_use: is gone",
        "kvferry.backends.Backend: close is now abstract",
        "$ kvferry bench --row: is gone",
    } <= set(breaks(RELEASED, describe(RELEASED)))


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=3, *, e=4, c=2: None, True),
        (lambda a=0, b=1, c=2, **more: None, True),
        (lambda a, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        ("no function", False),
    ],
)
def test_a_signature_may_only_accept_more(function, compatible):
    released = {"f": describe_value(lambda a, b=1, *, c=2: None)}
    assert (breaks(released, {"f": describe_value(function)}) == []) is compatible


def record(*fields, frozen=True):
    return dataclasses.make_dataclass("C", [(name, int, 0) for name in fields], frozen=frozen)


def interface(method):
    return type("C", (abc.ABC,), {"run": abc.abstractmethod(method)})


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        (record("a", "b"), record("a", "b", "c"), True),
        (record("a", "b"), record("a"), False),
        (record("a", "b"), record("b", "a"), False),
        (record("a"), record("a", frozen=False), False),
        (enum.Enum("C", "A B"), enum.Enum("C", "A B D"), True),
        (enum.Enum("C", "A B"), enum.Enum("C", "A"), False),
        (enum.Enum("C", "A B"), enum.Enum("C", "B A"), False),
        (interface(lambda self, a: None), interface(lambda self, a, b=0: None), False),
    ],
)
def test_a_class_may_only_gain_members(old, new, compatible):
    assert (breaks(describe_class("C", old), describe_class("C", new)) == []) is compatible


@pytest.mark.parametrize(
    ("backend", "architecture", "planner"),
    [
        ("procmem", "Other", "kvferry.default"),
        ("procmem", "MyForCausalLM", "docs.flat"),
        ("shm", "MyForCausalLM", "docs.flat"),
        ("tcp", "MyForCausalLM", "docs.flat"),
    ],
)
def test_the_plug_ins_of_the_released_manual_move_whole_and_streamed_requests(backend, architecture, planner):
    command = [sys.executable, "-m", "tests.release.move", backend, architecture]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout.splitlines() == [f"{id} {backend} {planner}" for id in ("whole", "by-token", "by-layer")]
