"""Memory for a compiled program, arranged so that a steady step asks the system for none.

A fresh array of a few hundred kilobytes costs more in page faults than in arithmetic. So values
that stay inside the program share blocks that are planned once, and large results come from a pool.
"""

import math
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer

POOLED_BYTES = 65_536  # smaller results come from malloc's free lists anyway
POOL_DEPTH = 3  # for each result: the one being written, the last, and one that the caller kept
ALIGNMENT = 64

T = TypeVar("T")


def aligned(size: int) -> memoryview:
    """Allocate bytes that start on a cache line, so that no vector load straddles two."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw.data[start : start + size]


class FreeList(Generic[T]):
    """Lends things to one user at a time, and makes another when all are out.

    A thread-local wouldn't do: a signal handler or a kernel can start a call inside a call.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._idle: list[T] = []
        self.give_back = self._idle.append

    def take(self) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self._make()


# Blocks for what the steps of a tiled fusion hand to one another. All fusions share them.
SCRATCH: FreeList[list[memoryview]] = FreeList(list)


class Pool:
    """Lends memory for one result of a program. It serves one call at a time.

    Memory is free again when the ndarray over it has died. Any view of that ndarray keeps it
    alive, so nothing that the caller can still see is ever overwritten.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self._shape, self._dtype = shape, dtype
        self._loans: list[tuple[memoryview, weakref.ref[Buffer]]] = []

    def __call__(self) -> Buffer:
        for i, (memory, borrower) in enumerate(self._loans):  # noqa: B007
            if borrower() is None:
                del self._loans[i]
                break
        else:
            memory = aligned(math.prod(self._shape) * self._dtype.itemsize)
            del self._loans[: 1 - POOL_DEPTH]
        # Views refer to the first ndarray over foreign memory, so that is the one to watch.
        flat = np.frombuffer(memory, self._dtype)
        self._loans.append((memory, weakref.ref(flat)))
        return flat.reshape(self._shape)
