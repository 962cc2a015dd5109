"""Two network namespaces joined by a veth pair, which goes down and comes back."""

import os
import secrets
import shutil
import subprocess

import pytest

from tests.transfer.rig import until

pytestmark = pytest.mark.slow
HOSTS = ("10.213.0.1", "10.213.0.2")
DONE, LOST = ("DONE", None), ("FAILED", "PeerLostError")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@pytest.fixture
def spaces(stack):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    names = [f"kvferry-{secrets.token_hex(4)}" for _ in HOSTS]
    try:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
    for name, host in zip(names, HOSTS, strict=True):
        ip(f"-n {name} address add {host}/30 dev wire")
        ip(f"-n {name} link set wire up")
    return names


def move(sender, receiver, request):
    sender.call("send", request)
    receiver.call("receive", request, sender.address)
    outcome = receiver.call("outcome", request)
    assert outcome != DONE or receiver.call("holds", request)
    return outcome


def test_a_partition_ends_both_sides_and_heals(spaces, process):
    settings = {"backend": "tcp", "host": "0.0.0.0", "heartbeat_s": 2.0}
    sender, receiver = (
        process(prefix=("ip", "netns", "exec", space), advertise_host=host, **settings)
        for space, host in zip(spaces, HOSTS, strict=True)
    )
    assert move(sender, receiver, "before") == DONE
    sender.call("send", "cut", streaming=True)
    receiver.call("receive", "cut", sender.address)
    until(lambda: sender.call("receivers_waiting", "cut"))
    ip(f"-n {spaces[0]} link set wire down")
    assert sender.call("outcome", "cut") == receiver.call("outcome", "cut") == LOST
    assert move(sender, receiver, "meanwhile") == LOST
    assert receiver.call("dump")["senders"] == {}
    assert sender.call("dump")["receivers"] == []
    ip(f"-n {spaces[0]} link set wire up")
    assert any(move(sender, receiver, f"after {n}") == DONE for n in range(3))  # ARP may remember the outage


def test_shm_is_refused_across_namespaces_on_both_sides(spaces, process):
    sender, receiver = (
        process(prefix=("ip", "netns", "exec", space), backend="shm", host=host)
        for space, host in zip(spaces, HOSTS, strict=True)
    )
    assert move(sender, receiver, "r") == sender.call("outcome", "r") == ("FAILED", "BackendError")
