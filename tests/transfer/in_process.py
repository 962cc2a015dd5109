"""A backend written in Python, so that a test can make any of its steps fail. It works within one process."""

import ctypes
import secrets
import weakref
from collections import deque

from kvferry.backends import Backend, Inlet, Outlet

_inlets = weakref.WeakValueDictionary()  # by their greetings


class InProcessBackend(Backend):
    name = "in_process"

    def inlet(self, route):
        return InProcessInlet(self.context)

    def outlet(self, route, greeting):
        return InProcessOutlet(self.context, _inlets[greeting].chunks)


class InProcessInlet(Inlet):
    staged, transport = True, "a queue"

    def __init__(self, context):
        self.reactor, self.ring = context.reactor, context.ring("receive")
        self.greeting, self.chunks = secrets.token_bytes(8), deque()
        _inlets[self.greeting] = self

    def attach(self, reply, peer):
        pass

    def read(self, copy, tag, done):
        ctypes.memmove(copy.dst, self.chunks.popleft(), copy.nbytes)
        self.reactor.soon(lambda: done(None))
        return lambda: False

    def close(self):
        pass


class InProcessOutlet(Outlet):
    def __init__(self, context, chunks):
        super().__init__(b"", context.ring("send"))
        self.table, self.chunks = context.table, chunks

    def post(self, copy, tag, done):
        self.chunks.append(ctypes.string_at(copy.src, copy.nbytes))
