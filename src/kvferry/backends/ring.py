"""Bounded staging memory, shared out so that a peer that stalls cannot take it all."""

import mmap
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kvferry.cache.memory import shared_array
from kvferry.copy.copier import Copier


class Ring:
    """`nbytes` at `address`, on GPU `device` or else in host memory. It is freed when nobody refers to it.

    Half of the slots are kept for peers that hold none, so every peer moves on while others are frozen.
    """

    def __init__(self, copier: Copier, slots: int, slot_bytes: int, on_gpu: bool, shareable: bool = True) -> None:
        self.nbytes, self.slot_bytes = slots * slot_bytes, slot_bytes
        self.device = copier.device if on_gpu else None
        if self.device is None:
            array = shared_array(self.nbytes, populate=False) if shareable else _huge_pages(self.nbytes)
            self.address: int = array.ctypes.data
            weakref.finalize(self, _unpin, copier.reach(self.address, self.nbytes), array).atexit = False
        else:
            from kvferry.copy.cuda import driver, memory

            gpu = driver.device(self.device)
            self.address = memory.allocate(gpu, self.nbytes)
            weakref.finalize(self, gpu.release, driver.cu.cuMemFree, self.address).atexit = False
        self._free = [self.address + n * slot_bytes for n in reversed(range(slots))]  # a stack: warm slots first
        self._reserve = slots // 2
        self._owners: dict[int, Callable[[], None]] = {}
        self._held: Counter[Callable[[], None]] = Counter()
        self._waiting: dict[Callable[[], None], None] = {}

    def take(self, retry: Callable[[], None]) -> int | None:
        """A slot's address. `retry` stands for the peer; after None it is called when it is worth asking again."""
        if len(self._free) <= (self._reserve if retry in self._held else 0):
            self._waiting[retry] = None
            return None
        slot = self._free.pop()
        self._owners[slot] = retry
        self._held[retry] += 1
        return slot

    def give(self, slot: int) -> None:
        owner = self._owners.pop(slot)
        self._held[owner] -= 1
        if not self._held[owner]:
            del self._held[owner]
        self._free.append(slot)
        for retry in list(self._waiting):
            if self._free and retry in self._waiting:
                del self._waiting[retry]
                retry()

    @property
    def slots_in_use(self) -> int:
        return len(self._owners)


def _huge_pages(nbytes: int) -> NDArray[np.uint8]:
    """Quicker to register, and for another process to read. Kernels seldom give them for shareable memory."""
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    mapping.madvise(mmap.MADV_DONTFORK)  # after a fork, a write would move a page away from the device that pinned it
    return np.frombuffer(mapping, np.uint8)


def _unpin(undo: Callable[[], None], array: object) -> None:
    """Takes `array` to keep it mapped until now."""
    undo()
