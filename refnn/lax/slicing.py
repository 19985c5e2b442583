"""Blocks of a fixed size at a place that may be traced.

A negative start counts from the end. A block that would stick out is then moved back inside, so it
always has the size that was asked for.
"""

from collections.abc import Iterable, Sequence

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.numpy.conversion import convert
from refnn.numpy.shapes import as_axis, as_shape

__all__ = [
    "dynamic_index_in_dim", "dynamic_slice", "dynamic_slice_in_dim", "dynamic_update_index_in_dim",
    "dynamic_update_slice", "dynamic_update_slice_in_dim", "index_in_dim", "slice", "slice_in_dim",
]  # fmt: skip


def dynamic_slice(
    operand: ArrayLike,
    start_indices: Iterable[ArrayLike],
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """Return the block of shape `slice_sizes` that starts at `start_indices`, one for each axis.

    Without `allow_negative_indices`, a negative start means 0. A block that is larger than the
    operand raises TypeError.

    >>> dynamic_slice(jnp.arange(5), [1], [2]), dynamic_slice(jnp.arange(5), [4], [2])
    (Array([1, 2], dtype=int32), Array([3, 4], dtype=int32))
    """
    x = jnp.asarray(operand)
    axes, indices = _block(x, start_indices, as_shape(slice_sizes), allow_negative_indices)
    if not axes:
        return x
    front = range(len(axes))
    return jnp.moveaxis(ops.gather(jnp.moveaxis(x, axes, front), *indices), front, axes)


def dynamic_slice_in_dim(
    operand: ArrayLike,
    start_index: ArrayLike,
    slice_size: int,
    axis: int = 0,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_slice` along one axis, with the whole of the others."""
    x = jnp.asarray(operand)
    axis = as_axis(axis, x.ndim)
    starts = [start_index if i == axis else 0 for i in range(x.ndim)]
    sizes = [slice_size if i == axis else size for i, size in enumerate(x.shape)]
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: Iterable[ArrayLike],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """Return `operand` with `update` in place of the block that `dynamic_slice` would read.

    Raises TypeError unless the two have one dtype and the same number of axes.

    >>> dynamic_update_slice(jnp.zeros(4), jnp.ones(2), [3])
    Array([0., 0., 1., 1.], dtype=float32)
    """
    x, new = jnp.asarray(operand), jnp.asarray(update)
    if x.dtype != new.dtype:
        raise TypeError(f"Can't write {new.type} into {x.type}. Convert it with `.astype`.")
    axes, indices = _block(x, start_indices, new.shape, allow_negative_indices)
    result, front = new, range(len(axes))
    if axes:
        moved = jnp.moveaxis(x, axes, front), jnp.moveaxis(new, axes, front)
        result = jnp.moveaxis(ops.scatter_set(*moved, *indices), front, axes)
    return convert(result, x.dtype, x.type.weak and new.type.weak)


def _block(
    x: Array, start_indices: Iterable[ArrayLike], sizes: Shape, wrap: bool | Sequence[bool]
) -> tuple[list[int], list[Array]]:
    """Return the axes that the block doesn't fill, and its indices along them, which broadcast."""
    starts = [jnp.asarray(start) for start in start_indices]
    wraps = [wrap] * x.ndim if isinstance(wrap, bool) else wrap
    if not len(starts) == len(wraps) == x.ndim or any(start.ndim for start in starts):
        given = ", ".join(str(start.type) for start in starts)
        raise ShapeError(f"A block of {x.type} needs a scalar start for each axis, not ({given}).")
    if len(sizes) != x.ndim or not all(0 <= size <= full for size, full in zip(sizes, x.shape)):
        raise ShapeError(f"A block of shape {sizes} doesn't fit in {x.type}.")
    if wrong := [start for start in starts if start.dtype.kind not in "iu"]:
        raise TypeError(f"A start must be an integer, not {wrong[0].type}. Use `.astype(int)`.")
    axes = [axis for axis in range(x.ndim) if sizes[axis] < x.shape[axis]]
    lines = [_line(starts[axis], sizes[axis], x.shape[axis], wraps[axis]) for axis in axes]
    return axes, jnp.meshgrid(*lines, indexing="ij", sparse=True)


def _line(start: Array, size: int, length: int, wrap: bool) -> Array:
    if start.itemsize < 4:  # too narrow to hold the length
        start = start.astype(int)
    if wrap:
        start = jnp.where(start < 0, start + length, start)
    return jnp.clip(start, 0, length - size).astype(int) + jnp.arange(size)


def dynamic_update_slice_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    start_index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_update_slice` at a start along one axis, and at 0 along the others."""
    rank = jnp.ndim(operand)
    starts = [start_index if i == as_axis(axis, rank) else 0 for i in range(rank)]
    return dynamic_update_slice(
        operand, update, starts, allow_negative_indices=allow_negative_indices
    )


def dynamic_index_in_dim(
    operand: ArrayLike,
    index: ArrayLike,
    axis: int = 0,
    keepdims: bool = True,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_slice_in_dim` of size 1. Without `keepdims` that axis is dropped."""
    x = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return x if keepdims else jnp.squeeze(x, axis)


def dynamic_update_index_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_update_slice_in_dim`, for an update that may lack that axis."""
    if jnp.ndim(update) != jnp.ndim(operand):
        update = jnp.expand_dims(update, axis)
    return dynamic_update_slice_in_dim(
        operand, update, index, axis, allow_negative_indices=allow_negative_indices
    )


def slice(
    operand: ArrayLike,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    """Take `start:limit:stride` of each axis, at a fixed place. Sticking out raises TypeError."""
    x = jnp.asarray(operand)
    bounds = start_indices, limit_indices, (1,) * x.ndim if strides is None else strides
    if {*map(len, bounds)} != {x.ndim} or not all(
        0 <= start <= limit <= size and step > 0
        for size, start, limit, step in zip(x.shape, *bounds)
    ):
        raise ShapeError(
            f"Can't slice {x.type} by the starts, limits and strides {bounds}. Each axis needs "
            "0 <= start <= limit <= size, and a positive stride."
        )
    return ops.slice(x, ranges=tuple(map(range, *bounds)))


def slice_in_dim(
    operand: ArrayLike,
    start_index: int | None,
    limit_index: int | None,
    stride: int = 1,
    axis: int = 0,
) -> Array:
    """`slice` along one axis. A negative bound counts from the end, and None is that end."""
    shape = jnp.shape(operand)
    axis = as_axis(axis, len(shape))
    starts, limits, strides = [0] * len(shape), list(shape), [1] * len(shape)
    for bounds, given in (starts, start_index), (limits, limit_index):
        if given is not None:
            bounds[axis] = given + shape[axis] if given < 0 else given
    strides[axis] = stride
    return slice(operand, starts, limits, strides)


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """Take one fixed position along an axis. One out of range raises IndexError."""
    size = jnp.size(operand, axis)
    if not -size <= index < size:
        raise IndexError(f"The index {index} is out of range for an axis of size {size}.")
    x = slice_in_dim(operand, index % size, index % size + 1, 1, axis)
    return x if keepdims else jnp.squeeze(x, axis)
