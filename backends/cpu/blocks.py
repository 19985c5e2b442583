"""What the tuned kernels share: blocks that stay in cache, sums by BLAS, and 16-bit storage.

A tuned kernel takes `out`: a C-contiguous array to write its result into, or a tuple of them. It
returns what it wrote. Given None, it allocates.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from refnn.backends.interface import Buffer, Kernel

Results = tuple[Buffer, ...]

# Elements in a block. A few such blocks fit in the second-level cache.
BLOCK = 32_768

# By item size. Multiplying a float's bits by 0 or 1 selects, at a tenth of `np.where`'s cost.
BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

_dtype_of = operator.attrgetter("dtype")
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
def scalars(dtype: np.dtype[Any], *values: float) -> Results:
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


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    """At most a block of them, to read. `maximum` is four times slower against a scalar."""
    return np.ndarray(shape, dtype, _ZEROS)


@functools.lru_cache(maxsize=16)
def ones(size: int, dtype: np.dtype[Any]) -> Buffer:
    return np.ones(size, dtype)


def column_sums(x: Buffer, out: Buffer = None) -> Buffer:
    """Sum a float matrix's rows together. BLAS does it several times faster than `np.sum`."""
    if len(x) <= BLOCK:
        return ones(len(x), x.dtype).dot(x, out)
    partial = [column_sums(x[i : i + BLOCK]) for i in range(0, len(x), BLOCK)]
    return column_sums(np.stack(partial), out)


def row_sums(x: Buffer, out: Buffer = None) -> Buffer:
    """Sum each row of a float matrix."""
    if x.shape[1] > 1024:  # NumPy's pairwise sum is as fast here, and more accurate
        return np.add.reduce(x, 1, out=out)
    return x.dot(ones(x.shape[1], x.dtype), out)


@functools.cache
def is_plain(*dtypes: np.dtype[Any]) -> bool:
    """Say whether the floats among these are all float32, or all float64."""
    floats = {dtype for dtype in dtypes if dtype.kind not in "biu"}
    return len(floats) <= 1 and all(dtype.itemsize > 2 for dtype in floats)


def rounded_like(*like: int | None) -> Callable[[Kernel], Kernel]:
    """Let a kernel written for one wide dtype take 16-bit floats, and mixtures.

    It computes in the first argument's dtype, widened. Result i is then rounded to the dtype of
    argument `like[i]`, or stays wide if that is None. For plain dtypes the compiler calls the
    undecorated kernel.
    """

    def decorate(function: Kernel) -> Kernel:
        @functools.wraps(function)
        def kernel(*args: Buffer, out: Any = None, **params: Any) -> Any:
            if is_plain(*map(_dtype_of, args)):
                return function(*args, out=out, **params)
            wide = np.float64 if args[0].itemsize == 8 else np.float32
            widened = [x if x.dtype.kind in "biu" else x.astype(wide, copy=False) for x in args]
            results = function(*widened, out=None, **params)
            if len(like) == 1:
                return _store(results, wide if like[0] is None else args[like[0]].dtype, out)
            dtypes = [wide if i is None else args[i].dtype for i in like]
            return tuple(map(_store, results, dtypes, out or [None] * len(like)))

        vars(kernel)["plain"] = function
        return kernel

    return decorate


def _store(result: Buffer, dtype: Any, out: Buffer) -> Buffer:
    if out is None:
        return result.astype(dtype, copy=False)
    np.copyto(out, result, casting="unsafe")
    return out
