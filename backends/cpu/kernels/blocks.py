"""What the tuned kernels share: arrays cut into blocks that stay in cache.

A tuned kernel takes `out`: a C-contiguous array to write its result into, or a tuple of them. It
returns what it wrote. Given None, it allocates.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from refnn.backends.cpu.kernels.threads import parallel_map
from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer, Kernel

Results = tuple[Buffer, ...]
T = TypeVar("T")

# Elements in a small array, on which a call costs more than its arithmetic.
BLOCK = 32_768
# Elements in a tile. A few stay in cache, and a call on one lasts long enough to hand over the GIL.
TILE = 4 * BLOCK
SHARES = 4  # for threads: work that is worth it is cut into at least so many
MIN_WORK = 2**23  # multiplications in a product that pays for being handed to a thread
LONG = 1024  # elements in a row along which NumPy broadcasts at full speed, if `unbuffered`

# By item size. Multiplying a float's bits by 0 or 1 selects, at a tenth of `np.where`'s cost.
BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

_ZEROS = np.zeros(TILE * 8, np.uint8)


def unbuffered(function: Kernel) -> Kernel:
    """Keep NumPy from copying long rows into its buffer before it broadcasts them.

    This is no setting for all kernels, since the smaller buffer makes NumPy's sums less accurate.
    """

    @functools.wraps(function)
    def kernel(*args: object, **params: object) -> Buffer:
        with np.errstate():  # which restores the size
            np.setbufsize(LONG)
            return function(*args, **params)

    return kernel


def block_rows(shape: tuple[int, ...], size: int = TILE) -> int:
    """Say how many rows go in each of the fewest, and most even, blocks of at most this size."""
    most = max(1, size // max(1, math.prod(shape[1:])))
    return math.ceil(shape[0] / math.ceil(shape[0] / most))


def cut(count: int, most: int) -> list[slice]:
    """Cut into the fewest, and most even, runs of at most this length."""
    step = block_rows((count,), most)
    return [slice(i, min(i + step, count)) for i in range(0, count, step)]


def blocks(*arrays: Buffer, size: int = TILE) -> Iterable[tuple[Buffer, ...]]:
    """Cut arrays of one length into matching runs of rows, sized for the first of them."""
    if arrays[0].size <= size:
        return (arrays,)
    rows = block_rows(arrays[0].shape, size)
    return (tuple([x[i : i + rows] for x in arrays]) for i in range(0, len(arrays[0]), rows))


def map_blocks(function: Callable[..., T], *arrays: Buffer) -> list[T]:
    """Call `function` on each of the `blocks`, on as many threads as there are."""
    if arrays[0].size <= TILE:
        return [function(*arrays)]
    return parallel_map(lambda parts: function(*parts), blocks(*arrays))


def flat_blocks(*arrays: Buffer) -> Iterable[tuple[Buffer, ...]]:
    """Cut arrays of one shape into matching runs of elements."""
    return (arrays,) if arrays[0].size <= TILE else blocks(*[x.reshape(-1) for x in arrays])


def as_matrix(x: Buffer) -> Buffer:
    """Merge all axes but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def empty_like(*arrays: Buffer) -> Results:
    return tuple([np.empty(x.shape, x.dtype) for x in arrays])


@functools.lru_cache(maxsize=64)
def scalars(dtype: DType, *values: float) -> Results:
    """A ufunc takes a 0-d array in half the time that it takes a Python number."""
    return tuple(np.asarray(value, dtype) for value in values)


def copy_runs(target: Buffer, source: Buffer) -> None:
    """Copy a contiguous last axis as one item, which is twice as fast."""
    if source.size > 1024 and source.strides[-1] == target.strides[-1] == source.itemsize:
        run = f"V{source.shape[-1] * source.itemsize}"
        target, source = target.view(run), source.view(run)
    np.copyto(target, source)


def zeros(shape: tuple[int, ...], dtype: DType) -> Buffer:
    """At most a tile of them, to read. `maximum` is four times slower against a scalar."""
    return np.ndarray(shape, dtype, _ZEROS)
