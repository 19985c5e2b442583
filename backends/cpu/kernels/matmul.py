"""The matrix product: BLAS does the work, once the operands are in a form that it takes."""

import functools
import math

import numpy as np

from refnn.backends.cpu.kernels.blocks import BLOCK, MIN_WORK, Results, blocks, cut
from refnn.backends.cpu.kernels.primitives import cast
from refnn.backends.cpu.kernels.threads import granted, parallel_map
from refnn.backends.dtypes import DType
from refnn.backends.interface import Buffer, Kernel, Shape
from refnn.backends.reference.numerics import widen


def _for_blas(x: Buffer) -> Buffer:
    """NumPy before 2.3 falls back to a plain loop unless rows or columns are contiguous."""
    if x.flags.forc:
        return x
    strides = x.strides[-2:]
    return x if x.itemsize in strides and min(strides) > 0 else np.ascontiguousarray(x)


@functools.lru_cache(maxsize=256)
def suits_dot(x: Shape, y: Shape, dtype: DType) -> bool:
    """`dot` starts sooner than `matmul`. But it clears its result first, which costs for a large
    one, and given a single row it may skip a product with 0, even if the other factor is NaN."""
    small = max(math.prod(x), math.prod(y), x[0] * y[-1]) <= BLOCK
    return len(x) == len(y) == 2 and min(*x, *y) > 1 and small and dtype.kind == "f"


def matmul(x: Buffer, y: Buffer, *, out: Buffer = None) -> Buffer:
    if y.itemsize > 2 or y.dtype.kind in "biu":
        return _product(x, y, out=out)
    if y.ndim == x.ndim == 2 and len(x) <= 8 and y.size > 8 * BLOCK:
        product = _widening_in_blocks(widen(x), y)
    else:
        product = _product(widen(x), widen(y), out=None)
    return cast(product, dtype=x.dtype, out=out)


def _widening_in_blocks(x: Buffer, y: Buffer) -> Buffer:
    """A few rows times a large 16-bit matrix: each piece of it is used while it is in cache."""
    product = np.zeros((len(x), y.shape[1]), x.dtype)
    if y.flags.f_contiguous:
        for columns, result in blocks(y.T, product.T, size=2 * BLOCK):
            result[...] = widen(columns) @ x.T
    else:
        for rows, factors in blocks(y, x.T, size=2 * BLOCK):
            product += factors.T @ widen(rows)
    return product


def _product(x: Buffer, y: Buffer, *, out: Buffer) -> Buffer:
    if suits_dot(x.shape, y.shape, x.dtype):
        return x.dot(y, out)
    return shared_matmul(_for_blas(x), _for_blas(y), out)


def shared_matmul(x: Buffer, y: Buffer, out: Buffer = None) -> Buffer:
    """`np.matmul`, which our threads share out where they have replaced BLAS's."""
    if (threads := granted()) < 2:
        return np.matmul(x, y, out)
    if out is None:
        stack = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        out = np.empty((*stack, x.shape[-2], y.shape[-1]), x.dtype)
    count = min(threads, out.size * x.shape[-1] // MIN_WORK)
    if count < 2:
        return np.matmul(x, y, out)
    parallel_map(lambda part: np.matmul(*part), _parts(x, y, out, count))
    return out


def _parts(x: Buffer, y: Buffer, out: Buffer, count: int) -> list[Results]:
    """Cut a stack of products, or else the longer side, since each part packs all of the other."""
    *stack, rows, columns = out.shape

    def runs(length: int) -> list[slice]:
        return cut(length, -(-length // count))

    if stack and stack[0] >= count and x.shape[:-2] == y.shape[:-2]:
        return [(x[i], y[i], out[i]) for i in runs(len(out))]
    if rows >= columns:
        return [(x[..., i, :], y, out[..., i, :]) for i in runs(rows)]
    return [(x, y[..., j], out[..., j]) for j in runs(columns)]


KERNELS: dict[str, Kernel] = {"matmul": matmul}
