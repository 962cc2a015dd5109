"""Bounded staging memory. The core shares it out: see csrc/staging/ring.h."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvferry.backends.copier import Copier
from kvferry.cache.memory import shared_array

WINDOW = 4
"""The fewest full chunks that keep all stages of a link busy."""

_RETRY_S = 0.001


class Ring:
    """Staging memory, divided into equal slots. Get one from `Context.ring`. It is freed with its last reference.

    Args:
        copier: `Context.copier`.
        slots: The number of slots.
        slot_bytes: The size of each. It is also an attribute.
        on_gpu: Whether it lies on the copier's GPU.
        shareable: Whether another process can map it, if it lies in host memory.

    Attributes:
        address: The address of the first slot.
        nbytes: The size of all slots together.
        device: Its CUDA ordinal, or None for host memory.
    """

    def __init__(self, copier: Copier, slots: int, slot_bytes: int, on_gpu: bool, shareable: bool = True) -> None:
        self.nbytes, self.slot_bytes = slots * slot_bytes, slot_bytes
        self.device = copier.device if on_gpu else None
        if self.device is None:
            array = shared_array(self.nbytes, populate=False) if shareable else _huge_pages(self.nbytes)
            self.address: int = array.ctypes.data
            weakref.finalize(self, _unpin, copier.reach(self.address, self.nbytes), array).atexit = False
        else:
            from kvferry.native.cuda import driver, memory

            self.address, free = memory.allocate(driver.device(self.device), self.nbytes)
            weakref.finalize(self, free).atexit = False
        self._core, self._reactor = copier.core, copier.reactor
        self._number = self._core.add_ring(self.address, slots, slot_bytes)
        self._owners: dict[int, Callable[[], None]] = {}
        self._waiting: set[Callable[[], None]] = set()

    def take(self, retry: Callable[[], None]) -> int | None:
        """Reserve a slot for the backend's own use until `give`. Call it on the reactor.

        Args:
            retry: Called later if no slot is free. It also identifies the taker, so pass the same one for each link:
                up to half of the slots are reserved for takers that have none.

        Returns:
            The slot's address, or None if there is none for this taker now.
        """
        has_slot = retry in self._owners.values()
        slot = self._core.take_slot(self._number, has_slot)
        if slot:
            self._owners[slot] = retry
            return slot
        if retry not in self._waiting:
            self._waiting.add(retry)
            self._reactor.call_later(_RETRY_S, partial(self._retry, retry))
        return None

    def give(self, slot: int) -> None:
        """Release the `slot` whose address `take` returned."""
        del self._owners[slot]
        self._core.give_slot(self._number, slot)

    @property
    def slots_in_use(self) -> int:
        """The number of slots that kvferry or a backend has reserved."""
        return self._core.slots_in_use(self._number)

    def _retry(self, retry: Callable[[], None]) -> None:
        self._waiting.remove(retry)
        retry()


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
