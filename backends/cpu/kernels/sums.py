"""Reductions. A sum is a product with ones, which BLAS takes faster than NumPy adds."""

import functools
import math

import numpy as np

from refnn.backends.cpu.kernels.blocks import BLOCK
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer, Kernel, Shape


@functools.lru_cache(maxsize=16)
def ones(size: int, dtype: DType) -> Buffer:
    return np.ones(size, dtype)


def column_sums(x: Buffer, out: Buffer = None) -> Buffer:
    """Sum a float matrix's rows together."""
    if len(x) <= BLOCK:
        return ones(len(x), x.dtype).dot(x, out)
    partial = [column_sums(x[i : i + BLOCK]) for i in range(0, len(x), BLOCK)]
    return column_sums(np.stack(partial), out)


def column_dots(x: Buffer, y: Buffer) -> Buffer:
    """Sum the rows of `x * y`. `einsum` needs no array for that, and is fast along long rows."""
    return np.einsum("ij,ij->j", x, y) if len(x) < x.shape[1] // 4 else column_sums(x * y)


def row_sums(x: Buffer, out: Buffer = None) -> Buffer:
    """Sum each row of a float matrix."""
    if x.shape[1] > 1024:  # NumPy's pairwise sum is as fast here, and more accurate
        return np.add.reduce(x, 1, out=out)
    return x.dot(ones(x.shape[1], x.dtype), out)


@rounded_like(0)
def sum(x: Buffer, *, axes: Shape, keepdims: bool, out: Buffer) -> Buffer:
    plan = _by_blas(x.shape, axes)
    if not (plan and x.dtype.kind == "f" and x.flags.c_contiguous):
        return np.add.reduce(x, axes, x.dtype, out=out, keepdims=keepdims)
    add_up, matrix, shapes = plan
    out = np.empty(shapes[keepdims], x.dtype) if out is None else out
    add_up(x.reshape(matrix), out.reshape(-1))
    return out


@functools.lru_cache(maxsize=256)
def _by_blas(shape: Shape, axes: Shape) -> tuple[Kernel, Shape, tuple[Shape, Shape]] | None:
    """For a sum over leading or trailing axes: how to add, as which matrix, and to what shapes."""
    count, rank = len(axes), len(shape)
    leading, trailing = axes == tuple(range(count)), axes == tuple(range(rank - count, rank))
    if leading == trailing or 0 in shape:
        return None
    dropped = tuple(n for i, n in enumerate(shape) if i not in axes)
    kept = tuple(1 if i in axes else n for i, n in enumerate(shape))
    size = math.prod(dropped)
    add_up, matrix = (column_sums, (-1, size)) if leading else (row_sums, (size, -1))
    return add_up, matrix, (dropped, kept)


def _extreme(combine: np.ufunc, find: Kernel) -> Kernel:
    @rounded_like(0)
    def extreme(x: Buffer, *, axes: Shape, keepdims: bool, out: Buffer) -> Buffer:
        short_rows = axes == (x.ndim - 1,) and x.size > 1024 >= x.shape[-1]
        if not (short_rows and x.flags.c_contiguous):
            return combine.reduce(x, axes, out=out, keepdims=keepdims)
        # NumPy finds the extreme's position in a short row sooner than it reduces the row.
        places = find(x, -1, keepdims=True)
        places += np.arange(0, x.size, x.shape[-1]).reshape(places.shape)
        return x.take(places if keepdims else places[..., 0], out=out, mode="clip")

    return extreme


KERNELS: dict[str, Kernel] = {
    "sum": sum,
    "max": _extreme(np.maximum, np.argmax),
    "min": _extreme(np.minimum, np.argmin),
}
