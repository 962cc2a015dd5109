"""`host="auto"`, on nodes that are network namespaces with no way out."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import kvferry as kf
from tests.transfer.rig import Rank, move

try:
    sender, receiver = Rank("tcp", host="auto"), Rank("tcp", host="::", advertise_host="auto")
except kf.UsageError as error:
    print(error)
else:
    move(sender, receiver)
    print(sender.address, receiver.address)
"""
LINKS = "link set lo up; link add name one up type veth peer name two; link set two up"
BOTH = "address add 10.1.0.5/24 dev one; address add 10.2.0.5/24 dev two"


def on_node(setup):
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    script = "".join(f"ip {line}\n" for line in f"{LINKS}; {setup}".split(";")) + 'exec "$@"'
    command = ["unshare", "-rn", "sh", "-ec", script, "sh", sys.executable, "-c", PROGRAM]
    return subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("setup", "host"),
    [
        (f"{BOTH}; route add default via 10.1.0.1 metric 100; route add default via 10.2.0.1 metric 20", "10.2.0.5"),
        ("address add 10.1.0.5/24 dev one; route add unreachable default", "10.1.0.5"),
        (
            "address add 10.1.0.5/24 dev one; link add name idle type bridge; address add 10.3.0.1/24 dev idle",
            "10.1.0.5",
        ),
        (
            "address add 169.254.7.2/22 dev one; route add default dev one; address add fd00:1::5/64 dev one nodad;"
            "address add fd00:2::5/64 dev two nodad; route add default via fd00:2::1",
            "[fd00:2::5]",
        ),
    ],
    ids=["the best default route", "the only address", "an interface that is down", "ipv6"],
)
def test_auto_is_the_nodes_own_address(setup, host):
    assert on_node(setup).count(f"kvferry://{host}:") == 2


def test_auto_never_falls_back_to_loopback():
    assert "finds no address" in on_node("address add 10.9.0.1/32 dev lo")


def test_auto_does_not_guess_among_several_addresses():
    printed = on_node(BOTH)
    assert all(part in printed for part in ("no default route", "10.1.0.5 on one", "10.2.0.5 on two"))
