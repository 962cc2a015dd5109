"""Ports on loopback that fail in each way. Each is given as `host:port`."""

import socket
from contextlib import contextmanager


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
