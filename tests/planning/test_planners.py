"""Model-owned planners: selection, parity, and adding one."""

import logging
import os
import runpy
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvferry as kf
from kvferry.planning import DryRun, RankInfo
from kvferry.testing import assert_planner_parity
from tests import world

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "planner_package"
DEEPSEEK, MLA_ID = "DeepseekV3ForCausalLM", "kvferry.deepseek_mla_latent"
MLA = [world.Kind("a", {"latent": (2, {"dim": 24})}, [0, 1, 2]), world.Kind("b", {"latent": (2, {"dim": 24})}, [3])]
REQUEST = world.Request(50, start=3, seed=3)


def dep(width, block=8):
    return world.Side(kf.Topology(tp=width, attention_dp=True), block=block)


def info(side, architecture=DEEPSEEK):
    return replace(world.Rank(MLA, side, 0).info, architecture=architecture)


def attempt(sender, receiver, name="r"):
    """(send, receive), ended, between two ranks."""
    sent = sender.ferry.send(name, blocks=sender.blocks(REQUEST, False), tokens=50)
    got = receiver.ferry.receive(name, source=sender.ferry.address, blocks=receiver.blocks(REQUEST, True), tokens=50)
    got.wait(20), sent.wait(20)
    return sent, got


@pytest.mark.parametrize("exclude", [(), [("b", "latent")], [("a", "latent"), ("b", "latent")]])
def test_the_mla_planner_moves_exactly_the_default_bytes(exclude):
    assert_planner_parity(MLA_ID, [info(dep(4))], info(dep(8)), exclude=exclude)


def test_the_mla_planner_merges_rows_that_follow_each_other_on_both_sides():
    def side():
        buffers = [kf.Buffer(np.zeros((9, 8, 24), np.int16), "block token dim", n, "latent") for n in range(3)]
        layout = kf.PageTable([kf.LayerGroup("a", buffers)]).layout
        return RankInfo(layout, model="m", architecture=DEEPSEEK, topology=dep(2).topology)

    plan = DryRun([side()], side()).plans([{"a": [1, 2, 3, 4, 7]}], {"a": [5, 6, 7, 0, 1]}, 40)[0]
    assert Counter(plan.fragments()[2].tolist()) == {3 * 384: 3, 384: 6}
    assert_planner_parity(MLA_ID, [side()], side())


@pytest.mark.parametrize(
    ("receiving", "planner"), [(dep(8), MLA_ID), (dep(2, 16), "kvferry.default"), (world.Side(), "kvferry.default")]
)
def test_selection_is_automatic(receiving, planner, caplog):
    caplog.set_level(logging.INFO, "kvferry")
    with (
        world.instance(MLA, dep(4), architecture=DEEPSEEK) as senders,
        world.instance(MLA, receiving, architecture=DEEPSEEK) as receivers,
    ):
        assert [t.stats.planner for t in world.transfer(senders, receivers, REQUEST)] == [planner]
    assert f"planner {planner} reads from" in caplog.text


@pytest.mark.parametrize("variable", ["KVFERRY_PLANNER", "TRTLLM_KV_TRANSFER_PLANNER"])
def test_a_forced_planner_is_used_or_says_why_not(variable, monkeypatch):
    monkeypatch.setenv(variable, "kvferry.default")
    assert DryRun([info(dep(2))], info(dep(2))).planner_id == "kvferry.default"
    assert DryRun([info(dep(2))], info(dep(2)), "trtllm.deepseek_mla_latent").planner_id == MLA_ID
    with pytest.raises(kf.PeerIncompatibleError, match=r"tokens per block differs: \[8\].*\[16\]"):
        DryRun([info(dep(2))], info(dep(2, 16)), MLA_ID)
    with pytest.raises(ValueError, match=r"does not support.*it needs architecture DeepseekV3"):
        DryRun([info(dep(2))], info(world.Side()), MLA_ID)
    monkeypatch.setenv(variable, "nonesuch")
    with pytest.raises(ValueError, match=r"unknown planner 'nonesuch'.*kvferry\.default"):
        kf.Transceiver(kf.PageTable([]), model="m")


@pytest.mark.parametrize(
    ("ours", "theirs", "field"),
    [
        ({"planner": MLA_ID}, {"planner": "kvferry.default"}, "planner"),
        ({"bounded_replay_on_generation": True}, {}, "bounded_replay_on_generation"),
        ({"backend": "shm"}, {"backend": "tcp"}, "backend"),
    ],
)
def test_sides_that_disagree_both_fail(ours, theirs, field):
    with (
        world.instance(MLA, dep(1), architecture=DEEPSEEK, **ours) as senders,
        world.instance(MLA, dep(1), architecture=DEEPSEEK, **theirs) as receivers,
    ):
        for transfer in attempt(senders[0], receivers[0]):
            assert isinstance(transfer.error, kf.PeerIncompatibleError)
            assert f"{field} differs" in str(transfer.error)


def test_bounded_replay_takes_the_head_and_leaves_rebuilt_views():
    with (
        world.instance(MLA, dep(1), bounded_replay_on_generation=True) as senders,
        world.instance(MLA, dep(1), bounded_replay_on_generation=True) as receivers,
    ):
        (got,) = world.transfer(senders, receivers, world.Request(50, stop=21, exclude=(("b", "latent"),)))
        assert got.stats.nbytes == 21 * 3 * 48


def test_checks_run_once_a_peer_and_cost_only_that_peer():
    calls = Counter()

    @kf.register_planner
    class Picky(kf.DefaultTransferPlanner):
        planner_id = "test.picky"

        def check_peer(self, peer, description):
            calls["check_peer"] += 1
            if peer.layout.groups[0].rows == 16:
                raise ValueError("block differs: 8 and 16")

        def targets(self, group):
            calls["targets"] += 1
            return super().targets(group)

        def forget_peer(self, peer):
            super().forget_peer(peer)
            calls["forgotten"] += not self._sources and not self._shares

    with world.instance(MLA, dep(1), planner="test.picky") as (receiver,):
        with world.instance(MLA, dep(1, 16)) as (bad,), world.instance(MLA, dep(1)) as (good,):
            for name in "xy":
                assert all("block differs: 8 and 16" in str(t.error) for t in attempt(bad, receiver, name))
                assert [t.stats.planner for t in attempt(good, receiver, name)] == ["test.picky"] * 2
            assert calls == {"check_peer": 4, "targets": 1}
        deadline = time.monotonic() + 20
        while receiver.ferry.dump()["senders"] and time.monotonic() < deadline:
            receiver.ferry.poll()
        assert calls["forgotten"] >= 3  # by both senders as they closed, and by the receiver


def test_a_planner_that_raises_fails_only_that_request():
    @kf.register_planner
    class Flaky(kf.DefaultTransferPlanner):
        planner_id = "test.flaky"
        faults = iter([KeyError("evicted")])

        def pair(self, *arguments):
            if fault := next(self.faults, None):
                raise fault
            return super().pair(*arguments)

    with world.instance(MLA, dep(1)) as senders, world.instance(MLA, dep(1)) as receivers:
        assert all("evicted" in str(t.error) for t in attempt(senders[0], receivers[0], "first"))
        world.transfer(senders, receivers, REQUEST)


def test_a_model_can_bring_its_describer():
    class OnlyA(kf.DefaultCacheDescriber):
        describer_id = "test.only_a"

        def rows(self, page_table, blocks, excluded_views):
            return super().rows(page_table, blocks, {*excluded_views, ("b", "latent")})

    ranks = [world.Rank(MLA, dep(1), 0) for _ in range(3)]
    for rank, describer in zip(ranks, (OnlyA(), OnlyA(), None), strict=True):
        rank.ferry = kf.Transceiver(rank.table, model="m", describer=describer)
    with ranks[0].ferry, ranks[1].ferry, ranks[2].ferry:
        assert attempt(ranks[0], ranks[1])[1].stats.nbytes == 56 * 3 * 48
        assert "describer_id differs" in str(attempt(ranks[0], ranks[2], "other")[1].error)


def test_a_planner_id_has_one_owner():
    with pytest.raises(ValueError, match="already belongs"):
        kf.register_planner(type("Copy", (kf.DefaultTransferPlanner,), {"planner_id": MLA_ID}))
    with pytest.raises(ValueError, match="planner_id of its own"):
        kf.register_planner(type("Nameless", (kf.DefaultTransferPlanner,), {}))


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_the_example_planner_has_parity_and_streams(backend):
    planner = kf.register_planner(runpy.run_path(EXAMPLE / "whole_blocks.py")["WholeBlocksPlanner"])
    name = "ExampleForCausalLM"
    assert_planner_parity(planner, [info(world.Side(), name)], info(world.Side(), name))
    with (
        world.instance(MLA, world.Side(), architecture=name, backend=backend) as senders,
        world.instance(MLA, world.Side(), architecture=name, backend=backend) as receivers,
    ):
        (got,) = world.transfer(senders, receivers, REQUEST, [{"layers": 2}, {"tokens": 13}, {"tokens": 50}])
        assert (got.stats.planner, got.stats.nbytes) == ("example.whole_blocks", (56 - 3) * 4 * 48)


CARELESS = {
    "prefix hits": lambda a: (*a[:6], 0),
    "streamed chunks": lambda a: (*a[:4], (0, a[4][1]), *a[5:]),
    "layers": lambda a: (*a[:3], [replace(rows, layers=None) for rows in a[3]], *a[4:]),
    "missing blocks": lambda a: (*a[:3], [replace(rows, slots=abs(rows.slots)) for rows in a[3]], *a[4:]),
}


def test_targets_must_be_ranks():
    class Muddled(kf.DefaultTransferPlanner):
        planner_id = "test.muddled"

        def targets(self, group):
            return group

    with pytest.raises(kf.PeerIncompatibleError, match=r"some of the ranks \[0\]"):
        DryRun([info(dep(1))], info(dep(1)), Muddled)


@pytest.mark.parametrize("mangle", CARELESS.values(), ids=CARELESS)
def test_parity_catches_a_planner_that_ignores(mangle):
    class Careless(kf.DefaultTransferPlanner):
        planner_id = "test.careless"

        def pair(self, *arguments):
            return super().pair(*mangle(arguments))

    with pytest.raises(AssertionError, match=r"test\.careless differs"):
        assert_planner_parity(Careless, [info(dep(1))], info(dep(1)))


def test_an_installed_package_is_found_through_its_entry_point(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    install = ["-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", site, source]
    subprocess.run([sys.executable, *install], check=True)
    script = f"from {__name__} import *; s = info(world.Side(), 'ExampleForCausalLM'); print(DryRun([s], s).planner_id)"
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert output.strip() == "example.whole_blocks"
