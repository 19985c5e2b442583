"""Choosing elements: by a condition, or in order. `broadcasted_iota` makes conditions on place."""

import operator
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.shapes import as_axis, as_shape
from refnn.numpy.signatures import arguments_of
from refnn.ops.slicing import slice_axis

__all__ = [
    "approx_max_k", "approx_min_k", "broadcasted_iota", "select", "select_n", "sort",
    "sort_key_val", "top_k",
]  # fmt: skip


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


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """Take each element from the case that the integers or booleans `which` name."""
    index, chosen = jnp.asarray(which), jnp.asarray(cases[0])
    if is_float(index.dtype):
        raise TypeError(f"select_n chooses by integers or booleans, not {index.type}.")
    for i, case in enumerate(cases[1:], 1):
        chosen = select(index >= i, case, chosen)
    return chosen


def sort(
    operand: ArrayLike | Sequence[ArrayLike],
    dimension: int = -1,
    is_stable: bool = True,
    num_keys: int = 1,
) -> Array | tuple[Array, ...]:
    """Sort an array, or several of one shape by the first `num_keys` of them. It is always stable.

    >>> [x.tolist() for x in sort((jnp.array([2, 1, 2]), jnp.array([9, 8, 7])), num_keys=2)]
    [[1, 2, 2], [8, 7, 9]]
    """
    if not isinstance(operand, tuple | list):
        return jnp.sort(operand, dimension)
    arrays = list(map(jnp.asarray, operand))
    if len({x.shape for x in arrays}) != 1 or not 1 <= num_keys <= len(arrays):
        raise ShapeError(f"Can't sort {[x.shape for x in arrays]} by the first {num_keys}.")
    for key in reversed(range(num_keys)):
        order = jnp.argsort(arrays[key], dimension)
        arrays = [jnp.take_along_axis(x, order, dimension) for x in arrays]
    return tuple(arrays)


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, ...]:
    """Sort `keys`, and move `values` along with them."""
    return tuple(sort((keys, values), dimension))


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


def approx_max_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """`top_k`, which is exact and so meets any `recall_target`."""
    return top_k(operand, k, axis=reduction_dimension)


@arguments_of(approx_max_k)
def approx_min_k(
    operand: ArrayLike, k: int, reduction_dimension: int, **hints: object
) -> tuple[Array, Array]:
    """Like `approx_max_k`, for the least elements, least first."""
    x = jnp.asarray(operand)
    _, indices = top_k(~_ranks(x), k, axis=reduction_dimension)
    return jnp.take_along_axis(x, indices, reduction_dimension), indices
