"""KVFERRY_KEY_FILE, and changing keys while ranks run."""

import itertools
import logging
import os
import threading

import pytest

import kvferry as kf
from kvferry import keys
from kvferry.engines.ticket import TicketError, TicketIssuer
from kvferry.keys import Keys
from kvferry.transfer.control import key_watch
from kvferry.transfer.control.handshake import Handshake
from tests.transfer.rig import done, failed, move, until

OLD, NEW = "old-" * 8, "new-" * 8


class Secret:
    """As the kubelet mounts one: the file is a link through `..data`, which is swapped for each version."""

    def __init__(self, folder, *held, mode=0o440):
        self._folder, self._mode, self._versions = folder, mode, itertools.count()
        folder.mkdir()
        self.path = folder / "key"
        self.path.symlink_to("..data/key")
        self.write(*held)

    def write(self, *held):
        (version := self._folder / f"..{next(self._versions)}").mkdir()
        (version / "key").write_text("\n".join(held))
        (version / "key").chmod(self._mode)
        (self._folder / "..data_tmp").symlink_to(version.name)
        (self._folder / "..data_tmp").replace(self._folder / "..data")


@pytest.fixture
def secret(tmp_path, monkeypatch):
    """Ranks that are made after it take it."""
    monkeypatch.delenv("KVFERRY_KEY")
    for module in (keys, key_watch):
        monkeypatch.setattr(module, "REREAD_AFTER_S", 0.02)
    keys._warn_once.cache_clear()
    numbers = itertools.count()

    def mount(*held, **options):
        made = Secret(tmp_path / str(next(numbers)), *held, **options)
        monkeypatch.setenv("KVFERRY_KEY_FILE", str(made.path))
        return made

    return mount


def warnings(log):
    return [record.getMessage() for record in log.records if record.levelno >= logging.WARNING]


def install(mounted, rank, *held):
    mounted.write(*held)
    watch = rank.ferry._runtime.network._key_watch
    until(lambda: watch._keys.all == held)

    def all_are_told():
        with rank.ferry._runtime.reactor:
            return all(each.closed or watched.told.issuperset(held) for each, watched in watch._watched.items())

    until(all_are_told)


@pytest.mark.parametrize(("mode", "num_warnings"), [(0o400, 0), (0o440, 0), (0o644, 1)])
def test_a_mounted_secret_is_read_and_followed(secret, log, mode, num_warnings):
    mounted, held = secret(OLD, mode=mode), Keys()
    assert held.all == (OLD,)
    mounted.write(NEW, OLD)
    until(lambda: held.all == (NEW, OLD))
    assert ["every user may read" in text for text in warnings(log)] == [True] * num_warnings


@pytest.mark.parametrize("text", [f"{NEW}\n{OLD}", f"\ufeff{NEW}\r\n{OLD}\r\n", f"# today\n\n {NEW} \n\n{OLD}\n\n"])
def test_a_file_has_one_key_a_line(secret, text):
    secret(text)
    assert Keys().all == (NEW, OLD)


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        ("\n# none\n", 0o440, "holds no key"),
        (f"{OLD}\n{NEW} # new", 0o440, "line 2"),
        ("\n".join([OLD] * 65), 0o440, "at most 64"),
        (OLD, 0o666, "every user may write"),
    ],
)
def test_a_bad_file_is_refused_without_showing_a_key(secret, text, mode, cause):
    secret(text, mode=mode)
    with pytest.raises(kf.UsageError, match=cause) as raised:
        Keys()
    assert OLD not in str(raised.value)


def test_a_missing_file_and_two_variables_are_refused(secret, monkeypatch):
    secret(OLD).path.unlink()
    with pytest.raises(kf.UsageError, match=r"KVFERRY_KEY_FILE: cannot read .*No such file"):
        Keys()
    monkeypatch.setenv("KVFERRY_KEY", OLD)
    with pytest.raises(kf.UsageError, match="unset one"):
        Keys()
    assert Keys([NEW]).all == (NEW,)


def test_a_pipe_is_refused_and_not_waited_for(secret):
    (path := secret(OLD).path).unlink()
    os.mkfifo(path, 0o400)
    with pytest.raises(kf.UsageError, match="is not a regular file"):
        Keys()


def test_a_new_rank_reads_the_file_as_it_is_now(secret, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_AFTER_S", 60)
    mounted = secret(OLD)
    assert Keys().all == (OLD,)
    mounted.write(NEW)
    assert Keys().all == (NEW,)


def test_a_file_that_breaks_leaves_its_keys_in_use(secret, log):
    mounted, held = secret(OLD), Keys()
    mounted.write("")
    until(lambda: held.all and warnings(log))
    assert held.all == Keys().all == (OLD,)
    mounted.write(NEW)
    until(lambda: held.all == (NEW,))
    assert len(warnings(log)) == 1


def test_a_short_key_is_warned_of_once_and_not_shown(secret, rank, log):
    rank(key="sixteen letters!")
    assert not warnings(log)
    move(rank(key=[OLD, "hunter2"]), rank(key="hunter2"))
    [warning] = warnings(log)
    assert "fewer than 16 characters" in warning
    assert "hunter2" not in log.text


@pytest.mark.parametrize("key", [[], [""], [OLD, 7], b"bytes", [OLD] * 65])
def test_a_bad_list_of_keys_is_refused(key):
    with pytest.raises(kf.UsageError, match="key m"):
        kf.TransceiverConfig(key=key)


def test_a_ticket_is_signed_with_the_first_key_and_read_with_any():
    params = TicketIssuer(Keys([OLD, NEW]), 60).issue("r", "source", 1, b"tag")
    assert TicketIssuer(Keys([NEW, OLD]), 60).read(params).id == "r"
    with pytest.raises(TicketError, match="signature is wrong"):
        TicketIssuer(Keys([NEW]), 60).read(params)


@pytest.mark.slow
def test_a_rotation_under_load_fails_nothing_and_closes_nothing(secret, rank, log, monkeypatch):
    monkeypatch.setattr(key_watch, "_GRACE_CHECKS", 10)
    topology, mounts, ranks = kf.Topology(tp=2), [], []
    for number in range(3):
        mounts.append(secret(OLD))
        ranks.append(rank("tcp", topology, number, ranks[0].address if number else None) if number < 2 else rank("tcp"))
    senders, receiver, stop, failures = ranks[:2], ranks[2], threading.Event(), []

    def load():
        try:
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                move(senders, receiver, f"r{number}")
        except AssertionError as error:
            failures.append(error)

    move(senders, receiver, "first")
    connections = [set(each.ferry._runtime.network._lent.values()) for each in ranks]
    (thread := threading.Thread(target=load)).start()
    try:
        steps = [(OLD,), (OLD, NEW), (NEW, OLD), (NEW,)]
        for before, held in itertools.pairwise(steps):
            for mounted, each in zip(mounts, ranks, strict=True):
                install(mounted, each, *held)
                for newcomer in (rank("tcp", key=before), rank("tcp", key=held)):
                    sends = [sender.send(newcomer.address, (6, 7)) for sender in senders]
                    done(newcomer.receive(newcomer.address, senders[0]), *sends)
                    newcomer.ferry.close()
        stop.wait(15 * keys.REREAD_AFTER_S)
    finally:
        stop.set()
        thread.join()
    assert not failures
    assert not warnings(log)
    assert not any(connection.closed for each in connections for connection in each)
    failed(rank("tcp", key=OLD).receive("r", senders[0]), kf.AuthenticationError)


@pytest.mark.parametrize("side", [0, 1], ids=["sender", "receiver"])
def test_a_peer_that_holds_only_a_removed_key_is_cut_off(secret, rank, log, side):
    mounted = secret(OLD)
    changing, stale = rank("tcp"), rank("tcp", key=OLD)
    sender, receiver = (stale, changing) if side else (changing, stale)
    move(sender, receiver)
    waiting = receiver.receive("r", sender)
    mounted.write(NEW)
    failed(waiting, kf.AuthenticationError, "removed every key")
    assert any(f"closing the connection to {stale.address}" in text for text in warnings(log))


@pytest.mark.slow
def test_a_rank_joins_again_once_its_key_file_has_caught_up(secret, rank, log):
    topology, first = kf.Topology(tp=2), secret(OLD)
    leader, second = rank("tcp", topology), secret(OLD)
    member = rank("tcp", topology, 1, leader.address)
    until(lambda: len(member.ferry.dump()["ranks"]) == 2)
    first.write(NEW)
    until(lambda: "turned away" in log.text)
    second.write(NEW)
    until(lambda: member.ferry._runtime.membership.roster.version == 2)
    move([leader, member], rank("tcp", key=NEW))


def test_a_proof_of_a_key_is_good_for_one_connection_and_direction():
    def shake():
        caller, listener = Handshake(OLD, calling=True), Handshake(OLD, calling=False)
        while caller.wanted:
            listener.feed(caller.take())
            caller.feed(listener.take())
        return caller, listener

    (caller, listener), (other, _) = shake(), shake()
    assert listener.peer_holds_any([NEW], caller.prove_holding([NEW]))
    assert not listener.peer_holds_any([NEW], listener.prove_holding([NEW]) + other.prove_holding([NEW]))
