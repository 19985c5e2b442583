"""Functions that rearrange elements without changing them. One that changes nothing is free."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np

from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.numpy.conversion import asarray
from refnn.numpy.promotion import promoted
from refnn.ops import rules
from refnn.ops.shapes import to_shape
from refnn.ops.slicing import slice_axis

__all__ = [
    "array_split", "broadcast_shapes", "broadcast_to", "concatenate", "expand_dims", "moveaxis",
    "ndim", "ravel", "reshape", "shape", "size", "split", "squeeze", "stack", "swapaxes",
    "transpose",
]  # fmt: skip

Axes: TypeAlias = int | Sequence[int]


def as_shape(sizes: ShapeLike) -> Shape:
    """Return one integer, or a sequence of them, as a tuple of Python ints."""
    return tuple(map(operator.index, sizes if is_sequence(sizes) else [cast(int, sizes)]))


def is_sequence(x: object) -> TypeGuard[Sequence[Any]]:
    """Say whether `x` is several values, and not one."""
    if isinstance(x, tuple | list):
        return True
    return bool(getattr(x, "ndim", hasattr(x, "__iter__") and not isinstance(x, str)))


def as_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front."""
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank)  # both a ValueError and an IndexError
    return axis % rank


def as_axes(axes: Axes, rank: int) -> Shape:
    """Return one axis or several, counted from the front."""
    found = tuple([as_axis(axis, rank) for axis in as_shape(axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"The axes {axes} name one axis twice.")
    return found


def axes_or_all(axes: Axes | None, rank: int) -> Shape:
    """Like `as_axes`, but None names every axis."""
    return tuple(range(rank)) if axes is None else as_axes(axes, rank)


def axis_or_flat(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """Return an array and its axis, counted from the front. None flattens the array."""
    x = asarray(a)
    return (ravel(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def shape(a: ArrayLike) -> Shape:
    """Return the size of each axis of `a`. None has no axis, as in NumPy."""
    if a is None:
        return ()
    return tuple(a.shape) if hasattr(a, "shape") else asarray(a).shape


def ndim(a: ArrayLike) -> int:
    """Return the number of axes of `a`."""
    return len(shape(a))


def size(a: ArrayLike, axis: Axes | None = None) -> int:
    """Return the number of elements of `a`, in all or along the given axes."""
    sizes = shape(a)
    return math.prod(sizes if axis is None else [sizes[i] for i in as_axes(axis, len(sizes))])


def reshape(a: ArrayLike, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    """Return the elements of `a` in a new shape, in which one size may be -1 to be worked out.

    The last axis varies fastest, or the first with `order="F"`. Raises TypeError if they don't fit.

    >>> reshape([1, 2, 3, 4], (-1, 2)).tolist()
    [[1, 2], [3, 4]]
    """
    x, sizes = asarray(a), as_shape(shape)
    if -1 in sizes:
        known = -math.prod(sizes)
        if known <= 0 or sizes.count(-1) > 1 or x.size % known:
            raise ShapeError(
                f"Can't reshape {x.type} to {sizes}: there may be one -1, and the product of the "
                f"other sizes must divide {x.size}."
            )
        sizes = tuple([x.size // known if n == -1 else n for n in sizes])
    if order == "C":
        return to_shape(x, sizes)
    if order == "F":
        return transpose(to_shape(transpose(x), sizes[::-1]))
    raise ValueError(f'The order must be "C" or "F", not {order!r}.')


def ravel(a: ArrayLike, order: str = "C") -> Array:
    """Return the elements of `a` along one axis."""
    return reshape(a, -1, order)


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """Return the array whose axis `i` is `axes[i]` of `a`. By default, reverse the axes."""
    x = asarray(a)
    unchanged = tuple(range(x.ndim))
    order = unchanged[::-1] if axes is None else as_axes(axes, x.ndim)
    return x if order == unchanged else ops.transpose(x, axes=order)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    x = asarray(a)
    i, j = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [{i: j, j: i}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(a: ArrayLike, source: Axes, destination: Axes) -> Array:
    """Move axes to new places. The others keep their order."""
    x = asarray(a)
    old, new = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(old) != len(new):
        raise ShapeError(f"Can't move the axes {source} to {destination}: the counts differ.")
    moved = dict(zip(new, old))
    others = (axis for axis in range(x.ndim) if axis not in old)
    return transpose(x, [moved[i] if i in moved else next(others) for i in range(x.ndim)])


def expand_dims(a: ArrayLike, axis: Axes) -> Array:
    """Insert axes of size 1. `axis` says where they are in the result."""
    x = asarray(a)
    rank = x.ndim + len(as_shape(axis))
    added, sizes = as_axes(axis, rank), iter(x.shape)
    return to_shape(x, tuple([1 if i in added else next(sizes) for i in range(rank)]))


def squeeze(a: ArrayLike, axis: Axes | None = None) -> Array:
    """Remove the given axes, or all, of size 1. Naming one of another size raises ValueError."""
    x = asarray(a)
    units = {i for i, n in enumerate(x.shape) if n == 1}
    removed = units if axis is None else set(as_axes(axis, x.ndim))
    if not removed <= units:
        raise ShapeError(f"Can't squeeze axis {axis} of {x.type}: only a size of 1 can go.")
    return to_shape(x, tuple([n for i, n in enumerate(x.shape) if i not in removed]))


def broadcast_to(array: ArrayLike, shape: ShapeLike) -> Array:
    """Repeat `array` along new leading axes and axes of size 1, or else raise ValueError."""
    x, sizes = asarray(array), as_shape(shape)
    return x if x.shape == sizes else ops.broadcast(x, shape=sizes)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """Return the shape that these broadcast to, or raise ValueError.

    >>> broadcast_shapes((5, 1, 3), (4, 1))
    (5, 4, 3)
    """
    return rules.broadcast_shapes("broadcast_shapes", *map(as_shape, shapes))


def _parts(arrays: Iterable[ArrayLike], dtype: DTypeLike | None, verb: str) -> Sequence[Array]:
    parts = [asarray(x, dtype) for x in arrays]
    if not parts:
        raise ValueError(f"There must be at least one array to {verb}.")
    return promoted(*parts)


def concatenate(
    arrays: Iterable[ArrayLike], axis: int | None = 0, dtype: DTypeLike | None = None
) -> Array:
    """Join arrays along an axis that they have; with `axis=None`, flatten them first.

    Raises TypeError unless the other axes agree.
    """
    parts = _parts(arrays, dtype, "concatenate")
    if axis is None:
        parts, axis = [ravel(x) for x in parts], 0
    if len({x.ndim for x in parts}) > 1 or not parts[0].ndim:
        raise ShapeError(
            f"Can't concatenate {', '.join(str(x.type) for x in parts)}: all need the same "
            "number of axes, at least one. To join along a new axis, use `stack`."
        )
    axis = as_axis(axis, parts[0].ndim)
    return ops.concatenate(*parts, axis=axis) if len(parts) > 1 else parts[0]


def stack(
    arrays: Iterable[ArrayLike], axis: int = 0, out: None = None, dtype: DTypeLike | None = None
) -> Array:
    """Join arrays of one shape along a new axis. Raises ValueError if the shapes differ."""
    refuse_out(out)
    parts = _parts(arrays, dtype, "stack")
    if len({x.shape for x in parts}) > 1:
        raise ShapeError(f"Can't stack {', '.join(str(x.type) for x in parts)}: the shapes differ.")
    return concatenate([expand_dims(x, axis) for x in parts], axis)


def split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """Cut `ary` along an axis: into that many equal parts, or before each of those indices.

    Raises ValueError if equal parts are impossible, or the indices don't ascend within the axis.

    >>> [part.tolist() for part in split([1, 2, 3, 4], [1, 3])]
    [[1], [2, 3], [4]]
    """
    x = asarray(ary)
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    if is_sequence(indices_or_sections):
        cuts = [0, *as_shape(indices_or_sections), length]
        if cuts != sorted(cuts):
            raise ShapeError(f"The indices {cuts[1:-1]} must ascend, from 0 to at most {length}.")
    else:
        [count] = as_shape(indices_or_sections)
        if count <= 0 or length % count:
            raise ShapeError(f"Can't split an axis of size {length} into {count} equal parts.")
        cuts = [i * (length // count) for i in range(count + 1)]
    return [slice_axis(x, axis, range(*bounds)) for bounds in itertools.pairwise(cuts)]


def array_split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """Like `split`, but if equal parts are impossible the first few are one element longer."""
    x = asarray(ary)
    if is_sequence(indices_or_sections) or (count := as_shape(indices_or_sections)[0]) <= 0:
        return split(x, indices_or_sections, axis)
    length, longer = divmod(size(x, axis), count)
    return split(x, [i * length + min(i, longer) for i in range(1, count)], axis)


def refuse_out(out: object) -> None:
    """`np.sum(x)` calls `x.sum(out=None)`, so the argument exists, but it can't be honoured."""
    if out is not None:
        raise NotImplementedError("Arrays are immutable, so there is no `out`. Use the result.")
