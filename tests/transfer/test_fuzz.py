"""Whatever comes in on a connection costs that connection alone. Every listener here is the test's own."""

import contextlib
import os
import random
import socket

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families

import kvferry as kf
from kvferry.planning.plan import Nest, TransferPlan
from kvferry.planning.plan import Part as PlanPart
from kvferry.transfer.control import messages
from kvferry.transfer.control.handshake import opening
from kvferry.transfer.control.messages import Message, Open, Opened, Roster, Welcome
from kvferry.transfer.small import decode_small
from tests.transfer import frames
from tests.transfer.frames import Ask, Blocks, Bye, Commit, Control, Failed, Gather, Held, Loop, Packed, Part, Report
from tests.transfer.rig import BLOCK, RECEIVED, Rank, done, failed, move, no_more, resources, until
from tests.transfer.wire import Wire, profile_of

ROUNDS = int(os.environ.get("KVFERRY_FUZZ_ROUNDS", "150"))
ODD = [0, 1, -1, 2, 7, 255, 1 << 24, 1 << 31, 1 << 40, 1 << 59, 1 << 62, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1]
ALIEN = [None, True, "", "r", "x" * 600, b"", b"\xff" * 8, [], {}, [[]], 0.0, 1e-300, float("nan"), float("inf")]


def mutated(value, rng):
    """The same tree with one node changed, most often into something of its own type.

    A string changes only at its end, so an address keeps its host and port.
    """
    if isinstance(value, msgspec.Struct):
        return type(value)(*_with_one_mutated(list(structs.astuple(value)), rng))
    if isinstance(value, list | dict) and value and rng.random() < 0.93:
        return _with_one_mutated(value, rng)
    if rng.random() < 0.15:
        return rng.choice(ALIEN + ODD)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([*ODD, *(number for number in (value + 1, value - 1, 2 * value) if abs(number) < 1 << 63)])
    if isinstance(value, bytes) and value:
        at, word = rng.randrange(len(value)) // 8 * 8, (rng.choice(ODD) % (1 << 64)).to_bytes(8, "little")
        return rng.choice([value[:at], value[:-1], value * 2, value[:at] + word + value[at + 8 :]])
    if isinstance(value, list):
        return rng.choice([value[:-1], value * 2, value[::-1]])
    return rng.choice([value[:-1], value + "x", "token"] if isinstance(value, str) else ALIEN)


def _with_one_mutated(values, rng):
    key = rng.choice(list(values)) if isinstance(values, dict) else rng.choices(range(len(values)), _sizes(values))[0]
    values = values.copy()
    values[key] = mutated(values[key], rng)
    return values


def _sizes(values):
    return [len(msgspec.msgpack.encode(value)) ** 0.5 for value in values]


def garbled(message, rng):
    if not isinstance(message, Message):
        return mutated(message, rng)
    tree = mutated(msgspec.msgpack.decode(messages.encode(message)), rng)
    return Control(msgspec.msgpack.encode(tree))


def damaged_copies(data, rng):
    """One that is cut short, and one with a wrong byte."""
    at = rng.randrange(len(data))
    return data[: rng.randrange(len(data))], data[:at] + rng.randbytes(1) + data[at + 1 :]


def decodes_or_is_refused(body):
    with contextlib.suppress(kf.ProtocolError):
        assert isinstance(messages.decode(body), Message | None)


def refusal(wire, *told):
    """Why the sender hangs up after these messages, or None if it still answers. It must have a `bystander`."""
    wire.tell(*told, Ask("bystander", serial=1234))
    while not isinstance(answer := wire.hear(), Bye):
        if isinstance(answer, Failed) and answer.serial == 1234:
            return None
    return answer.fault


def core_decodes_or_refuses(sender, profile, bodies):
    """Each body is a frame without its length. Gives the number that the sender refused."""
    bodies, num_refused = list(bodies), 0
    while bodies:
        with Wire.welcomed(sender, profile) as wire:
            while bodies and not (fault := refusal(wire, frames.frame(body := bodies.pop()))):
                pass
        if fault and body[:1] != bytes([frames.KINDS.index(Bye)]):  # a Bye is answered with its own fault
            assert fault.kind == "ProtocolError", body
            num_refused += 1
    return num_refused


@pytest.fixture
def real_messages(pair, tap):
    told = []
    tap.rewrite = lambda message: told.append(message) or [message]
    move(*pair("tcp", checksums=True), "recorded")
    tap.rewrite = lambda message: [message]
    assert len({type(message) for message in told}) >= 13
    return told


@settings(max_examples=300)
@given(st.binary(max_size=40), st.integers(0, 7))
def test_the_control_decoder_survives_noise(noise, kind):
    decodes_or_is_refused(noise)
    decodes_or_is_refused(bytes([0x92, kind]) + noise)
    with contextlib.suppress(kf.ProtocolError):
        assert isinstance(decode_small(b"\x81\xa1a" + noise), dict)


def test_the_control_decoder_survives_damaged_messages(real_messages):
    rng = random.Random(0)
    for message in rng.choices([each for each in real_messages if isinstance(each, Message)], k=10 * ROUNDS):
        for body in (*damaged_copies(messages.encode(message), rng), garbled(message, rng).body):
            decodes_or_is_refused(body)


@pytest.mark.parametrize(
    "body",
    [b"\x92\x00\xdd\xff\xff\xff\xff", b"\x92\x00" + b"\x91" * 10**6, b"\x80\x04}\x94."],
    ids=["huge count", "deep nesting", "pickle"],
)
def test_the_control_decoder_refuses_malformed_bodies(body):
    with pytest.raises(kf.ProtocolError):
        messages.decode(body)


def test_the_cores_decoder_survives_noise(bystander, rank):
    rng = random.Random(0)
    bodies = [bytes([rng.randrange(26)]) + rng.randbytes(rng.randrange(40)) for _ in range(2 * ROUNDS)]
    assert core_decodes_or_refuses(bystander, profile_of(rank()), bodies) > ROUNDS


def test_the_cores_decoder_survives_damaged_messages(real_messages, bystander, rank):
    rng, bodies = random.Random(0), []
    for message in rng.choices([each for each in real_messages if not isinstance(each, Message)], k=ROUNDS):
        bodies += [*damaged_copies(frames.encode(message)[4:], rng), frames.encode(garbled(message, rng))[4:]]
    assert core_decodes_or_refuses(bystander, profile_of(rank()), bodies) > ROUNDS


def test_no_plan_that_passes_the_bounds_check_leaves_the_pool(bystander, rank):
    """Nothing connects for the data, so no byte is read."""
    profile, rng, passed = profile_of(rank()), random.Random(0), 0
    first, nbytes = bystander.pool.ctypes.data, bystander.pool.nbytes
    honest = Part(32, [Loop(4, 128)], src_bases=[first, first + nbytes // 2], src_offsets=[0, 1024, nbytes // 2 - 416])
    for number in range(3 * ROUNDS):
        gather = frames.encode(Gather(f"r{number}", parts=[mutated(mutated(honest, rng), rng)]))
        bystander.send(f"r{number}")
        with Wire.welcomed(bystander, profile) as wire:
            wire.tell(Open("tcp", "ring", b"", 1024), Ask(f"r{number}"))
            wire.expect(Opened)
            if fault := refusal(wire, gather):
                assert fault.kind == "ProtocolError"
                continue
        [part] = frames.decode(gather).parts
        nest = Nest(part.src_bases, part.src_bases, tuple(map(structs.astuple, part.loops)), part.run)
        plan = TransferPlan([PlanPart(nest, np.int64(part.src_offsets), np.int64(part.src_offsets))])
        if plan.fragment_count < 10_000:
            sources, _, sizes = plan.fragments()
            assert first <= sources.min()
            assert (sources + sizes).max() <= first + nbytes
            passed += 1
    assert passed > ROUNDS / 3


@pytest.fixture
def bystander(pair):
    """A sender, and another receiver's transfer that must survive the test."""
    sender, receiver = pair("auto", slots=16)
    out, inc = sender.send("bystander", [8, 9], streaming=True), receiver.receive("bystander", sender, [8, 9])
    out.advance(tokens=BLOCK)
    until(lambda: receiver.holds("bystander", [8]))
    yield sender
    out.advance(tokens=2 * BLOCK)
    done(inc, out)
    assert receiver.holds("bystander", [8, 9])
    assert sender.holds("bystander", [8, 9])
    move(sender, receiver)


def test_a_damaged_handshake_is_told_nothing_and_leaves_nothing(bystander):
    rng, before = random.Random(0), resources()
    for _ in range(ROUNDS):
        data = bytearray(opening(rng.randbytes(32), rng.random() < 0.2) + rng.randbytes(rng.choice([0, 32, 32, 500])))
        if rng.random() < 0.5:
            data[rng.randrange(12)] = rng.randrange(256)
        with Wire.to(bystander) as wire:
            wire.write(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])
            assert wire.rest(hang_up=True)[len(opening(b"")) :] in (b"", bytes(32))  # at most a nonce, and "no"
    until(lambda: no_more(resources(), before))


def test_a_replayed_handshake_is_refused(bystander, rank):
    with Wire.welcomed(bystander, profile_of(rank())) as honest, Wire.to(bystander) as replay:
        replay.write(honest.sent)
        assert replay.rest()[len(opening(b"")) :] in (b"", bytes(32))
        honest.tell(Ask("bystander", 0, False))
        assert honest.expect(Failed).fault.kind == "OfferTakenError"


def test_a_listener_that_only_echoes_cannot_prove_the_key(rank):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"kvferry://127.0.0.1:{listener.getsockname()[1]}/{'0' * 16}-{'0' * 16}"
        inc = rank().receive("r", source)
        with Wire(listener.accept()[0]) as wire:
            wire.write(wire.read(len(opening(b""))))
            wire.write(wire.read(32))
            failed(inc, kf.AuthenticationError)
            assert wire.rest() == b""  # not even its Hello


def test_another_protocol_version_is_named(bystander, log):
    with Wire.to(bystander) as wire:
        wire.write(opening(bytes(32)).replace(b"kvferry\0\0\2", b"kvferry\0\0\7"))
        wire.rest()
    until(lambda: "protocol version differs: 2 here, 7 on the peer" in log.text)


def test_a_data_ticket_is_good_once(bystander, rank):
    with Wire.welcomed(bystander, profile_of(rank())) as control:
        control.tell(Open("tcp", "ring", b"", 1024))
        ticket = opening(control.expect(Opened).reply, is_ticket=True)
        with Wire.to(bystander) as first, Wire.to(bystander) as second:
            first.write(ticket)
            assert first.read(1) == b"\1"
            second.write(ticket)
            assert second.rest() == b""


def test_callers_that_say_nothing_are_dropped_and_block_nobody(rank, stack, monkeypatch):
    monkeypatch.setattr("kvferry.transfer.control.network._MAX_UNIDENTIFIED", 8)
    sender = rank()
    silent = [stack.enter_context(Wire.to(sender)) for _ in range(20)]
    move(sender, rank())
    assert [wire.rest() for wire in silent[:12]] == [b""] * 12
    with Wire.to(rank(heartbeat_s=0.3)) as wire:
        assert wire.rest() == b""


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (bytes(4), "malformed"),
        (frames.frame(bytes([len(frames.KINDS)])), "type is unknown"),
        (frames.frame(frames.encode(frames.Renew())[4:5] + b"\xff" * 4), "too long"),
        (frames.count(frames.MAX_FRAME + 1) + frames.encode(Held())[4:], "over the limit"),
        (frames.count(frames.MAX_CONTROL_FRAME + 1), "over the limit"),
        (frames.encode(Held()), "out of turn"),
    ],
    ids=["empty", "unknown", "huge count", "oversized", "oversized control", "out of turn"],
)
def test_a_bad_frame_from_a_peer_that_has_the_key(bystander, rank, data, text):
    with Wire.welcomed(bystander, profile_of(rank())) as wire:
        wire.write(data)
        fault = wire.expect(Bye).fault
    assert fault.kind == "ProtocolError"
    assert text in fault.text


@pytest.mark.parametrize("offset", [-1, 16384 - 31, 1 << 40, -(1 << 63)])
def test_a_read_outside_the_pool_is_refused(bystander, rank, offset):
    out = bystander.send("r")
    with Wire.welcomed(bystander, profile_of(rank())) as wire:
        wire.tell(Open("tcp", "ring", b"", 1024), Ask("r", 0, False))
        wire.expect(Opened)
        base = bystander.pool.ctypes.data + (offset >= 0) * (bystander.pool.nbytes - 16384)
        wire.tell(Gather("r", parts=[Part(32, src_bases=[base], src_offsets=[offset])]))
        assert ("malformed plan" if offset < 0 else "outside the registered pools") in wire.expect(Bye).fault.text
    failed(out, kf.ProtocolError)


def test_a_receivers_report_cannot_forge_metrics(bystander, rank):
    out = bystander.send("r")
    with Wire.welcomed(bystander, profile_of(rank())) as wire:
        wire.tell(Ask("r", 0, False), Commit("r", 0, True, Report(1, 1, 'x"} 1\nforged 1\n')))
        done(out)
    families = text_string_to_metric_families(bystander.ferry.metrics())
    assert {sample.labels.get("backend") for family in families for sample in family.samples} == {None, "other"}


@pytest.mark.parametrize("slot", [8, -2, 1 << 60])
def test_a_slot_out_of_range_in_an_offer(pair, backend, tap, slot):
    def rewrite(message):
        return [structs.replace(message, slots=[3, slot]) if isinstance(message, Blocks) else message]

    sender, receiver = pair(backend)
    tap.rewrite = rewrite
    for transfer in (sender.send("r"), receiver.receive("r", sender)):
        failed(transfer, kf.ProtocolError, f"slot {slot}")
    assert receiver.clean()
    tap.rewrite = lambda message: [message]
    move(sender, receiver)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (Packed, {"address": 4096}),
        (Packed, {"nbytes": 1 << 30}),
        (Packed, {"tag": 1}),
        (Welcome, {"roster": Roster(1, {0: "nonsense"})}),
        (Welcome, {"roster": Roster(1, {0: f"kvferry://127.0.0.1:1/{'0' * 16}-{'0' * 16}"})}),
    ],
    ids=[
        "chunk outside the ring",
        "chunk too long",
        "chunk missing",
        "roster of nonsense",
        "roster of another instance",
    ],
)
def test_a_sender_that_lies_fails_only_that_request(pair, tap, kind, changes):
    sender, receiver = pair("staged")
    tap.rewrite = lambda message: [structs.replace(message, **changes) if type(message) is kind else message]
    sender.send("r")
    failed(receiver.receive("r", sender), kf.ProtocolError)
    assert receiver.clean()
    tap.rewrite = lambda message: [message]
    move(sender, receiver)


@pytest.mark.parametrize("backend", ["shm", "staged", "tcp"])
def test_an_exchange_with_one_damaged_message_ends(rank, tap, backend):
    """Both ends are real, so that the damage gets as deep as it can. It may spoil that request's bytes, and no more."""
    sender, healthy, rng, endings = rank(backend), rank(backend), random.Random(backend), set()
    move(sender, healthy, "first")
    kinds = ["Hello", "Hello", "Welcome", "Welcome", "Welcome", "Open", "Opened", "Ask", "Blocks", "Offer", "Commit"]
    kinds += ["Gather", "Gather", "Packed", "Release"] * (backend != "shm")
    connection = sender.ferry.dump()["receivers"]
    for number in range(ROUNDS // 2):
        receiver, victim, damaged = Rank(backend, checksums=number % 4 == 0), rng.choice(kinds), []

        def rewrite(message, victim=victim, damaged=damaged):
            if type(message).__name__ != victim or damaged:
                return [message]
            damaged.append(garbled(message, rng))
            return damaged

        tap.rewrite = rewrite
        out, inc = sender.send(f"r{number}", aux={"a": [1]}), receiver.receive(f"r{number}", sender)
        until(lambda inc=inc, damaged=damaged: damaged or inc.status is not kf.Status.PENDING)
        endings.add(type(inc.error).__name__ if inc.wait(0.02) is kf.Status.FAILED else inc.status.name)
        receiver.ferry.close()
        out.cancel()
        tap.rewrite = lambda message: [message]
        assert receiver.clean_outside(RECEIVED), damaged
        assert sender.holds(f"r{number}", (3, 1)), damaged
    until(lambda: sender.ferry.dump()["receivers"] == connection and sender.idle())
    move(sender, healthy)
    assert len(endings) >= 3
