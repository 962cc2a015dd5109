"""The copy loop for GPU memory: one launch a plan."""

import ctypes
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvferry.copy.copier import Cancel, Copier, Copy, table
from kvferry.copy.cuda import kernel
from kvferry.copy.cuda.driver import call, cu, device, finished
from kvferry.errors import BackendError
from kvferry.native import _native
from kvferry.reactor import Done, Reactor

_SMALL_BYTES = 64 << 20  # copies up to this size have a stream of their own, and so never queue behind a large one
_QUEUED_BYTES, _QUEUED_LAUNCHES = 4 << 30, 8  # a launch cannot be taken back, so these bound what a cancel waits for
_TABLE_BYTES = 256 << 10
_BYTES_A_BLOCK = 16 << 10  # a small copy takes no more SMs than it can keep busy


@dataclass(eq=False)
class _Launch:
    copy: Copy
    done: Done | None  # None once cancelled
    scratch: "_Scratch | None" = None  # set while the GPU has it


class _Scratch:
    """Where a launch's table lies, on the host and on the GPU, and the event that follows it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.host, self.gpu = int(call(cu.cuMemAllocHost, size)), call(cu.cuMemAlloc, size)
        self.event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class CudaCopier(Copier):
    def __init__(self, reactor: Reactor, ordinal: int, max_sms: int | None) -> None:
        self.device = ordinal
        self.reactor, self.gpu, self.function = reactor, device(ordinal), kernel.load(ordinal)
        sms = self.gpu.attribute("MULTIPROCESSOR_COUNT")
        self.blocks = min(sms, sms - sms // 4 if max_sms is None else max_sms or sms)  # one block fills an SM
        with self.gpu:
            self._small, self._large = _Queue(self), _Queue(self)

    def start(self, copy: Copy, done: Done) -> Cancel:
        return (self._small if copy.nbytes <= _SMALL_BYTES else self._large).start(_Launch(copy, done))

    def reach(self, address: int, nbytes: int) -> Callable[[], None]:
        with self.gpu:
            call(
                cu.cuMemHostRegister, address, nbytes, cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
            )
            mapped = int(call(cu.cuMemHostGetDevicePointer, address, 0))
        undo = partial(self.gpu.release, cu.cuMemHostUnregister, address)
        if mapped != address:
            undo()
            raise BackendError("this GPU cannot address registered host memory by its host address")
        return undo

    def close(self) -> None:
        self._small.close()
        self._large.close()


class _Queue:
    """One stream's launches, in order."""

    def __init__(self, copier: CudaCopier) -> None:
        self._copier, self._gpu = copier, copier.gpu
        _, highest = call(cu.cuCtxGetStreamPriorityRange)
        self._stream = call(cu.cuStreamCreateWithPriority, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, highest)
        self._waiting: deque[_Launch] = deque()
        self._running: deque[_Launch] = deque()
        self._scratches = [_Scratch(_TABLE_BYTES) for _ in range(_QUEUED_LAUNCHES)]
        self._free = list(self._scratches)
        self._values = (ctypes.c_int64 * 6)()  # the kernel's arguments, and a pointer to each
        self._pointers = (ctypes.c_void_p * 6)(*(ctypes.addressof(self._values) + 8 * n for n in range(6)))

    def start(self, launch: _Launch) -> Cancel:
        self._waiting.append(launch)
        self._feed()
        return partial(self._cancel, launch)

    def close(self) -> None:
        self._copier.reactor.unwatch(self._oldest_finished)
        self._gpu.release(cu.cuStreamSynchronize, self._stream)
        self._gpu.release(cu.cuStreamDestroy, self._stream)
        for scratch in self._scratches:
            self._gpu.release(cu.cuEventDestroy, scratch.event)
            self._gpu.release(cu.cuMemFree, scratch.gpu)
            self._gpu.release(cu.cuMemFreeHost, scratch.host)

    def _cancel(self, launch: _Launch) -> bool:
        launch.done = None
        if launch.scratch:
            self._gpu.release(cu.cuEventSynchronize, launch.scratch.event)
        return True

    def _feed(self) -> None:
        while self._waiting and len(self._running) < _QUEUED_LAUNCHES:
            if sum(launch.copy.nbytes for launch in self._running) >= _QUEUED_BYTES:
                break
            if (launch := self._waiting.popleft()).done:
                try:
                    with self._gpu:
                        self._launch(launch)
                    self._running.append(launch)
                except BackendError as error:
                    self._gpu.release(cu.cuStreamSynchronize, self._stream)
                    self._copier.reactor.soon(partial(self._report, launch, error))
        if self._running:
            self._copier.reactor.watch(self._oldest_finished, self._retire)

    def _launch(self, launch: _Launch) -> None:
        copy = launch.copy
        words = table(copy.plan)
        data = words + _native.alignments(words, *copy[1:])
        scratch = self._scratch(len(data))
        ctypes.memmove(scratch.host, data, len(data))
        call(cu.cuMemcpyHtoDAsync, scratch.gpu, scratch.host, len(data), self._stream)
        self._values[:] = [int(scratch.gpu), int(scratch.gpu) + len(words), *copy[1:]]
        blocks = min(self._copier.blocks, copy.nbytes // _BYTES_A_BLOCK + 1)
        shape = (blocks, 1, 1, kernel.THREADS, 1, 1)
        call(cu.cuLaunchKernel, self._copier.function, *shape, 0, self._stream, ctypes.addressof(self._pointers), 0)
        call(cu.cuEventRecord, scratch.event, self._stream)
        self._free.remove(scratch)
        launch.scratch = scratch

    def _scratch(self, size: int) -> _Scratch:
        """Freeing GPU memory waits for the whole device, so a scratch that is too small is kept, not replaced."""
        for scratch in self._free:
            if scratch.size >= size:
                return scratch
        scratch = _Scratch(1 << size.bit_length())
        self._scratches.append(scratch)
        self._free.append(scratch)
        return scratch

    def _oldest_finished(self) -> bool:
        scratch: Any = self._running[0].scratch
        return finished(cu.cuEventQuery, scratch.event)

    def _retire(self, error: Exception | None) -> None:
        launch = self._running.popleft()
        if launch.scratch:
            self._free.append(launch.scratch)
        launch.scratch = None
        self._feed()
        self._report(launch, error)

    @staticmethod
    def _report(launch: _Launch, error: Exception | None) -> None:
        if launch.done:
            launch.done(error)
