"""GPU memory as one process describes it to another. It is plain data, so it needs no CUDA bindings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

HANDLE_BYTES = 64  # of a legacy handle, a fabric handle and a memory pool's pointer alike

Kind = Literal["plain", "virtual", "pooled"]
"""From cuMemAlloc, from cuMemCreate, or from a memory pool (cuMemAllocAsync)."""

_Number = Annotated[int, Meta(ge=0)]
_Handle = Annotated[bytes, Meta(min_length=HANDLE_BYTES, max_length=HANDLE_BYTES)]


class Allocation(Struct, array_like=True):
    """One physical allocation, and what another process needs to map it.

    Attributes:
        kind: Which of CUDA's allocators made it.
        address: Where its owner has it.
        nbytes: Its size.
        handle: The legacy handle of a plain one. Otherwise the fabric handle of it or its memory pool, or None where a
            file descriptor stands for that.
        memory_pool: A number that the allocations of one memory pool share.
        pointer: Names a pooled one within its memory pool.
    """

    kind: Kind
    address: _Number
    nbytes: _Number
    handle: _Handle | None = None
    memory_pool: int = 0
    pointer: _Handle | None = None
