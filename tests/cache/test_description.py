"""What a description accepts, and how it refuses the rest."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import kvferry as kf
from kvferry.cache.memory import find_segment

AXES = "block head token dim"


def keys(shape=(4, 2, 8, 6)):
    return np.zeros(shape, np.float16)


def key(data=None, axes=AXES, layer=3, role="key", **options):
    return kf.Buffer(keys() if data is None else data, axes, layer, role, **options)


def open_rank(*buffers, **options):
    return kf.Transceiver(kf.PageTable([kf.LayerGroup("g", buffers)]), model="m", **options)


POOL = keys((5, 2, 8, 6))


@pytest.mark.parametrize(
    ("describe", "cause"),
    [
        (lambda: key(axes="block token dim"), "3 axes are named"),
        (lambda: key(axes="slot head token dim"), "is 'block'"),
        (lambda: key(keys()[::-1]), "negative strides"),
        (lambda: key([[1]]), "numpy array, a torch tensor or a DLPack"),
        (lambda: key(np.zeros((4, 2, 8, 6), object)), "not plain data"),
        (lambda: key(keys((0, 2, 8, 6))), "at least one block"),
        (lambda: key(shards={"head": (7, 8)}), "7 to 9, does not lie within 8"),
        (lambda: key(shards={"token": (0, 16)}), "shards names 'token'"),
        (lambda: key(shards={"head": 4}), r"\(first index, total\)"),
        (lambda: open_rank(key(shards={"head": (2, 8)})), "leaves a gap"),
        (lambda: kf.LayerGroup("g", [key(), key()]), "described twice"),
        (lambda: kf.PageTable([kf.LayerGroup(name, [key()]) for name in "ab"]), "described twice"),
        (lambda: kf.LayerGroup("g", [key(POOL[1:]), key(POOL[:4], role="value")]), "overlaps"),
        (lambda: kf.LayerGroup("g", [key(), key(keys((4, 2, 16, 6)), role="value")]), "must agree"),
        (lambda: kf.LayerGroup("g", [key(axes="block head state dim")], window=4), "no token axis"),
        (lambda: kf.LayerGroup("g", [key(axes="block head state dim")], own_length=True), "no token axis"),
    ],
)
def test_an_invalid_description_names_the_buffer(describe, cause):
    with pytest.raises(kf.KVFerryError, match=cause) as refusal:
        describe()
    assert isinstance(refusal.value, ValueError)
    assert "layer 3 'key'" in str(refusal.value)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: kf.Topology(tp=0), "tp must be"),
        (lambda: kf.LayerGroup("g", [key()], window=0), "window must be"),
        (lambda: kf.PageTable([kf.LayerGroup("g", [key(layer=n)]) for n in range(2)]), "two groups are named 'g'"),
        (lambda: kf.allocate(-1), "cannot allocate"),
        (lambda: kf.allocate(1 << 60), "cannot allocate"),
        (lambda: kf.TransceiverConfig(timeout_s=0), "timeout_s must be"),
        (lambda: kf.TransceiverConfig(port="80"), "port must be"),
        (lambda: kf.TransceiverConfig(checksums="no"), "checksums must be"),
        (lambda: kf.TransceiverConfig(backend="tcp", direct=True), "settings of the nixl backend"),
        (lambda: open_rank(key(), config=kf.TransceiverConfig(backend="pigeon")), "unknown backend 'pigeon'.*tcp"),
        (lambda: open_rank(key(), rank=1), "rank must lie between 0 and 0"),
        (lambda: open_rank(key(), rank=1, topology=kf.Topology(tp=2)), "`leader`"),
        (lambda: open_rank(key(), facts={"scale": object()}), "JSON-like"),
    ],
)
def test_other_mistakes_name_their_cause(make, cause):
    with pytest.raises(kf.UsageError, match=cause):
        make()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"blocks": {"g": [0, 4]}}, "slot 4"),
        ({"blocks": {"g": [0, -2]}}, "slot -2"),
        ({"blocks": {"g": [0]}}, "has 1 blocks, but 9 tokens need 2"),
        ({"blocks": {"g": [1, 1]}}, "slot 1 twice"),
        ({"blocks": {"g": [0.5, 1]}}, "whole numbers"),
        ({"blocks": {"g": {0, 1}}}, "it is a set"),
        ({"blocks": {"g": np.array([True, False])}}, "it is a mask"),
        ({"blocks": {"h": [0, 1]}}, "names group 'h'"),
        ({"blocks": [0, 1]}, "maps group names"),
        ({"exclude": [("g", "value")]}, "exclude names"),
        ({"exclude": ("g", "key")}, r"\(group, role\) pairs"),
        ({"start": 10}, "start must lie"),
        ({"stop": 10}, "stop must lie"),
        ({"tokens": 9.0}, "whole number"),
        ({"source": "127.0.0.1"}, "not the `address`"),
    ],
)
def test_a_mistake_in_a_request_raises_and_uses_nothing_up(arguments, cause):
    with open_rank(key()) as sender, open_rank(key()) as receiver:
        good = {"source": sender.address, "blocks": {"g": [0, 1, 0]}, "tokens": 9}
        with pytest.raises(kf.UsageError, match=cause):
            receiver.receive("r", **good | arguments)
        sender.send("r", blocks={"g": np.array([3, 3], np.int32)}, tokens=9)
        assert receiver.receive("r", **good).wait(20) is kf.Status.DONE


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sinks": 4}, "has sinks but no window"),
        ({"window": 8, "sinks": -1}, "sinks must be a whole number"),
        ({"window": 8, "sinks": 1 << 70}, "sinks must lie between"),
        ({"window": 8, "min_window": 9}, "min_window must lie between 1 and 8"),
        ({"min_window": 0}, "min_window must be a whole number"),
        ({"own_length": 1500}, "goes in `lengths`"),
    ],
)
def test_a_group_refuses_options_that_do_not_fit(options, cause):
    with pytest.raises(kf.UsageError, match=cause):
        kf.LayerGroup("g", [key()], **options)


def test_interleaved_buffers_do_not_overlap_and_groups_may_alias():
    pool = keys((4, 2, 8, 12))
    halves = kf.LayerGroup("a", [key(pool[..., :6]), key(pool[..., 6:], role="value")])
    assert len(kf.PageTable([halves, kf.LayerGroup("b", [key(pool, layer=4)])]).layout.regions) == 1


def test_aliased_groups_cannot_receive_into_one_slot():
    pool = keys()
    table = kf.PageTable([kf.LayerGroup(name, [key(pool, layer=n)]) for n, name in enumerate("ab")])
    with kf.Transceiver(table, model="m") as ferry, pytest.raises(ValueError, match="slot 2 twice, in one storage"):
        ferry.receive("r", source=ferry.address, blocks={"a": [2], "b": [2]}, tokens=8)


def test_numbers_and_names_may_come_from_numpy():
    one, config = np.int64(1), kf.TransceiverConfig("shm", "127.0.0.1", np.int64(0))
    shards = {"head": np.array([0, 2])}
    with (
        open_rank(key(shards=shards, dtype=np.float16), topology=kf.Topology(tp=one), config=config) as sender,
        open_rank(key(role=np.str_("key"))) as receiver,
    ):
        request = {"id": np.str_("r"), "blocks": {"g": one}, "tokens": one, "exclude": None}
        sent = sender.send(streaming=True, **request)
        sent.advance(layers=np.array(4))
        assert receiver.receive(source=sender.address, **request).wait(20) is sent.wait(20) is kf.Status.DONE
        with pytest.raises(ValueError, match="aux came after"):
            sent.advance(aux={"first_token": one})


def test_read_only_and_broadcast_memory_can_be_sent_but_not_received_into():
    source, target = np.broadcast_to(np.float16(5), (4, 2, 8, 6)), keys()
    with open_rank(key(source)) as sender, open_rank(key(target)) as receiver:
        request = {"blocks": {"g": [2]}, "tokens": 8}
        sender.send("r", **request)
        assert receiver.receive("r", source=sender.address, **request).wait(20) is kf.Status.DONE
        assert target.sum(axis=(1, 2, 3)).tolist() == [0, 0, 5 * 96, 0]
        with pytest.raises(ValueError, match="read-only or broadcast"):
            sender.receive("r", source=receiver.address, **request)


class Foreign:
    def __init__(self, data):
        self.__dlpack__ = data.__dlpack__


def test_numpy_torch_and_dlpack_describe_the_same_memory():
    torch = pytest.importorskip("torch")
    array = keys((4, 8, 3, 6)).transpose(0, 2, 1, 3)[:, 1:]
    tensor = torch.from_numpy(array)
    assert len({key(data)._layout for data in (array, tensor, Foreign(array), Foreign(tensor))}) == 1
    brain = tensor.view(torch.bfloat16)
    assert key(brain).dtype == key(Foreign(brain)).dtype == key(array, dtype=torch.bfloat16).dtype == "bfloat16"


def test_allocated_memory_is_zeroed_and_lives_as_long_as_a_view():
    pool = kf.allocate(10_000)
    assert (pool.dtype, pool.shape, pool.any()) == (np.uint8, (10_000,), False)
    view, address = pool[100:].view(np.int16), pool.ctypes.data
    del pool
    gc.collect()
    assert find_segment(address, 10_000)
    del view
    gc.collect()
    assert not find_segment(address, 10_000)


def test_the_core_imports_neither_torch_nor_cuda():
    script = "import sys, kvferry as kf; kf.Transceiver(kf.PageTable([]), model='m'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "kvferry" in modules
    assert not {"torch", "cuda", "typer"} & set(modules)
