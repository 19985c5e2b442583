"""Cumulative sums and products along an axis, and the differences that undo a sum."""

import operator
from collections.abc import Callable

from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import BOOL
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import asarray, convert
from refnn.numpy.promotion import as_number
from refnn.numpy.reductions import as_terms
from refnn.numpy.shapes import (
    as_axis,
    axis_or_flat,
    broadcast_to,
    concatenate,
    moveaxis,
    refuse_out,
)
from refnn.ops.elementwise import widened
from refnn.ops.slicing import slice_axis

__all__ = ["cumprod", "cumsum", "diff"]


def cumsum(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """Return the cumulative sums along `axis`, or of the flattened array, in the dtype of `sum`.

    >>> cumsum([1, 2, 3])
    Array([1, 3, 6], dtype=int32)
    """
    refuse_out(out)
    x, axis = axis_or_flat(as_terms(a, dtype, promote_integers=True), axis)
    return convert(ops.cumsum(as_number(x), axis=axis), x.dtype)


def cumprod(
    a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """Return the cumulative products, in the way that `cumsum` returns the sums.

    >>> cumprod([1, 2, 3, 4])
    Array([ 1,  2,  6, 24], dtype=int32)
    """
    refuse_out(out)
    x, axis = axis_or_flat(as_terms(a, dtype, promote_integers=True), axis)
    # Doubling never divides, so its derivatives are right at zeros too.
    return convert(by_doubling(operator.mul, widened(x), axis), x.dtype)


def by_doubling(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """Return the running results of an associative function, in a logarithmic number of steps."""
    x = moveaxis(x, axis, 0)
    reach = 1  # each result covers this many elements, or back to the first
    while reach < len(x):
        x = concatenate([x[:reach], combine(x[:-reach], x[reach:])])
        reach *= 2
    return moveaxis(x, 0, axis)


def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """Subtract from each element the one before it, `n` times over. Booleans compare instead.

    `prepend` and `append` are joined to the ends of `axis` first. They may be scalars.

    >>> diff([1, 4, 9], prepend=0)
    Array([1, 3, 5], dtype=int32)
    """
    x, n = asarray(a), operator.index(n)
    if n < 0:
        raise ValueError(f"The order of a difference can't be negative, but it is {n}.")
    if n == 0:
        return x
    axis = as_axis(axis, x.ndim)
    layer = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [asarray(part) for part in (prepend, x, append) if part is not None]
    x = concatenate([part if part.ndim else broadcast_to(part, layer) for part in parts], axis)
    result = widened(x)
    for _ in range(n):
        places = range(result.shape[axis])
        later, earlier = slice_axis(result, axis, places[1:]), slice_axis(result, axis, places[:-1])
        result = later != earlier if x.dtype == BOOL else later - earlier
    return convert(result, *x.type[1:])
