"""A receiver's open link to one sending rank: runs plans, whatever the backend."""

import itertools
from collections.abc import Callable
from functools import partial

from kvferry.backends.backend import Inlet
from kvferry.backends.checksum import Checksums, destination_half
from kvferry.backends.context import Context
from kvferry.backends.messages import Digest, Gather, Message, Packed, source_half
from kvferry.backends.unpacker import Unpacker
from kvferry.cache.layout import CacheLayout
from kvferry.copy.copier import Cancel, Copy
from kvferry.errors import ChecksumError, ProtocolError
from kvferry.planning.plan import TransferPlan
from kvferry.reactor import Done


class Link:
    """`layout` is the sender's, at the addresses that plans must use."""

    def __init__(
        self,
        context: Context,
        backend: str,
        inlet: Inlet,
        remote: CacheLayout,
        tell: Callable[[Message], None],
        broken: Callable[[Exception], None],
    ) -> None:
        self.backend, self.inlet, self._tell = backend, inlet, tell
        self.layout = remote if inlet.staged else remote.moved(inlet.locate)
        self._unpacker = Unpacker(context, inlet, tell, broken)
        self._checksums = Checksums(context)
        self._digests: dict[int, Callable[[int], None]] = {}
        self._numbers = itertools.count()

    def read(self, request: str, plan: TransferPlan, progress: Callable[[], None], done: Done) -> Cancel:
        if not self.inlet.staged:
            return self.inlet.read(Copy(plan, 0, plan.nbytes), 0, done)
        number = next(self._numbers)
        self._tell(Gather(request, number, source_half(plan)))
        return self._unpacker.expect(number, plan, progress, done)

    def verify(self, request: str, plan: TransferPlan, progress: Callable[[], None], done: Done) -> Cancel:
        """Compare what a plan wrote with what its sources hold. This plan has the sender's own addresses."""
        number = next(self._numbers)
        sums: list[int] = []

        def summed(crc: int | Exception) -> None:
            if isinstance(crc, Exception):
                self._digests.pop(number, None)
                done(crc)
                return
            sums.append(crc)
            if len(sums) == 2:
                done(None if sums[0] == sums[1] else ChecksumError(f"the CRC-32 of {plan.nbytes} bytes differs"))

        self._digests[number] = summed
        self._tell(Gather(request, number, source_half(plan), checksum=True))
        return partial(self._cancel_sum, number, self._checksums.start(destination_half(plan), progress, summed))

    def handle(self, message: Packed | Digest) -> None:
        if isinstance(message, Digest):
            if summed := self._digests.pop(message.read, None):
                summed(message.crc)
        elif self.inlet.staged:
            self._unpacker.packed(message)
        else:
            raise ProtocolError("the sender packed a chunk on a link that is not staged")

    def tick(self) -> None:
        self._unpacker.tick()

    def close(self) -> None:
        """Its reads must have been cancelled."""
        self._unpacker.close()
        self.inlet.close()

    def _cancel_sum(self, number: int, cancel: Cancel) -> bool:
        self._digests.pop(number, None)
        return cancel()
