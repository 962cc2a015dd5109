"""Plans for sinks, a receiver's wider window and a group with a length of its own."""

import ctypes

import numpy as np
import pytest

import kvferry as kf
from kvferry.planning import DefaultCacheDescriber, DryRun, plan_transfer
from kvferry.testing import assert_planner_parity
from tests.held_tokens import POISON, Rank, Request, random_case


class OwnPair(kf.DefaultTransferPlanner):
    planner_id = "test.own_pair"

    def pair(self, *arguments):
        return kf.TransferPlan.from_fragments(*super().pair(*arguments).fragments())


def copy(senders, receiver, request):
    run = DryRun([sender.info for sender in senders], receiver.info)
    tables = [sender.blocks for sender in senders]
    plans = run.plans(
        tables, receiver.blocks, request.tokens, request.start, request.stop, (), {"cross": request.cross}
    )
    for plan in plans.values():
        for src, dst, size in zip(*(column.tolist() for column in plan.fragments()), strict=True):
            assert ctypes.string_at(dst, size) == b"\xff" * size, "written twice"
            ctypes.memmove(dst, src, size)


def test_what_is_wanted_arrives_once_and_nothing_else():
    for seed in range(200):
        senders, receivers, request = random_case(seed)
        for sender in senders:
            sender.fill(request)
        for receiver in receivers:
            copy(senders, receiver, request)
            receiver.check(request, senders[0])


@pytest.mark.parametrize(
    ("held", "needed", "refusal"),
    [
        ({"window": 8}, {"window": 8, "sinks": 4}, "needs 4 sinks, but rank 0 holds 0"),
        ({"window": 8}, {"window": 12, "min_window": 9}, "needs a window of 9 tokens, but rank 0 holds only 8"),
        ({"own_length": True}, {}, "layer 0 'key': own_length differs"),
    ],
)
def test_a_sender_that_holds_too_little_is_refused_before_any_request(held, needed, refusal):
    with pytest.raises(kf.PeerIncompatibleError, match=refusal):
        DryRun([Rank(held).info], Rank(needed).info)


@pytest.mark.parametrize(
    ("options", "warns"), [({"window": 9}, True), ({}, True), ({"window": 8}, False), ({"min_window": 8}, False)]
)
def test_a_wider_window_that_is_all_needed_gets_a_warning_at_first_contact(caplog, options, warns):
    DryRun([Rank({"window": 8}).info], Rank(options).info)
    assert ("give it a min_window" in caplog.text) is warns


@pytest.mark.parametrize(("block", "needed"), [(0, True), (4, False), (6, True)])
def test_the_sender_may_lack_only_blocks_that_are_not_needed(block, needed):
    sender, receiver, request = Rank({}), Rank({"window": 16, "min_window": 8, "sinks": 2}), Request(32, 0)
    for rank in (sender, receiver):
        rank.allocate(request)
    sender.fill(request)
    sender.blocks["self"][block] = -1
    if needed:
        with pytest.raises(kf.MissingDataError, match=f"no slot for block {block}"):
            copy([sender], receiver, request)
    else:
        copy([sender], receiver, request)
        window = receiver.pools["self"][receiver.blocks["self"][4:]]
        assert window.ravel().tolist() == [POISON] * 4 + list(range(20, 32))


@pytest.mark.parametrize("options", [{"window": 8, "sinks": 2}, {"min_window": 8}])
def test_a_planner_with_its_own_pair_must_say_that_it_honours_an_option(options):
    info = Rank(options).info
    with pytest.raises(kf.PeerIncompatibleError, match=f"does not list {list(options)[-1]} in its group_options"):
        DryRun([info], info, OwnPair)
    kf.register_planner(OwnPair)
    assert DryRun([info], info).planner_id == "kvferry.default"
    assert DryRun([info], Rank({"window": 8}).info).planner_id == OwnPair.planner_id


@pytest.mark.parametrize("min_window", [6, 8])
def test_a_planner_need_not_know_min_window_while_the_sender_fills_the_whole_window(min_window):
    receiver = Rank({"window": 8, "min_window": min_window}).info
    for held in ({}, {"window": 8}):
        assert DryRun([Rank(held).info], receiver, OwnPair).planner_id == OwnPair.planner_id
    with pytest.raises(kf.PeerIncompatibleError, match="does not list min_window"):
        DryRun([Rank({"window": 7}).info], receiver, OwnPair)


def test_parity_covers_a_group_with_its_own_length():
    class Forgetful(OwnPair):
        def pair(self, src, dst, src_rows, dst_rows, *rest):
            return super().pair(src, dst, src_rows, [rows for rows in dst_rows if not rows.group.own_length], *rest)

    sender, receiver = Rank({}).info, Rank({}).info
    assert_planner_parity(OwnPair, [sender], receiver, requests=5)
    with pytest.raises(AssertionError, match="differs from the default"):
        assert_planner_parity(Forgetful, [sender], receiver, requests=5)


def test_a_group_with_its_own_length_is_never_planned_with_the_prompts():
    info, blocks = Rank({}).info, {"self": np.array([0]), "cross": np.array([0, 1])}
    run = DryRun([info], info)
    with pytest.raises(kf.UsageError, match="give it in `lengths`"):
        run.plans([blocks], blocks, 4)
    with pytest.raises(kf.UsageError, match="in a call of its own"):
        plan_transfer(DefaultCacheDescriber(), run.planner, info, blocks, blocks, 4)
