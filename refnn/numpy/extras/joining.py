"""Short ways to join, cut and turn arrays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.numpy.indexing import as_indices
from refnn.numpy.shapes import as_axes, as_axis, as_shape, axis_or_flat

__all__ = [
    "append", "atleast_1d", "atleast_2d", "atleast_3d", "block", "broadcast_arrays", "column_stack",
    "delete", "dsplit", "dstack", "fliplr", "flipud", "hsplit", "hstack", "insert",
    "matrix_transpose", "resize", "rollaxis", "rot90", "unstack", "vsplit", "vstack",
]  # fmt: skip


def broadcast_arrays(*args: ArrayLike) -> list[Array]:
    """Stretch the arrays to the one shape that they broadcast to."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, args))
    return [jnp.broadcast_to(x, shape) for x in args]


def _padded(arrays: Iterable[ArrayLike], *new_axes: Sequence[int]) -> list[Array]:
    """`new_axes[n]` is where an array of `n` axes gains some."""
    parts = map(jnp.asarray, arrays)
    return [jnp.expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in parts]


def _one_or_all(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else arrays


_VECTOR, _ROW, _COLUMN, _LAYER = [[0]], [[0, 1], [0]], [[0, 1], [1]], [[0, 1, 2], [0, 2], [2]]


def atleast_1d(*arys: ArrayLike) -> Any:
    """Make a scalar a vector. Several arguments give a list."""
    return _one_or_all(_padded(arys, *_VECTOR))


def atleast_2d(*arys: ArrayLike) -> Any:
    """Make a scalar or a vector a matrix of one row. Several arguments give a list."""
    return _one_or_all(_padded(arys, *_ROW))


def atleast_3d(*arys: ArrayLike) -> Any:
    """Make [N] into [1, N, 1], and [M, N] into [M, N, 1]. Several arguments give a list."""
    return _one_or_all(_padded(arys, *_LAYER))


def vstack(tup: Iterable[ArrayLike], dtype: DTypeLike | None = None) -> Array:
    """Join along the first axis. A vector counts as a row."""
    return jnp.concatenate(_padded(tup, *_ROW), 0, dtype)


def hstack(tup: Iterable[ArrayLike], dtype: DTypeLike | None = None) -> Array:
    """Join along the second axis, or vectors end to end."""
    parts = _padded(tup, *_VECTOR)
    return jnp.concatenate(parts, int(any(x.ndim > 1 for x in parts)), dtype)


def dstack(tup: Iterable[ArrayLike], dtype: DTypeLike | None = None) -> Array:
    """Join along the third axis, after `atleast_3d`."""
    return jnp.concatenate(_padded(tup, *_LAYER), 2, dtype)


def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """Join along the second axis. A vector counts as a column."""
    return jnp.concatenate(_padded(tup, *_COLUMN), 1)


def block(arrays: ArrayLike) -> Array:
    """Join nested lists of blocks: the innermost along the last axis, and so on outward.

    >>> block([[jnp.eye(2, dtype=int), jnp.array([[2], [3]])], [4, 5, 6]]).tolist()
    [[1, 0, 2], [0, 1, 3], [4, 5, 6]]
    """

    def join(nested: ArrayLike) -> tuple[Array, int]:
        if not isinstance(nested, list | tuple):
            return jnp.asarray(nested), 0
        found = [join(item) for item in nested]
        if isinstance(nested, tuple) or len({depth for _, depth in found}) != 1:
            raise ValueError("`block` takes lists, not tuples, none empty and all equally deep.")
        depth = found[0][1] + 1
        rank = max(depth, *(x.ndim for x, _ in found))
        return jnp.concatenate([jnp.array(x, ndmin=rank) for x, _ in found], -depth), depth

    return join(arrays)[0]


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """Join `values` to the end of `arr` along `axis`, or both flattened."""
    return jnp.concatenate([arr, values], axis)


def insert(
    arr: ArrayLike, obj: ArrayLike | slice, values: ArrayLike, axis: int | None = None
) -> Array:
    """Put `values` before the places `obj` along `axis`, or in the flattened array.

    The places may be traced.
    """
    x, axis = axis_or_flat(arr, axis)
    size = x.shape[axis]
    places = jnp.arange(size)[obj] if isinstance(obj, slice) else as_indices(obj)
    new = jnp.array(values, x.dtype, ndmin=x.ndim)
    new = jnp.moveaxis(new, axis, 0) if places.ndim else new
    places = jnp.broadcast_to(places.ravel(), len(new)) if places.size == 1 else places
    x = jnp.moveaxis(x, axis, 0)
    new = jnp.broadcast_to(new, (len(places), *x.shape[1:]))
    # The sort is stable, so a new element stays before the old one of its place.
    places = jnp.concatenate([jnp.arange(size + 1)[places - (places < 0)], jnp.arange(size)])
    return jnp.moveaxis(jnp.concatenate([new, x])[jnp.argsort(places)], 0, axis)


def delete(
    arr: ArrayLike,
    obj: ArrayLike | slice,
    axis: int | None = None,
    *,
    assume_unique_indices: bool = False,
) -> Array:
    """Leave out the places `obj` along `axis`, or of the flattened array.

    They may be traced if there is only one, or if `assume_unique_indices` says that they differ.
    """
    x, axis = axis_or_flat(arr, axis)
    size = x.shape[axis]
    if not (isinstance(obj, Array) and obj.traced):
        places = obj if isinstance(obj, slice) else jnp.asarray(obj, None if jnp.size(obj) else int)
        return jnp.take(x, np.delete(np.arange(size), places), axis)
    count = size - as_indices(obj).size if assume_unique_indices or obj.size == 1 else None
    return jnp.take(x, jnp.where(jnp.ones(size, bool).at[obj].set(False), size=count)[0], axis)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """Undo `stack`: return the slices along `axis`."""
    return tuple(jnp.moveaxis(x, axis, 0))


def vsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """`split` along the first axis."""
    return jnp.split(ary, indices_or_sections, 0)


def hsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """`split` along the second axis, or a vector's only one."""
    return jnp.split(ary, indices_or_sections, int(jnp.ndim(ary) > 1))


def dsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """`split` along the third axis."""
    return jnp.split(ary, indices_or_sections, 2)


def resize(a: ArrayLike, new_shape: ShapeLike) -> Array:
    """Fill a new shape with the elements of `a`, repeated as often as needed, or zeros if none."""
    x, shape = jnp.ravel(a), as_shape(new_shape)
    result = jnp.zeros(shape, x.dtype)
    return x[jnp.arange(result.size) % x.size].reshape(shape) if x.size else result


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Swap the last two axes."""
    return jnp.swapaxes(x, -1, -2)


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """Move `axis` to just before the axis `start`."""
    rank = jnp.ndim(a)
    axis, start = as_axis(axis, rank), start if start == rank else as_axis(start, rank)
    return jnp.moveaxis(a, axis, start - (axis < start))


def flipud(m: ArrayLike) -> Array:
    """Reverse the first axis."""
    return jnp.flip(m, 0)


def fliplr(m: ArrayLike) -> Array:
    """Reverse the second axis."""
    return jnp.flip(m, 1)


def rot90(m: ArrayLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """Make `k` quarter turns, from the first of `axes` toward the second.

    >>> rot90([[1, 2], [3, 4]]).tolist()
    [[2, 4], [1, 3]]
    """
    if len(axes) != 2:
        raise ShapeError(f"A turn is in the plane of two axes, not {axes}.")
    first, second = as_axes(axes, jnp.ndim(m))
    x = jnp.flip(m, [[], [second], [first, second], [first]][k % 4])
    return jnp.swapaxes(x, first, second) if k % 2 else x
