"""Choosing elements: by a condition, or by rank. `broadcasted_iota` makes conditions on place."""

import operator
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.shapes import as_axis, as_shape
from refnn.ops.slicing import slice_axis


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """Return `on_true` where `pred` holds and `on_false` elsewhere: a `where` that is strict.

    The two must have one shape and one dtype, and `pred` that shape or none, or it is a TypeError.
    """
    condition, x, y = map(jnp.asarray, (pred, on_true, on_false))
    if x.type[:2] != y.type[:2] or condition.shape not in ((), x.shape):
        raise ShapeError(
            f"select can't choose by {condition.type} between {x.type} and {y.type}: it neither "
            "broadcasts nor promotes. `jnp.where` does both."
        )
    if is_float(condition.dtype):
        raise TypeError(f"The condition must be boolean, not {condition.type}. Compare it with 0.")
    return jnp.where(condition, x, y)


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """Return the `k` greatest elements along `axis`, greatest first, and their int32 indices.

    Of equal elements the earlier comes first. Floats are in IEEE 754's total order, in which -0.0
    is below 0.0, and a NaN lies beyond the infinity of its sign. Too large a `k` raises ValueError.

    >>> top_k(jnp.array([1, 7, 3, 7]), 3)
    (Array([7, 7, 3], dtype=int32), Array([1, 3, 2], dtype=int32))
    """
    x, k = jnp.asarray(operand), operator.index(k)
    if not x.ndim or not 0 <= k <= jnp.size(x, axis):
        raise ShapeError(f"Can't take the {k} greatest elements along axis {axis} of {x.type}.")
    order = jnp.argsort(_ranks(x), axis, descending=True, dtype=jnp.int32)
    indices = slice_axis(order, as_axis(axis, x.ndim), range(k))
    return jnp.take_along_axis(x, indices, axis), indices


def _ranks(x: Array) -> Array:
    """Return integers in the order of `x`. The bits of a float are a sign and a magnitude."""
    if not is_float(x.dtype):
        return x
    bits = ops.bitcast(x, dtype=as_dtype(f"i{x.itemsize}"))
    return jnp.where(bits < 0, bits ^ int(jnp.iinfo(bits.dtype).max), bits)


def broadcasted_iota(dtype: DTypeLike, shape: Sequence[int], dimension: int) -> Array:
    """Return an array of `shape` in which each element is its own index along axis `dimension`.

    >>> broadcasted_iota(jnp.int32, (2, 3), 1).tolist()
    [[0, 1, 2], [0, 1, 2]]
    """
    sizes, axis = as_shape(shape), operator.index(dimension)
    if not 0 <= axis < len(sizes):
        raise ShapeError(f"The shape {sizes} has no axis {axis}. Count from the front, from 0.")
    indices = jnp.arange(sizes[axis], dtype=as_dtype(dtype))
    return jnp.broadcast_to(jnp.expand_dims(indices, range(1, len(sizes) - axis)), sizes)
