"""Pooling has a window size and a stride for every axis."""

import functools
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.numerics import rounded_once
from refnn.backends.reference.windows import count_places, offsets
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.ops.elementwise import where
from refnn.ops.indexing import filled
from refnn.ops.primitive import Primitive
from refnn.ops.rules import FLOAT, NUMBER, common_type
from refnn.ops.shapes import all_batched
from refnn.ops.slicing import slice
from refnn.ops.windows import check_cotangent, positions


def _pool(
    name: str, kinds: str, result_type: Callable[..., ArrayType], reference: Kernel, **rules: Any
) -> Primitive:
    def infer(*types: ArrayType, **params: Shape) -> ArrayType:
        common_type(name, kinds, *types)
        return result_type(*types, **params)

    def batch(
        mapped: Sequence[bool], *args: Array, window: Shape, strides: Shape, **shape: Shape
    ) -> Array:
        batched = all_batched(args, mapped)
        shape = {key: (len(batched[0]), *sizes) for key, sizes in shape.items()}
        return primitive(*batched, window=(1, *window), strides=(1, *strides), **shape)

    primitive = Primitive(name, infer, reference, batch=batch, **rules)
    return primitive


def _pool_type(x: ArrayType, window: Shape, strides: Shape) -> ArrayType:
    return x.with_shape(positions(x.shape, window, strides))


def _sum_pool_grad_type(g: ArrayType, shape: Shape, **sliding: Shape) -> ArrayType:
    check_cotangent(g, _pool_type(g.with_shape(shape), **sliding))
    return g.with_shape(shape)


def _max_pool_grad_type(g: ArrayType, x: ArrayType, y: ArrayType, **sliding: Shape) -> ArrayType:
    for pooled in (g, y):
        check_cotangent(pooled, _pool_type(x, **sliding))
    return x


def _at_the_winners(t: Array, x: Array, y: Array, window: Shape, strides: Shape) -> Array:
    """Pick from `t` the place where each window of `x` first equals `y`."""
    picked = filled(0, y)
    for offset in reversed(list(product(*map(range, window)))):
        ranges = tuple(range(o, o + n * s, s) for o, n, s in zip(offset, y.shape, strides))
        picked = where(slice(x, ranges=ranges) == y, slice(t, ranges=ranges), picked)
    return picked


def _pooled(combine: np.ufunc, x: Buffer, window: Shape, strides: Shape) -> Buffer:
    slices = offsets(window, count_places(x.shape, window, strides), strides)
    return functools.reduce(combine, (x[at] for _, at in slices)).copy()


@rounded_once
def _sum_pool_grad(g: Buffer, shape: Shape, window: Shape, strides: Shape) -> Buffer:
    x = np.zeros(shape, g.dtype)
    for _, at in offsets(window, g.shape, strides):
        x[at] += g
    return x


@rounded_once
def _max_pool_grad(g: Buffer, x: Buffer, y: Buffer, window: Shape, strides: Shape) -> Buffer:
    result, taken = np.zeros(x.shape, g.dtype), np.zeros(y.shape, bool)
    for _, at in offsets(window, y.shape, strides):
        wins = (x[at] == y) & ~taken
        result[at] += np.where(wins, g, 0)
        taken |= wins
    return result


sum_pool: Primitive = _pool(
    "sum_pool",
    NUMBER,
    _pool_type,
    rounded_once(lambda x, **sliding: _pooled(np.add, x, **sliding)),
    vjp=[lambda g, y, x, **sliding: sum_pool_grad(g, shape=x.shape, **sliding)],
    linear=True,
)
sum_pool_grad: Primitive = _pool(
    "sum_pool_grad",
    NUMBER,
    _sum_pool_grad_type,
    _sum_pool_grad,
    vjp=[lambda x, _, g, shape, **sliding: sum_pool(x, **sliding)],
    linear=True,
)
max_pool: Primitive = _pool(
    "max_pool",
    NUMBER,
    _pool_type,
    rounded_once(lambda x, **sliding: _pooled(np.maximum, x, **sliding)),
    vjp=[lambda g, y, x, **sliding: max_pool_grad(g, x, y, **sliding)],
    jvp=[lambda t, y, x, **sliding: _at_the_winners(t, x, y, **sliding)],
)
# Each element of g goes to the first element of its window of x that equals y.
max_pool_grad: Primitive = _pool(
    "max_pool_grad",
    FLOAT,
    _max_pool_grad_type,
    _max_pool_grad,
    vjp=[lambda t, _, g, x, y, **sliding: _at_the_winners(t, x, y, **sliding), None, None],
    jvp=[lambda t, _, g, x, y, **sliding: max_pool_grad(t, x, y, **sliding), None, None],
)
