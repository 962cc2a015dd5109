"""A streaming send's block table may come in pieces, and any table as an array."""

import numpy as np
import pytest

import kvferry as kf
from tests.transfer.rig import BLOCK, RECEIVED, SENT, Event, done, pending, until

SLOTS, INTO = (6, 0, 3, 1), (2, 5, 7, 4)


def start(sender, blocks=(), **options):
    sender.fill("r", SLOTS)
    return sender.send("r", blocks, fill=False, tokens=4 * BLOCK, streaming=True, **options)


def test_appended_blocks_move_as_they_become_ready(pair, backend):
    sender, receiver = pair(backend)
    out, inc = start(sender), receiver.receive("r", sender, INTO)
    out.advance(tokens=BLOCK + 1, append={"full": SLOTS[:2]})
    until(lambda: receiver.holds("r", INTO[:1]))
    out.advance(append={"full": SLOTS[2]})
    out.advance(append={"full": np.empty(0, np.int32)})
    pending(inc, out)
    assert receiver.clean(INTO[2:])
    out.advance(tokens=4 * BLOCK, append={"full": [SLOTS[3], 7, 7]})
    done(inc, out)
    assert receiver.holds("r", INTO)
    assert receiver.clean_outside(INTO)


def test_append_goes_on_from_the_last_whole_table(pair):
    sender, receiver = pair()
    out = start(sender, SLOTS[:1])
    out.advance(tokens=BLOCK, append={"full": [7, 7]})
    out.advance(blocks={"full": SLOTS[:2]})
    out.advance(tokens=4 * BLOCK, append={"full": SLOTS[2:]})
    done(receiver.receive("r", sender, INTO), out)
    assert receiver.holds("r", INTO)


def test_an_array_is_read_during_the_call_even_if_its_stream_is_busy(pair):
    sender, receiver = pair()
    out, inc, event = start(sender), receiver.receive("r", sender, INTO), Event()
    pages = np.array(SLOTS[:2])
    out.advance(tokens=2 * BLOCK, append={"full": pages}, stream=event)
    pages[:] = SLOTS[2:]
    out.advance(tokens=4 * BLOCK, append={"full": pages})
    pages[:] = 7
    pending(inc, out)
    assert receiver.clean()
    event.finished = True
    done(inc, out)
    assert receiver.holds("r", INTO)


def test_one_call_appends_to_one_group_and_replaces_the_table_of_another(stack):
    def open_rank(pool):
        full, window = (kf.Buffer(pool[layer], "block token", layer, "key") for layer in range(2))
        table = kf.PageTable([kf.LayerGroup("full", [full]), kf.LayerGroup("window", [window], window=2)])
        return stack.enter_context(kf.Transceiver(table, model="m"))

    source, target = np.arange(1, 17).reshape(2, 4, 2), np.zeros((2, 4, 2), int)
    sender, receiver = open_rank(source), open_rank(target)
    out = sender.send("r", blocks={}, tokens=4, streaming=True)
    out.advance(tokens=2, append={"full": [3], "window": [0]})
    out.advance(tokens=4, append={"full": [1]}, blocks={"window": [-1, 2]})
    done(receiver.receive("r", source=sender.address, blocks={"full": [0, 1], "window": [-1, 0]}, tokens=4), out)
    assert np.array_equal(target[0, :2], source[0, [3, 1]])
    assert np.array_equal(target[1, 0], source[1, 2])


def test_a_state_is_appended_once_and_a_gap_any_number_of_times(stack):
    window = kf.LayerGroup("window", [kf.Buffer(np.zeros((4, 2)), "block token", 0, "key")], window=2)
    state = kf.LayerGroup("state", [kf.Buffer(np.zeros((4, 2)), "block dim", 1, "state")])
    sender = stack.enter_context(kf.Transceiver(kf.PageTable([window, state]), model="m"))
    out = sender.send("r", blocks={}, tokens=6, streaming=True)
    out.advance(append={"window": [-1], "state": [1]})
    out.advance(append={"window": [-1], "state": []})
    with pytest.raises(kf.UsageError, match=r"append\['state'\]: .* already has it"):
        out.advance(append={"state": [2]})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"append": {"full": [0]}, "blocks": {"full": [6]}}, "both name 'full'"),
        ({"append": {"full": SLOTS}}, r"append\['full'\] begins with slot 6, as the table does"),
        ({"append": {"full": [7]}, "tokens": 3 * BLOCK}, "has 2 blocks, but 12 tokens need 3"),
        ({"append": {"full": np.array([7, 8], np.int32)}}, r"append\['full'\] has slot 8"),
        ({"append": {"full": np.array([-2], np.int8)}}, "has slot -2"),
        ({"append": {"full": np.array([255], np.uint8)}}, "has slot 255"),
        ({"append": {"full": np.array([2**64 - 1], np.uint64)}}, r"append\['full'\] must be a flat list"),
        ({"append": {"full": np.array([[1], [2]])}}, "flat list"),
        ({"append": {"full": np.array([1.0])}}, "whole numbers"),
        ({"append": {"full": np.array([True])}}, "it is a mask"),
        ({"append": {"other": [7]}}, "append names group 'other'"),
        ({"append": [7]}, "append maps group names"),
    ],
)
def test_a_mistake_raises_and_appends_nothing(pair, arguments, cause):
    sender, receiver = pair()
    out = start(sender, SLOTS[:1])
    with pytest.raises(kf.UsageError, match=cause):
        out.advance(**arguments)
    out.advance(tokens=4 * BLOCK, append={"full": SLOTS[1:]})
    done(receiver.receive("r", sender, INTO), out)
    assert receiver.holds("r", INTO)


def test_a_send_of_any_length_may_be_posted(rank):
    out = rank().send("r", tokens=1 << 40, streaming=True)
    out.advance(tokens=3 * BLOCK, append={"full": [0]})
    assert out.status is kf.Status.PENDING


def move_with(pair, make):
    sender, receiver = pair()
    sender.fill("r")
    out = sender.send("r", fill=False, blocks={"full": make(SENT)})
    done(receiver.receive("r", sender, blocks={"full": make(RECEIVED)}), out)
    assert receiver.holds("r")


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8", ">i4"])
def test_a_table_may_be_an_array_of_any_integers_with_any_stride(pair, dtype):
    move_with(pair, lambda slots: np.array(slots[::-1], dtype).repeat(3)[::-3])


def test_a_table_need_not_be_aligned(pair):
    move_with(pair, lambda slots: np.array([(0, slot) for slot in slots], "i1, i4")["f1"])


def test_a_table_may_be_a_tensor_which_is_left_as_it_was(pair):
    torch = pytest.importorskip("torch")
    tensors = {slots: torch.tensor(slots, dtype=torch.int32).repeat_interleave(2) for slots in (SENT, RECEIVED)}
    move_with(pair, lambda slots: tensors[slots][::2])
    assert tensors[SENT].untyped_storage().resizable()
