"""What the tuned kernels share: arrays cut into blocks that stay in cache.

A tuned kernel takes `out`: a C-contiguous array to write its result into, or a tuple of them. It
returns what it wrote. Given None, it allocates.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer

Results = tuple[Buffer, ...]

# Elements in a block. A few such blocks fit in the second-level cache.
BLOCK = 32_768

# By item size. Multiplying a float's bits by 0 or 1 selects, at a tenth of `np.where`'s cost.
BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

_ZEROS = np.zeros(BLOCK * 8, np.uint8)


def block_rows(x: Buffer, size: int = BLOCK) -> int:
    return max(1, min(len(x), size // max(1, math.prod(x.shape[1:]))))


def blocks(*arrays: Buffer, size: int = BLOCK) -> Iterable[tuple[Buffer, ...]]:
    """Cut arrays of one length into matching runs of rows, sized for the first of them."""
    if arrays[0].size <= size:
        return (arrays,)
    rows = block_rows(arrays[0], size)
    return (tuple([x[i : i + rows] for x in arrays]) for i in range(0, len(arrays[0]), rows))


def flat_blocks(*arrays: Buffer) -> Iterable[tuple[Buffer, ...]]:
    """Cut arrays of one shape into matching runs of elements."""
    return (arrays,) if arrays[0].size <= BLOCK else blocks(*[x.reshape(-1) for x in arrays])


def as_matrix(x: Buffer) -> Buffer:
    """Merge all axes but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def empty_like(*arrays: Buffer) -> Results:
    return tuple([np.empty(x.shape, x.dtype) for x in arrays])


@functools.lru_cache(maxsize=64)
def scalars(dtype: DType, *values: float) -> Results:
    """A ufunc takes a 0-d array in half the time that it takes a Python number."""
    return tuple(np.asarray(value, dtype) for value in values)


def tiled(row: Buffer, x: Buffer) -> Buffer:
    """Repeat a row to fill a block of `x`. NumPy is slow to broadcast along short rows."""
    return row[None] if x.size <= BLOCK else row[None].repeat(block_rows(x), 0)


def copy_runs(target: Buffer, source: Buffer) -> None:
    """Assign. Where the last axis is contiguous it moves as one item, which is twice as fast."""
    if source.size > 1024 and source.strides[-1] == target.strides[-1] == source.itemsize:
        run = f"V{source.shape[-1] * source.itemsize}"
        target, source = target.view(run), source.view(run)
    target[...] = source


def zeros(shape: tuple[int, ...], dtype: DType) -> Buffer:
    """At most a block of them, to read. `maximum` is four times slower against a scalar."""
    return np.ndarray(shape, dtype, _ZEROS)
