"""Backends of each shape that the interface allows, written only against its public names.

Those that push work between processes. Those that pull read the sender's addresses as they are, so within one.
"""

import ctypes
import socket
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import kvferry as kf
from kvferry.backends import Backend, Copy, Inlet, Outlet, Ring

SITE = Path(__file__).with_name("site")
"""On `sys.path`, it installs them."""


class Valve:
    """Lets a test hold back the reads of a receiver, and see what the backend was asked."""

    def __init__(self):
        self.budget = float("inf")  # reads that may still end
        self.stoppable = True
        self.reads, self.cancels, self.discards, self.closes = [], [], [], []
        self.faults = {}  # by the name of a method, what it raises once

    def check(self, method):
        if method in self.faults:
            raise self.faults.pop(method)

    def admits(self):
        if self.budget < 1:
            return False
        self.budget -= 1
        return True


valve = Valve()


class PullInlet(Inlet):
    """Reads wait in line, and the first one is polled by `reactor.watch`."""

    staged, transport = True, "memmove"

    def __init__(self, context, ring):
        self.context, self.ring, self.line = context, ring, deque()
        self.valve = valve

    def attach(self, reply, peer):
        self.valve.check("attach")
        self.keep = _lent.get(reply)

    def locate(self, address, nbytes):
        self.valve.check("locate")
        return address + 1  # `read` undoes it

    def read(self, copy, tag, done):
        self.valve.check("read")
        self.valve.reads.append(copy)
        self.line.append(entry := _Read(copy, done))
        if len(self.line) == 1:
            self.context.reactor.watch(self.admits, self.serve)
        return partial(self.cancel, entry)

    def admits(self):
        return self.line[0].cancelled or self.valve.admits()

    def serve(self, _):
        entry = self.line.popleft()
        if not entry.cancelled:
            self.move(entry)
        if self.line:
            self.context.reactor.watch(self.admits, self.serve)

    def move(self, entry):
        copy = entry.copy
        if self.ring:
            ctypes.memmove(copy.dst, copy.src - 1, copy.nbytes)
            entry.done(self.valve.faults.pop("done", None))
        else:
            entry.stop = self.context.copier.start(copy._replace(src=copy.src - 1), entry.done)

    def cancel(self, entry):
        self.valve.cancels.append(entry.copy)
        if not self.valve.stoppable:
            return False
        entry.cancelled = True
        return entry.stop() if entry.stop else True

    def discard(self, nbytes):
        self.valve.discards.append(nbytes)

    def close(self):
        self.valve.closes.append(self)


class _Read:
    def __init__(self, copy, done):
        self.copy, self.done, self.cancelled, self.stop = copy, done, False, None


_lent = {}


class PullBackend(Backend):
    name = "pull"

    def inlet(self, route):
        valve.check("inlet")
        return PullInlet(self.context, self.make_ring("receive"))

    def outlet(self, route, greeting):
        valve.check("outlet")
        ring = self.make_ring("send")
        reply = str(id(self)).encode()
        _lent.setdefault(reply, []).append(ring)
        return Outlet(reply, ring)

    def make_ring(self, purpose):
        return self.context.ring(purpose)

    def close(self):
        _lent.pop(str(id(self)).encode(), None)


class OwnRingsBackend(PullBackend):
    name = "own_rings"

    def make_ring(self, purpose):
        return Ring(self.context.copier, 3, 48 << 10 if purpose == "send" else 40 << 10, False)


class PullInPlaceBackend(PullBackend):
    name = "pull_in_place"

    def make_ring(self, purpose):
        return self.context.ring(purpose) if purpose == "send" else None


class UnstagedInlet(PullInlet):
    staged = False

    def move(self, entry):
        for src, dst, size in zip(*entry.copy.plan.fragments(), strict=True):
            ctypes.memmove(int(dst), int(src) - 1, int(size))
        entry.done(self.valve.faults.pop("done", None))


class UnstagedBackend(Backend):
    name = "unstaged"

    def inlet(self, route):
        valve.check("inlet")
        return UnstagedInlet(self.context, None)

    def outlet(self, route, greeting):
        valve.check("outlet")
        return Outlet(b"")


class PushInlet(Inlet):
    """Its socket is watched by `reactor.register`."""

    staged, transport, socket = True, "a socket", None

    def __init__(self, context):
        self.context, self.ring = context, context.ring("receive")
        self.inbox, self.reads, self.registered = bytearray(), deque(), False

    def attach(self, reply, peer):
        self.socket = self.context.doorway.enter(peer, reply)
        self.socket.setblocking(False)

    def read(self, copy, tag, done):
        if not self.registered:
            self.context.reactor.register(self.socket.fileno(), self.readable)
            self.registered = True
        self.reads.append((copy, done))
        self.context.reactor.soon(self.deliver)
        return lambda: False

    def readable(self, _):
        data = b""
        with suppress(ConnectionError):
            data = self.socket.recv(1 << 20)
        if not data:
            self.context.reactor.unregister(self.socket.fileno())
        self.inbox += data
        self.deliver()

    def deliver(self):
        while self.reads and len(self.inbox) >= self.reads[0][0].nbytes:
            copy, done = self.reads.popleft()
            ctypes.memmove(copy.dst, bytes(self.inbox[: copy.nbytes]), copy.nbytes)
            del self.inbox[: copy.nbytes]
            done(None)

    def close(self):
        if self.socket:
            self.context.reactor.unregister(self.socket.fileno())
            self.socket.close()
        while self.reads:
            self.context.reactor.soon(partial(self.reads.popleft()[1], ConnectionError("the link is closed")))


class PushOutlet(Outlet):
    """With no ring, it packs each chunk through `context.copier`."""

    socket = None

    def __init__(self, context, ring):
        super().__init__(context.doorway.expect(self.adopt), ring)
        self.context, self.posts, self.closed = context, deque(), False

    def adopt(self, connection):
        self.socket = connection
        connection.setblocking(False)

    def post(self, copy, tag, done):
        valve.check("post")
        post = _Post(np.empty(copy.nbytes, np.uint8), done)
        dense = Copy(kf.TransferPlan(), 0, copy.nbytes, copy.src) if self.ring else copy
        post.stop = self.context.copier.start(dense._replace(dst=post.data.ctypes.data), post.packed)
        self.posts.append(post)
        if len(self.posts) == 1:
            self.context.reactor.watch(self.write, self.written)
        return post.cancel

    def write(self):
        post = self.posts[0]
        if not post.stop and not self.closed:
            with suppress(BlockingIOError):
                post.data = post.data[self.socket.send(post.data, socket.MSG_NOSIGNAL) :]
        return self.closed or not len(post.data)

    def written(self, error):
        post = self.posts.popleft()
        if self.posts:
            self.context.reactor.watch(self.write, self.written)
        if post.done and not self.closed:
            post.done(error)

    def close(self):
        self.closed = True
        self.context.doorway.revoke(self.reply)
        for post in self.posts:
            post.cancel()
        if self.socket:
            self.socket.close()


class _Post:
    def __init__(self, data, done):
        self.data, self.done, self.stop = data, done, None

    def packed(self, _):
        self.stop = None

    def cancel(self):
        """Its bytes are sent all the same, whatever they are, to keep the stream in step."""
        if self.stop:
            self.stop()
        self.stop = self.done = None
        return True


class PushBackend(Backend):
    name = "push"

    def inlet(self, route):
        return PushInlet(self.context)

    def outlet(self, route, greeting):
        return PushOutlet(self.context, self.context.ring("send"))


class PushFromPoolBackend(PushBackend):
    name = "push_from_pool"

    def outlet(self, route, greeting):
        return PushOutlet(self.context, None)
