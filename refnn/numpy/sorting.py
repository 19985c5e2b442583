"""Functions that put the elements of an axis in another order. Gradients follow the elements."""

import numpy as np

from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import asarray, astype
from refnn.numpy.creation import arange
from refnn.numpy.indexing import take, take_along_axis
from refnn.numpy.promotion import constant
from refnn.numpy.shapes import (
    Axes,
    as_axis,
    as_shape,
    axes_or_all,
    axis_or_flat,
    concatenate,
    is_sequence,
    moveaxis,
    ravel,
    split,
)
from refnn.ops.shapes import to_shape

__all__ = ["argsort", "flip", "roll", "sort"]


def flip(m: ArrayLike, axis: Axes | None = None) -> Array:
    """Reverse the order along the given axes, or along all."""
    x = asarray(m)
    axes = axes_or_all(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def roll(a: ArrayLike, shift: ArrayLike, axis: Axes | None = None) -> Array:
    """Move the elements `shift` places along `axis`, or through the flattened array, in a circle.

    Several shifts and several axes broadcast against each other. A shift may be traced.

    >>> roll([1, 2, 3, 4], 1).tolist()
    [4, 1, 2, 3]
    """
    x = asarray(a)
    if axis is None:
        return to_shape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = list(shift) if is_sequence(shift) else [shift], as_shape(axis)
    if any(map(is_sequence, shifts)):
        raise ShapeError("The shift of `roll` must be an integer, or a flat sequence of them.")
    for i, along in np.broadcast(np.arange(len(shifts)), axes):
        x = _rolled(x, shifts[i], as_axis(along, x.ndim))
    return x


def _rolled(x: Array, shift: ArrayLike, axis: int) -> Array:
    length = x.shape[axis]
    if not length:
        return x
    if isinstance(shift, int | np.integer):
        return concatenate(split(x, [-int(shift) % length], axis)[::-1], axis)
    return take(x, arange(length) - astype(shift, int) % length, axis)


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Return the indices that put `axis`, or the flattened array, in order. NaN is greatest.

    Equal elements keep their order, in either direction and whatever `stable` says.

    >>> argsort([2, 1, 2]).tolist(), argsort([2, 1, 2], descending=True).tolist()
    ([1, 0, 2], [0, 2, 1])
    """
    if kind is not None or order is not None:
        raise TypeError("Sorting takes no `kind` or `order`. It is always stable.")
    x, axis = axis_or_flat(a, axis)
    lines = moveaxis(x, axis, -1)
    if descending:  # reversing before as well as after leaves equal elements as they were
        backwards = ops.argsort(flip(lines, -1), dtype=as_dtype(int))
        indices = lines.shape[-1] - 1 - flip(backwards, -1)
    else:
        indices = ops.argsort(lines, dtype=as_dtype(int))
    dtype = as_dtype(int if dtype is None else dtype)
    constant(max(lines.shape[-1] - 1, 0), dtype)  # or the last index overflows
    return astype(moveaxis(indices, -1, axis), dtype)


def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """Return the elements along `axis`, or of the flattened array, in order. NaN is greatest.

    The descending order is the ascending one reversed, equal elements included.
    """
    x = asarray(a)
    ascending = take_along_axis(x, argsort(x, axis, kind=kind, order=order), axis)
    return flip(ascending, axis) if descending else ascending
