"""Primitives that move elements without changing them, and `sum`, which undoes a broadcast.

All are linear, so the derivative of each is another of them, run the other way.
"""

import builtins
import itertools
import math
from collections.abc import Sequence

from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.core.operation import Cotangents, Primitive, each
from refnn.ops.rules import ANY, NUMBER, broadcast_shapes, common_type, shifted

Ranges = tuple[range, ...]


def _reshape_type(x: ArrayType, shape: Shape) -> ArrayType:
    if math.prod(shape) != math.prod(x.shape) or min(shape, default=0) < 0:
        raise ShapeError(
            f"Can't reshape {x}, which has {math.prod(x.shape)} elements, to {shape}. "
            "Write -1 for one size to have it worked out."
        )
    return x.with_shape(shape)


reshape: Primitive = Primitive(
    "reshape",
    _reshape_type,
    each(lambda g, y, x, shape: reshape(g, shape=x.shape)),
    lambda _, x, shape: reshape(x, shape=(len(x), *shape)),
)


def _transpose_type(x: ArrayType, axes: Shape) -> ArrayType:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"To transpose {x}, name each of its axes once, not {axes}.")
    return x.with_shape(x.shape[axis] for axis in axes)


transpose: Primitive = Primitive(
    "transpose",
    _transpose_type,
    each(lambda g, y, x, axes: transpose(g, axes=tuple(map(axes.index, range(len(axes)))))),
    lambda _, x, axes: transpose(x, axes=(0, *shifted(axes))),
)


def _broadcast_type(x: ArrayType, shape: Shape) -> ArrayType:
    if min(shape, default=0) < 0 or broadcast_shapes("broadcast", x.shape, shape) != shape:
        raise ShapeError(f"Can't broadcast {x} to {shape}: only an axis of size 1 can stretch.")
    return x.with_shape(shape)


broadcast: Primitive = Primitive(
    "broadcast",
    _broadcast_type,
    each(lambda g, y, x, shape: unbroadcast(g, x.shape)),
    lambda _, x, shape: broadcast(with_row_rank(x, len(shape)), shape=(len(x), *shape)),
)


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    if not set(axes) <= set(range(len(shape))):
        raise ShapeError(f"An array of shape {shape} doesn't have the axes {axes}.")
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def with_reduced_axes(y: Array, x: Array, axes: Shape) -> Array:
    """Shape a reduction of `x` so that it broadcasts against `x`."""
    return to_shape(y, reduced_shape(x.shape, axes, keepdims=True))


sum: Primitive = Primitive(
    "sum",
    lambda x, axes, keepdims: common_type("sum", NUMBER, x).with_shape(
        reduced_shape(x.shape, axes, keepdims)
    ),
    each(lambda g, y, x, axes, keepdims: broadcast(with_reduced_axes(g, x, axes), shape=x.shape)),
    lambda _, x, axes, keepdims: sum(x, axes=shifted(axes), keepdims=keepdims),
)


def _sliced_shape(shape: Shape, ranges: Ranges) -> Shape:
    if len(shape) != len(ranges) or not all(
        not r or (0 <= r[0] < n and 0 <= r[-1] < n) for r, n in zip(ranges, shape, strict=True)
    ):
        raise IndexError(f"{ranges} doesn't lie within an array of shape {shape}.")
    return tuple(map(len, ranges))


def _unslice_type(x: ArrayType, shape: Shape, ranges: Ranges) -> ArrayType:
    if _sliced_shape(shape, ranges) != x.shape:
        raise ShapeError(f"{x} doesn't fill {ranges}.")
    return x.with_shape(shape)


# `slice` takes a range of each axis, and `unslice` puts such a slice back among zeros.
slice: Primitive = Primitive(
    "slice",
    lambda x, ranges: x.with_shape(_sliced_shape(x.shape, ranges)),
    each(lambda g, y, x, ranges: unslice(g, shape=x.shape, ranges=ranges)),
    lambda _, x, ranges: slice(x, ranges=(range(len(x)), *ranges)),
)
unslice: Primitive = Primitive(
    "unslice",
    _unslice_type,
    each(lambda g, y, x, shape, ranges: slice(g, ranges=ranges)),
    lambda _, x, shape, ranges: unslice(x, shape=(len(x), *shape), ranges=(range(len(x)), *ranges)),
)


def _concatenate_type(*parts: ArrayType, axis: int) -> ArrayType:
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ShapeError(
            f"To concatenate along axis {axis}, all other axes must agree, but the arrays are "
            f"{', '.join(map(str, parts))}."
        )
    shape = list(parts[0].shape)
    shape[axis] = builtins.sum(x.shape[axis] for x in parts)
    return common_type("concatenate", ANY, *parts).with_shape(shape)


def _concatenate_vjp(
    cotangents: Sequence[Array],
    _: object,
    parts: Sequence[Array],
    needed: Sequence[bool],
    axis: int,
) -> Cotangents:
    bounds = itertools.pairwise([0, *itertools.accumulate(x.shape[axis] for x in parts)])
    return [
        slice_axis(cotangents[0], axis, range(*bound)) if need else None
        for bound, need in zip(bounds, needed, strict=True)
    ]


concatenate: Primitive = Primitive(
    "concatenate",
    _concatenate_type,
    _concatenate_vjp,
    lambda mapped, *parts, axis: concatenate(*all_with_rows(parts, mapped), axis=axis + 1),
)

# 0, 1, ..., size - 1, made on the backend.
iota = Primitive("iota", lambda size, dtype: ArrayType((size,), dtype))


def to_shape(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else reshape(x, shape=shape)


def slice_axis(x: Array, axis: int, indices: range) -> Array:
    ranges = list(map(range, x.shape))
    ranges[axis] = indices
    return slice(x, ranges=tuple(ranges))


def unbroadcast(g: Array, shape: Shape) -> Array:
    """Sum `g` over the axes along which an array of this shape was stretched."""
    if (full := g.type.shape) == shape:
        return g
    added = len(full) - len(shape)
    stretched = [added + i for i, n in enumerate(shape) if n != full[added + i]]
    return to_shape(sum(g, axes=(*range(added), *stretched), keepdims=False), shape)


# For batching rules. A *mapped* argument has a leading axis of rows, and the others are shared.


def with_row_rank(x: Array, rank: int) -> Array:
    """Give each row of a mapped array `rank` axes, so that it broadcasts as one row would."""
    return to_shape(x, (len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


def align_rows(args: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """Shape the mapped arguments so that all broadcast together, with the rows in front."""
    pairs = list(zip(args, mapped, strict=True))
    rank = max(x.ndim - has_rows for x, has_rows in pairs)
    return [with_row_rank(x, rank) if has_rows else x for x, has_rows in pairs]


def all_with_rows(args: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """Repeat the shared arguments for each row."""
    rows = len(args[list(mapped).index(True)])
    pairs = zip(args, mapped, strict=True)
    return [x if has_rows else broadcast(x, shape=(rows, *x.shape)) for x, has_rows in pairs]
