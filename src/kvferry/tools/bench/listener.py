"""`--listen` and `--connect`: the sending process runs on another machine. Both ends first prove the key."""

import hashlib
import logging
import socket
import struct
import subprocess
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from kvferry.errors import KVFerryError, UsageError
from kvferry.host_port import split_host_port
from kvferry.keys import Keys
from kvferry.tools.synthetic.worker import spawn

log = logging.getLogger("kvferry")
_HANDSHAKE_S = 10
_REFUSALS = (AuthenticationError, AssertionError, EOFError, OSError, ValueError)  # as multiprocessing raises them


def create_server(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def listen(address: str, ready: Callable[[int], None]) -> None:
    """Starts a sending process for each caller that proves the key, until interrupted. `ready` is given the port."""
    key = _key()
    try:
        server = create_server(*split_host_port(address))
    except OSError as error:
        raise UsageError(f"cannot listen on {address}: {error.strerror}") from None
    children: list[subprocess.Popen[bytes]] = []
    try:
        ready(server.getsockname()[1])
        while True:
            caller, (name, *_) = server.accept()
            children = [child for child in children if child.poll() is None]
            try:
                with caller:
                    _authenticate(caller, key, listening=True)
                    children.append(spawn(caller.fileno(), caller.getsockname()[0]))
            except _REFUSALS as error:
                log.warning("refused %s, which did not prove the key (%s)", name, type(error).__name__)
    finally:
        server.close()
        for child in children:
            child.kill()
            child.wait()


def connect(address: str) -> socket.socket:
    target, key = split_host_port(address), _key()
    try:
        with socket.create_connection(target, _HANDSHAKE_S) as listener:
            _authenticate(listener, key, listening=False)
            return listener.dup()
    except AuthenticationError:
        raise KVFerryError(f"{address} holds another key: set the same KVFERRY_KEY on both machines") from None
    except _REFUSALS as error:
        raise KVFerryError(f"no `kvferry bench --listen` answers at {address}: {error}") from None


def _key() -> bytes:
    return hashlib.sha256(f"kvferry bench {Keys().first}".encode()).digest()


def _authenticate(peer: socket.socket, key: bytes, listening: bool) -> None:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_S, 0))
    with Connection(peer.dup().detach()) as connection:
        for step in (deliver_challenge, answer_challenge) if listening else (answer_challenge, deliver_challenge):
            step(connection, key)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
