"""NIXL's real LIBFABRIC plugin, over libfabric's tcp provider. tests/backends/libfabric-env installs what it needs."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.backends.hosts import carrier, start_hosts
from tests.backends.support import LARGE
from tests.transfer.rig import until

PREFIX = os.environ.get("KVFERRY_LIBFABRIC")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PREFIX, reason="set KVFERRY_LIBFABRIC to a folder made by tests/backends/libfabric-env"),
]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    prefix = Path(PREFIX).resolve()
    variables = {"LD_LIBRARY_PATH": f"{prefix}/stubs:{prefix}/lib", "PYTHONPATH": f"{prefix}/nixl"}
    with ExitStack() as stack:
        yield start_hosts(stack, tmp_path_factory.mktemp("hosts"), 3, FI_PROVIDER="tcp", **variables)


def start(hosts, backend="nixl", **options):
    for host in hosts:
        host.start(backend, nixl_plugin="LIBFABRIC", **LARGE | options)
    return hosts


@pytest.mark.parametrize("direct", [False, True])
def test_bytes_move_and_the_environment_stays_as_it_was(hosts, direct):
    sender, receiver = start(hosts[:2], direct=direct)
    assert carrier(sender, receiver, "r") == "nixl"
    assert sender.do("has_its_first_environment")
    assert receiver.do("has_its_first_environment")


def test_a_read_does_not_wait_out_long_sleeps_of_the_senders_thread(hosts):
    """With a sleep of 100 ms between polls, every request would take at least one."""
    sender, receiver = start(hosts[:2], dim=8)
    times_s = []
    for number in range(20):
        began = time.monotonic()
        assert carrier(sender, receiver, f"r{number}") == "nixl"
        times_s.append(time.monotonic() - began)
    assert min(times_s) < 0.05


def test_a_sender_is_read_again_after_its_link_has_closed(hosts):
    sender, receiver = start(hosts[:2], heartbeat_s=10)
    assert carrier(sender, receiver, "first") == "nixl"
    receiver.do("cut_connections")
    until(lambda: sender.do("has_no_receiver"))
    assert carrier(sender, receiver, "second") == "nixl"


def test_a_host_behind_a_firewall_is_read_by_tcp_and_delays_no_other_and_not_the_exit(hosts):
    """It comes last, since it ends a host."""
    receiver, walled, healthy = start(hosts, "auto", heartbeat_s=4)
    walled.admit_only_kvferry("drop")
    assert carrier(walled, receiver, "walled") == "tcp"
    assert carrier(healthy, receiver, "healthy") == "nixl"
    assert receiver.exit() == 0
