"""Ports on loopback: some that fail, each given as `host:port`, and a mapping."""

import select
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextmanager
def silent_port():
    with socket.create_server(("127.0.0.1", 0), backlog=128) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def black_hole():
    """The kernel drops the packets of new connections while a listener's queue is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server, socket.create_connection(server.getsockname()):
        yield f"127.0.0.1:{server.getsockname()[1]}"


def free_port():
    with closed_port() as peer:
        return int(peer.rpartition(":")[2])


@contextmanager
def mapping():
    """The settings of a rank that listens on 127.0.0.1, behind another port of 127.0.0.2."""
    inner = free_port()
    stop, stopped = socket.socketpair()
    with socket.create_server(("127.0.0.2", 0)) as server, stop, stopped:
        relay = threading.Thread(target=_relay, args=(server, inner, stopped))
        relay.start()
        try:
            yield {"port": inner, "advertise_host": "127.0.0.2", "advertise_port": server.getsockname()[1]}
        finally:
            stop.send(b"!")
            relay.join()


def _relay(server, inner, stopped):
    others = {}
    with ExitStack() as stack:
        while (end := select.select([stopped, server, *others], [], [])[0][0]) is not stopped:
            if end is server:
                caller = stack.enter_context(server.accept()[0])
                callee = stack.enter_context(socket.create_connection(("127.0.0.1", inner)))
                others |= {caller: callee, callee: caller}
                continue
            with suppress(OSError):
                if data := end.recv(1 << 16):
                    others[end].sendall(data)
                    continue
            with suppress(OSError):
                others.pop(end).shutdown(socket.SHUT_WR)
