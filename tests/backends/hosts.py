"""Hosts for tests: a process in a network namespace of its own for each, joined by a bridge in another."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from ctypes import CDLL, POINTER, c_char_p
from itertools import takewhile
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest

import kvferry as kf
from kvferry.backends.nixl.agent import Agent
from kvferry.process import die_with
from kvferry.transfer.control import connection
from tests.transfer.rig import PATIENCE_S, Rank, port


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


def make_network(stack, count):
    """The address in each of `count` new namespaces, by its name."""
    switch, *spaces = (f"kvferry-{secrets.token_hex(4)}" for _ in range(count + 1))
    try:
        for name in (switch, *spaces):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add hub up type bridge")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
    addresses = {space: f"10.214.0.{number}" for number, space in enumerate(spaces, 1)}
    for number, (space, address) in enumerate(addresses.items(), 1):
        ip(f"-n {switch} link add wire{number} up master hub type veth peer name eth0 netns {space}")
        ip(f"-n {space} address add {address}/24 dev eth0")
        ip(f"-n {space} link set eth0 up")
    return addresses


def start_hosts(stack, folder, count, **variables):
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables, for network namespaces with firewalls")
    hosts = []
    for space, address in make_network(stack, count).items():
        hosts.append(Host(space, address, folder / space, variables))
        stack.callback(hosts[-1].kill)
    return hosts


class Host:
    """`do` calls a method of `Child`."""

    def __init__(self, space, ip_address, output, variables):
        self._enter, self._ip_address, self._output = ["ip", "netns", "exec", space], ip_address, output
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "NIXL_"))}
        self._pipe, theirs = Pipe()
        with theirs, output.open("a") as file:
            self._child = subprocess.Popen(
                [*self._enter, sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parents[2],
                env=inherited | variables,
                stdout=file,
                stderr=file,
            )

    def do(self, *call):
        self.begin(*call)
        return self.result()

    def begin(self, *call):
        self._pipe.send(call)

    def result(self):
        assert self._pipe.poll(2 * PATIENCE_S), "the host does not answer"
        return self._pipe.recv()

    def start(self, backend, **options):
        """A new rank, with no firewall and no output so far."""
        self.thaw()
        self.open_firewall()
        self.address = self.do("start", {"backend": backend, "host": self._ip_address} | options)
        self._output.write_text("")

    def admit_only_kvferry(self, verdict):
        rules = f"ct state established,related accept; tcp dport {port(self.address)} accept; ip protocol tcp {verdict}"
        self._nft(f"table inet wall {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}")

    def dial_only_kvferry(self, peer):
        """Where both sides dial, as with `ucx`, a firewall against callers alone leaves a way."""
        rules = f"ct state established accept; tcp dport {port(peer.address)} accept; ip protocol tcp drop"
        self._nft(f"table inet wall {{ chain out {{ type filter hook output priority 0; {rules}; }}; }}")

    def cut_fabric(self):
        """As `admit_only_kvferry` for a sender, but also for the connections that it already has."""
        rules = f"tcp dport {port(self.address)} accept; ip protocol tcp drop"
        self._nft(f"table inet wall {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}")

    def open_firewall(self):
        self._nft("flush ruleset")

    def printed(self):
        return self._output.read_text()

    def is_dialling(self):
        """Whether a connection of its own awaits its first answer."""
        rows = Path(f"/proc/{self._child.pid}/net/tcp").read_text().splitlines()
        return any(row.split()[3] == "02" for row in rows)

    def is_frozen(self):
        return Path(f"/proc/{self._child.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"

    def thaw(self):
        self._child.send_signal(signal.SIGCONT)

    def exit(self):
        """The exit status of a program that ends without closing its rank."""
        self._pipe.close()
        return self._child.wait(PATIENCE_S)

    def kill(self):
        self._child.kill()
        self._child.wait()
        self._pipe.close()

    def _nft(self, rules):
        subprocess.run([*self._enter, "nft", rules], check=True)


def ask(sender, receiver, request):
    sender.do("send", request)
    receiver.do("receive", request, sender.address)


def carrier(sender, receiver, request):
    """Of one whole request: the backend that has carried it, or else its error."""
    ask(sender, receiver, request)
    return receiver.do("outcome", request)


def c_environment():
    """As native code sees it. `os.environ` is only a copy from the start of the process."""
    return list(takewhile(bool, POINTER(c_char_p).in_dll(CDLL(None), "environ")))


class Child:
    def __init__(self):
        self._stack, self._transfers, self._log = ExitStack(), {}, BufferingHandler(1000)
        logging.getLogger("kvferry").addHandler(self._log)
        self._first_environment = c_environment()

    def start(self, options):
        self.close()
        if options["backend"] == "ucx":  # see `nixl_before_ucxx`
            with suppress(kf.BackendError):
                Agent("UCX", False, None).close()
        self._log.flush()
        self._rank = Rank(**options)
        return self._stack.enter_context(self._rank.ferry).address

    def close(self):
        self._stack.close()

    def send(self, request):
        self._transfers[request] = self._rank.send(request)

    def receive(self, request, source):
        self._transfers[request] = self._rank.receive(request, source)

    def is_pending(self, request):
        return self._transfers[request].status is kf.Status.PENDING

    def outcome(self, request):
        transfer = self._transfers[request]
        if transfer.wait(PATIENCE_S) is not kf.Status.DONE:
            return repr(transfer.error)
        return transfer.stats.backend if self._rank.holds(request) else "wrong bytes"

    def warnings(self):
        return [record.getMessage() for record in self._log.buffer]

    def has_its_first_environment(self):
        return c_environment() == self._first_environment

    def freeze_after(self, num_messages):
        """It stops itself once it has sent so many messages of first contact."""
        tell, sent = connection.Connection.tell, []

        def tell_and_stop(self, message):
            tell(self, message)
            sent.append(message)
            if len(sent) == num_messages:
                connection.Connection.tell = tell
                os.kill(os.getpid(), signal.SIGSTOP)

        connection.Connection.tell = tell_and_stop

    def has_no_receiver(self):
        return not self._rank.ferry.dump()["receivers"]

    def cut_connections(self):
        runtime = self._rank.ferry._runtime
        with runtime.reactor:
            for each in list(runtime.network._connections):
                each.close(kf.PeerLostError("cut by the test"))


def _serve():
    die_with(os.getppid(), signal.SIGKILL)
    pipe, child = Connection(int(sys.argv[1])), Child()
    with suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(child, method)(*arguments))


if __name__ == "__main__":
    _serve()
