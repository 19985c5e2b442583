"""XLA's spellings of making and rearranging arrays. Each is a line or two of `refnn.numpy`."""

import itertools
import math
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PyTree, ShapeLike
from refnn.numpy import broadcast_shapes, full
from refnn.numpy.shapes import as_axis, as_shape
from refnn.ops import windows
from refnn.ops.slicing import slice_axis

__all__ = [
    "broadcast", "broadcast_in_dim", "broadcast_like", "broadcast_shapes", "broadcast_to_rank",
    "collapse", "concatenate", "expand_dims", "full", "full_like", "iota", "optimization_barrier",
    "pad", "reshape", "rev", "split", "squeeze", "stack", "tile", "transpose", "unstack",
]  # fmt: skip


def one_dtype(name: str, *operands: ArrayLike) -> list[Array]:
    """Return the operands as Arrays, which must have one dtype once Python's numbers take it on."""
    arrays = [jnp.asarray(x) for x in operands]
    dtype = jnp.result_type(*arrays)
    if any(x.dtype != dtype and not x.weak_type for x in arrays):
        found = ", ".join(str(x.type) for x in arrays)
        raise TypeError(f"{name} promotes nothing, but got {found}. Convert with `.astype`.")
    return [
        x if x.dtype == dtype else jnp.asarray(given, dtype) for x, given in zip(arrays, operands)
    ]


def full_like(
    x: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
) -> Array:
    """Like `full`, with the shape and dtype of `x` unless others are given."""
    return jnp.full_like(x, fill_value, dtype, shape)


def iota(dtype: DTypeLike, size: int) -> Array:
    """Count from 0 to `size - 1`."""
    return jnp.arange(size, dtype=dtype)


def broadcast(operand: ArrayLike, sizes: Sequence[int]) -> Array:
    """Repeat `operand` along new leading axes of these sizes."""
    return jnp.broadcast_to(operand, (*sizes, *jnp.shape(operand)))


def broadcast_in_dim(
    operand: ArrayLike, shape: Sequence[int], broadcast_dimensions: Sequence[int]
) -> Array:
    """Broadcast to `shape`, where axis `i` of `operand` becomes `broadcast_dimensions[i]`.

    >>> broadcast_in_dim(jnp.arange(2), (2, 3), [0]).tolist()
    [[0, 0, 0], [1, 1, 1]]
    """
    x, axes = jnp.asarray(operand), as_shape(broadcast_dimensions)
    if len(axes) != x.ndim or len(set(axes) & set(range(len(shape)))) != x.ndim:
        raise ShapeError(f"Name an axis of {tuple(shape)} for each axis of {x.type}, not {axes}.")
    ordered = jnp.transpose(x, sorted(range(x.ndim), key=axes.__getitem__))
    new = [axis for axis in range(len(shape)) if axis not in axes]
    return jnp.broadcast_to(jnp.expand_dims(ordered, new), shape)


def broadcast_like(arr: ArrayLike, like_arr: ArrayLike) -> Array:
    """Broadcast to the shape of another array."""
    return jnp.broadcast_to(arr, jnp.shape(like_arr))


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """Add leading axes of size 1 until there are `rank`."""
    return broadcast(x, (1,) * (rank - jnp.ndim(x)))


def reshape(
    operand: ArrayLike, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None
) -> Array:
    """Reshape, after putting the axes in the order of `dimensions` if that is given."""
    x = operand if dimensions is None else jnp.transpose(operand, dimensions)
    return jnp.reshape(x, new_sizes)


def collapse(operand: ArrayLike, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """Merge the axes `start_dimension:stop_dimension` into one."""
    shape = jnp.shape(operand)
    start, stop, _ = slice(start_dimension, stop_dimension).indices(len(shape))
    if stop < start:
        raise ShapeError(f"{shape} has no axes from {start_dimension} to {stop_dimension}.")
    return jnp.reshape(operand, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Add axes of size 1, at these places of the result."""
    return jnp.expand_dims(array, dimensions)


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Remove these axes, which must have size 1."""
    return jnp.squeeze(array, dimensions)


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Array:
    """Put the axes in this order."""
    return jnp.transpose(operand, permutation)


def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Reverse the order along these axes."""
    return jnp.flip(operand, dimensions)


def tile(operand: ArrayLike, reps: Sequence[int]) -> Array:
    """Repeat the whole array, so many times along each axis."""
    return jnp.tile(operand, reps)


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """Join arrays of one dtype along an axis."""
    return jnp.concatenate(one_dtype("concatenate", *operands), dimension)


def stack(operands: Sequence[ArrayLike], axis: int = 0) -> Array:
    """Join arrays of one shape and dtype along a new axis."""
    return jnp.stack(one_dtype("stack", *operands), axis)


def split(operand: ArrayLike, sizes: Sequence[int], axis: int = 0) -> list[Array]:
    """Cut an axis into parts of these sizes, which must add up to its length."""
    x = jnp.asarray(operand)
    axis = as_axis(axis, x.ndim)
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ShapeError(f"Axis {axis} of {x.type} can't be cut into the sizes {sizes}.")
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [slice_axis(x, axis, range(*pair)) for pair in bounds]


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Array, ...]:
    """Undo `stack`."""
    return tuple(jnp.moveaxis(x, axis, 0))


def pad(
    operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Sequence[int]]
) -> Array:
    """Put a value (before, after, between) the elements along each axis. A negative width crops.

    >>> pad(jnp.array([1, 2, 3]), 0, [(1, -1, 1)]).tolist()
    [0, 1, 0, 2, 0]
    """
    x, value = one_dtype("pad", operand, padding_value)
    config = [as_shape(row) for row in padding_config]
    if (
        value.ndim
        or [len(row) for row in config] != [3] * x.ndim
        or any(c < 0 or a + b + n + max(n - 1, 0) * c < 0 for n, (a, b, c) in zip(x.shape, config))
    ):
        raise ShapeError(
            f"pad takes one value, and for each axis of {x.type} three widths that leave a size "
            f"of at least 0, but got {value.type} and {config}."
        )
    return windows.pad(x, [row[:2] for row in config], value, tuple(row[2] + 1 for row in config))


def optimization_barrier(operand: PyTree, /) -> PyTree:
    """Return the tree as it is. No compiler here rewrites a formula, so none needs stopping."""
    return tree.map(jnp.asarray, operand)
