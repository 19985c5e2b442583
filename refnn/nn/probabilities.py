"""Functions that turn scores into probabilities, and labels into targets for them."""

import math
import operator
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, as_dtype
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.promotion import as_float
from refnn.numpy.shapes import as_axis, axes_or_all
from refnn.ops.elementwise import to_dtype, widened

Axis = int | tuple[int, ...] | None


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """exp(x), scaled to sum to 1 over `axis`. Elements where `where` is false take no part: 0.

    >>> softmax(jnp.array([1.0, 1.0, 9.0]), where=jnp.array([True, True, False]))
    Array([0.5, 0.5, 0. ], dtype=float32)
    """
    x = _masked(as_float(x), where, -math.inf)
    axes = axes_or_all(axis, x.ndim)
    if not x.size:
        return jnp.zeros_like(x)
    kept = x.ndim - len(axes)
    last = tuple(range(kept, x.ndim))
    if axes == last == (kept,):
        return _masked(ops.softmax(x), where, 0)
    moved = jnp.moveaxis(x, axes, last)
    result = ops.softmax(moved.reshape(*moved.shape[:kept], -1)).reshape(moved.shape)
    return _masked(jnp.moveaxis(result, last, axes), where, 0)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The logarithm of `softmax`, which stays finite where that would round to 0."""
    x = as_float(x)
    wide = _masked(widened(x), where, -math.inf)
    shifted = wide - _peak(wide, axis)
    result = shifted - jnp.log(jnp.sum(jnp.exp(shifted), axis, keepdims=True))
    return to_dtype(_masked(result, where, -math.inf), x.dtype)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """log(sum(b * exp(a))) over `axis` and the elements in `where`, without overflow.

    A negative sum gives NaN, unless `return_sign` asks for the pair (log|sum|, sign).

    >>> logsumexp(jnp.array([1000.0, 1000.0]))
    Array(1000.6932, dtype=float32)
    """
    a = as_float(a if b is None else jnp.asarray(a, jnp.result_type(a, b)))
    wide = _masked(widened(a), where, -math.inf)
    if b is not None:
        b = _masked(jnp.asarray(b, wide.dtype), where, 0)
        wide = _masked(wide, b != 0, -math.inf)  # a weight of 0 removes even an infinite term
    peak = _peak(wide, axis)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    terms = jnp.exp(wide - peak)
    total = jnp.sum(terms if b is None else b * terms, axis, keepdims=keepdims)
    result = jnp.log(jnp.abs(total) if return_sign else total) + peak.reshape(total.shape)
    result = to_dtype(result, a.dtype)
    return (result, to_dtype(jnp.sign(total), a.dtype)) if return_sign else result


def one_hot(
    x: ArrayLike, num_classes: int, *, dtype: DTypeLike | None = None, axis: int = -1
) -> Array:
    """Give `x` a new `axis` of `num_classes` elements: 1 at the label's index, and 0 elsewhere.

    A label that is out of range, or not a whole number, gives zeros only.

    >>> one_hot(jnp.array([2, -1]), 3)
    Array([[0., 0., 1.],
           [0., 0., 0.]], dtype=float32)
    """
    x, count = jnp.asarray(x), operator.index(num_classes)
    if count < 0:
        raise ShapeError(f"one_hot's num_classes can't be negative, but is {count}.")
    axis = as_axis(axis, x.ndim + 1)
    classes = jnp.arange(count, dtype=np.int32).reshape(count, *(1,) * (x.ndim - axis))
    hot = jnp.expand_dims(widened(x), axis) == classes
    return hot.astype(as_dtype(float if dtype is None else dtype))


def _masked(x: Array, where: ArrayLike | None, fill: float) -> Array:
    if where is None:
        return x
    where = jnp.asarray(where)
    if where.dtype != BOOL:
        raise ValueError(f"`where` must be boolean, not {where.type}. Write `where=mask != 0`.")
    return jnp.where(where, x, fill)


def _peak(x: Array, axis: Axis) -> Array:
    """What to subtract so that `exp` can't overflow. It cancels out, so it needs no gradient."""
    return jnp.max(stop_gradient(x), axis, keepdims=True, initial=-math.inf)
