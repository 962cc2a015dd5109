# procmem.py
import ctypes
import os

from kvferry.backends import Backend, Inlet, Outlet


class ProcMemBackend(Backend):
    name = "procmem"

    def inlet(self, route):
        return ProcMemInlet(self.context)

    def outlet(self, route, greeting):
        return Outlet(str(os.getpid()).encode(), self.context.ring("send"))


class ProcMemInlet(Inlet):
    staged, transport, memory = True, "/proc/PID/mem", None

    def __init__(self, context):
        self.reactor, self.ring = context.reactor, context.ring("receive")

    def attach(self, reply, peer):
        self.memory = open(f"/proc/{int(reply)}/mem", "rb", buffering=0)

    def read(self, copy, tag, done):
        slot = (ctypes.c_char * copy.nbytes).from_address(copy.dst)
        whole = os.preadv(self.memory.fileno(), [slot], copy.src) == copy.nbytes
        self.reactor.soon(lambda: done(None if whole else ConnectionError("the sender is gone")))
        return lambda: False

    def close(self):
        if self.memory:
            self.memory.close()
