"""Primitives that move elements without changing them, and `sum`, which undoes a broadcast.

All are linear, so the derivative of each is another of them, run the other way.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from refnn.backends.reference.numerics import rounded_once
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.ops.primitive import Primitive
from refnn.ops.rules import NUMBER, broadcast_shapes, common_type, shifted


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
    lambda x, shape: x.reshape(shape),
    vjp=[lambda g, y, x, shape: reshape(g, shape=x.shape)],
    linear=True,
    batch=lambda _, x, shape: reshape(x, shape=(len(x), *shape)),
)


def _transpose_type(x: ArrayType, axes: Shape) -> ArrayType:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"To transpose {x}, name each of its axes once, not {axes}.")
    return x.with_shape(x.shape[axis] for axis in axes)


transpose: Primitive = Primitive(
    "transpose",
    _transpose_type,
    lambda x, axes: x.transpose(axes),
    vjp=[lambda g, y, x, axes: transpose(g, axes=tuple(map(axes.index, range(len(axes)))))],
    linear=True,
    batch=lambda _, x, axes: transpose(x, axes=(0, *shifted(axes))),
)


def _broadcast_type(x: ArrayType, shape: Shape) -> ArrayType:
    if min(shape, default=0) < 0 or broadcast_shapes("broadcast", x.shape, shape) != shape:
        raise ShapeError(f"Can't broadcast {x} to {shape}: only an axis of size 1 can stretch.")
    return x.with_shape(shape)


broadcast: Primitive = Primitive(
    "broadcast",
    _broadcast_type,
    lambda x, shape: np.broadcast_to(x, shape),
    vjp=[lambda g, y, x, shape: unbroadcast(g, x.shape)],
    linear=True,
    batch=lambda _, x, shape: broadcast(expand_batched(x, len(shape)), shape=(len(x), *shape)),
)


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    if not set(axes) <= set(range(len(shape))):
        raise ShapeError(f"An array of shape {shape} doesn't have the axes {axes}.")
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def with_reduced_axes(y: Array, x: Array, axes: Shape) -> Array:
    """Shape a reduction of `x` so that it broadcasts against `x`."""
    return to_shape(y, reduced_shape(x.shape, axes, keepdims=True)) if y.type.shape else y


sum: Primitive = Primitive(
    "sum",
    lambda x, axes, keepdims: common_type("sum", NUMBER, x).with_shape(
        reduced_shape(x.shape, axes, keepdims)
    ),
    rounded_once(lambda x, axes, keepdims: np.sum(x, axes, keepdims=keepdims)),
    vjp=[lambda g, y, x, axes, keepdims: broadcast(with_reduced_axes(g, x, axes), shape=x.shape)],
    linear=True,
    batch=lambda _, x, axes, keepdims: sum(x, axes=shifted(axes), keepdims=keepdims),
)


# 0, 1, ..., size - 1, made on the backend.
iota = Primitive(
    "iota",
    lambda size, dtype: ArrayType((size,), dtype),
    lambda size, dtype: np.arange(size).astype(dtype),
)


def to_shape(x: Array, shape: Shape) -> Array:
    return x if x.type.shape == shape else reshape(x, shape=shape)


def unbroadcast(g: Array, shape: Shape) -> Array:
    """Sum `g` over the axes along which an array of this shape was stretched."""
    if (full := g.type.shape) == shape:
        return g
    return to_shape(sum(g, axes=_stretched(shape, full), keepdims=False), shape)


@functools.lru_cache(maxsize=512)
def _stretched(shape: Shape, full: Shape) -> Shape:
    added = len(full) - len(shape)
    return tuple(i for i, n in enumerate(full) if i < added or n != shape[i - added])


# For batching rules. A *mapped* argument has a leading batch axis, and the others are shared.


def expand_batched(x: Array, rank: int) -> Array:
    """Leave `rank` axes after the batch axis, so that `x` broadcasts as one example would."""
    return to_shape(x, (len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:]))


def align_batched(args: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """Shape the mapped arguments so that all broadcast together, with the batch axis first."""
    pairs = list(zip(args, mapped, strict=True))
    rank = max(x.ndim - batched for x, batched in pairs)
    return [expand_batched(x, rank) if batched else x for x, batched in pairs]


def all_batched(args: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """Give the shared arguments a batch axis too."""
    size = len(args[list(mapped).index(True)])
    pairs = zip(args, mapped, strict=True)
    return [x if batched else broadcast(x, shape=(size, *x.shape)) for x, batched in pairs]
