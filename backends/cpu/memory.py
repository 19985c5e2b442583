"""Memory for a compiled program, arranged so that a steady step asks the system for none.

A fresh array of a few hundred kilobytes costs more in page faults than in arithmetic. So values
that stay inside the program share blocks that are planned once, and large results come from a pool.
"""

import math
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from refnn.backends.cpu.blocks import BLOCK
from refnn.backends.interface import Buffer

POOLED_BYTES = 65_536  # smaller results come from malloc's free lists anyway
POOL_DEPTH = 3  # for each result: the one being written, the last, and one that the caller kept
ALIGNMENT = 64
SLACK = 1.25  # any more, and small values that live long would tie up the large blocks

_PER_THREAD = threading.local()


def aligned(size: int) -> memoryview:
    """Allocate bytes that start on a cache line, so that no vector load straddles two."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw.data[start : start + size]


def own_blocks(sizes: list[int]) -> list[memoryview]:
    return list(map(aligned, sizes))


def scratch_blocks(sizes: list[int]) -> list[memoryview]:
    """Return blocks that all of this thread's chains share, since only one runs at a time."""
    blocks: list[memoryview] = vars(_PER_THREAD).setdefault("blocks", [])
    blocks += [aligned(8 * BLOCK) for _ in sizes[len(blocks) :]]
    return blocks


class Planner:
    """Gives each value a block, reusing those of values that are dead."""

    def __init__(self) -> None:
        self.sizes: list[int] = []  # of each block, in bytes
        self.block_of: dict[int, int] = {}
        self._free: list[int] = []

    def allocate(self, value: int, size: int) -> None:
        # The tightest fit, and of those the block freed last, which is still in cache.
        fitting = [
            block for block in reversed(self._free) if size <= self.sizes[block] <= SLACK * size
        ]
        if fitting:
            block = min(fitting, key=self.sizes.__getitem__)
            self._free.remove(block)
        else:
            block = len(self.sizes)
            self.sizes.append(size)
        self.block_of[value] = block

    def release(self, values: Iterable[int]) -> None:
        self._free += [self.block_of[value] for value in values]


class Pool:
    """Lends memory for one result of a program. Only one thread may borrow from it.

    Memory is free again when the ndarray over it has died. Any view of that ndarray keeps it
    alive, so nothing that the caller can still see is ever overwritten.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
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
