"""Where the key comes from, and what a wrong one costs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvferry as kf
from tests.transfer.rig import done, failed, move, pending, until


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.delenv("KVFERRY_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "kvferry" / "key"


def test_a_wrong_key_fails_that_receive_and_leaves_the_offer_alone(rank, log):
    sender, stranger, friend = rank(key="right"), rank(key="wrong"), rank(key="right")
    out = sender.send("r")
    failed(stranger.receive("r", sender), kf.AuthenticationError, "key differs")
    stranger.ferry.decline("other", sender.address)
    pending(out)
    done(friend.receive("r", sender), out)
    move(sender, friend, "other")
    assert stranger.clean()
    until(lambda: "turned away 127.0.0.1" in log.text)
    assert "right" not in log.text
    assert "wrong" not in log.text


def test_a_rank_with_a_wrong_key_cannot_join(rank):
    leader = rank(topology=kf.Topology(tp=2))
    stranger = rank(topology=kf.Topology(tp=2), rank=1, leader=leader.address, key="wrong")
    failed(stranger.send("r"), kf.AuthenticationError)
    assert list(leader.ferry.dump()["ranks"]) == [0]


def test_the_key_comes_from_the_config_then_the_environment_then_the_file(rank, key_file, monkeypatch):
    from_file = rank()
    monkeypatch.setenv("KVFERRY_KEY", "of the environment")
    move(from_file, rank(key=key_file.read_text().strip()))
    move(rank(), rank(key="of the environment"))
    failed(rank().receive("r", from_file), kf.AuthenticationError)


def test_ranks_that_start_together_make_one_private_key_file(rank, key_file):
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda _: rank(), range(4))
    for number, other in enumerate(others):
        move(first, other, f"r{number}")
    assert list(key_file.parent.iterdir()) == [key_file]
    assert key_file.stat().st_mode & 0o777 == 0o600
    assert len(key_file.read_text().strip()) == 64


@pytest.mark.parametrize(("text", "mode", "error"), [("secret", 0o644, "chmod 600"), ("\n", 0o600, "is empty")])
def test_a_bad_key_file_is_refused(rank, key_file, text, mode, error):
    key_file.parent.mkdir()
    key_file.write_text(text)
    key_file.chmod(mode)
    with pytest.raises(kf.UsageError, match=error):
        rank()


def test_a_config_does_not_show_its_key():
    assert "secret" not in repr(kf.TransceiverConfig(key="secret"))
