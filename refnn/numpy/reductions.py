"""Functions that combine the elements along axes.

`axis` is one axis, several, or None for all; with `keepdims` they stay, with size 1. Elements
outside the mask `where` don't count, and `initial` counts as one more. 16-bit floats are combined
in float32 and rounded once.
"""

import math
from typing import Any

from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, DType, Shape, accumulator, as_dtype, is_float
from refnn.core.identities import stop_gradient
from refnn.core.operation import Operation
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy import logic
from refnn.numpy.conversion import asarray, convert
from refnn.numpy.creation import full
from refnn.numpy.promotion import as_number, constant, float_dtype
from refnn.numpy.scalars import finfo
from refnn.numpy.shapes import (
    Axes,
    as_axes,
    as_axis,
    axis_or_flat,
    broadcast_to,
    refuse_out,
    transpose,
)
from refnn.ops.elementwise import binade, to_dtype, widened
from refnn.ops.shapes import reduced_shape, to_shape

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"]


def _axes(x: Array, axis: Axes | None) -> Shape:
    if type(axis) is int:
        return (as_axis(axis, x.ndim),)
    return tuple(range(x.ndim) if axis is None else sorted(as_axes(axis, x.ndim)))


def _count(x: Array, axes: Shape) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def _masked(x: Array, where: ArrayLike | None, neutral: ArrayLike) -> Array:
    """Replace the elements that don't count by one that makes no difference."""
    if where is None:
        return x
    return ops.where(_mask(where, x), x, asarray(neutral, x.dtype))


def _mask(where: ArrayLike, x: Array) -> Array:
    mask = asarray(where)
    if mask.dtype != BOOL:
        raise ValueError(f"`where` must be boolean, not {mask.dtype}. Compare it with 0.")
    return broadcast_to(mask, x.shape)


def _initial(value: ArrayLike, dtype: DType) -> Array:
    initial = asarray(value, dtype)
    if initial.shape:
        raise ValueError(f"`initial` must be a scalar, not {initial.type}.")
    return initial


def as_terms(a: ArrayLike, dtype: DTypeLike | None, promote_integers: bool) -> Array:
    """Return `a` in the dtype of its sum. Small integers widen, since they would overflow."""
    x = asarray(a, dtype)
    if dtype is not None or is_float(x.dtype):
        return x
    if x.dtype == BOOL:
        return asarray(x, int)
    width = as_dtype(int).itemsize
    if promote_integers and x.itemsize < width:
        return to_dtype(x, as_dtype(f"{x.dtype.kind}{width}"))
    return x


def sum(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """Add the elements up. Booleans and small integers widen to the default integer's width.

    >>> sum([[1, 2], [3, 4]], axis=0), sum([1, 2, 3], where=[True, False, True])
    (Array([4, 6], dtype=int32), Array(4, dtype=int32))
    """
    refuse_out(out)
    x = as_terms(a, dtype, promote_integers)
    terms = _masked(as_number(x) if initial is None else widened(as_number(x)), where, 0)
    total = ops.sum(terms, axes=_axes(x, axis), keepdims=bool(keepdims))
    return convert(total if initial is None else total + _initial(initial, total.dtype), x.dtype)


def prod(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """Multiply the elements together. The dtype is that of `sum`."""
    refuse_out(out)
    x = as_terms(a, dtype, promote_integers)
    axes = _axes(x, axis)
    shape = reduced_shape(x.shape, axes, keepdims)
    others = [i for i in range(x.ndim) if i not in axes]
    rows = transpose(_masked(widened(x), where, 1), [*axes, *others])
    rows = to_shape(rows, (_count(x, axes), *shape))
    # A tree of multiplications never divides, so its derivatives are right at zeros too.
    while (count := len(rows)) > 1:
        half = count // 2
        products = rows[:half] * rows[half : 2 * half]
        rows = ops.concatenate(products, rows[-1:], axis=0) if count % 2 else products
    total = to_shape(rows, shape) if count else full(shape, 1, rows.dtype)
    return convert(total if initial is None else total * _initial(initial, total.dtype), x.dtype)


def _extreme(
    reduce: Operation,
    combine: Operation,
    x: Array,
    axis: Axes | None,
    keepdims: bool,
    initial: ArrayLike | None,
    where: ArrayLike | None,
) -> Array:
    axes = _axes(x, axis)
    if initial is None:
        if where is not None:
            raise ValueError(f"With `where`, {reduce.name} needs `initial`: nothing may be left.")
        return convert(reduce(x, axes=axes, keepdims=bool(keepdims)), x.dtype)
    start = _initial(initial, x.dtype)
    if not _count(x, axes):
        return broadcast_to(start, reduced_shape(x.shape, axes, keepdims))
    return combine(reduce(_masked(x, where, start), axes=axes, keepdims=bool(keepdims)), start)


def max(
    a: ArrayLike,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Return the greatest element, or NaN if there is one. Ties share the gradient.

    Without `initial`, an empty axis or a `where` raises ValueError.
    """
    refuse_out(out)
    return _extreme(ops.max, ops.maximum, asarray(a), axis, keepdims, initial, where)


def min(
    a: ArrayLike,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Return the least element, in the way that `max` returns the greatest."""
    refuse_out(out)
    return _extreme(ops.min, ops.minimum, asarray(a), axis, keepdims, initial, where)


def all(
    a: ArrayLike,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Return whether every element is other than zero. That is true of no elements."""
    return min(logic.as_bool(a), axis, out, keepdims, True, where)


def any(
    a: ArrayLike,
    axis: Axes | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Return whether some element is other than zero."""
    return max(logic.as_bool(a), axis, out, keepdims, False, where)


def _samples(a: ArrayLike, dtype: DTypeLike | None) -> tuple[Array, DType]:
    """Return `a` as floats wide enough to average, and the dtype of the average."""
    x = asarray(a)
    result = float_dtype(x.dtype) if dtype is None else as_dtype(dtype)
    return to_dtype(x, accumulator(float_dtype(result))), result


def _average(
    x: Array, axes: Shape, keepdims: bool, where: ArrayLike | None, ddof: Any = 0
) -> Array:
    total = ops.sum(_masked(x, where, 0), axes=axes, keepdims=bool(keepdims))
    count = _count(x, axes) if where is None else sum(_mask(where, x), axes, keepdims=keepdims)
    freedom = count - ddof
    if type(freedom) in (int, float):
        return ops.divide(total, constant(freedom if freedom > 0 else math.nan, x.dtype))
    return logic.where(freedom > 0, total / asarray(freedom, x.dtype), math.nan)


def mean(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Return the average, as a float. The average of nothing is NaN."""
    refuse_out(out)
    x, result = _samples(a, dtype)
    return convert(_average(x, _axes(x, axis), keepdims, where), result)


def var(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: ArrayLike | None = None,
) -> Array:
    """Return the sum of the squared distances from the mean, divided by their count less `ddof`.

    `correction` is another name for `ddof`. A `mean` that is already known can be passed in, in a
    shape that broadcasts against `a`.

    >>> var([1, 2, 3, 4]), var([1, 2, 3], ddof=1)
    (Array(1.25, dtype=float32), Array(1., dtype=float32))
    """
    refuse_out(out)
    x, result = _samples(a, dtype)
    axes = _axes(x, axis)
    centered = _centered(x, axes, where, mean)
    squares = centered * centered
    return convert(_average(squares, axes, keepdims, where, _ddof(ddof, correction)), result)


def _centered(x: Array, axes: Shape, where: ArrayLike | None, mean: ArrayLike | None) -> Array:
    return x - (_average(x, axes, True, where) if mean is None else asarray(mean, x.dtype))


def _ddof(ddof: ArrayLike, correction: ArrayLike | None) -> ArrayLike:
    if correction is not None and not (isinstance(ddof, int) and ddof == 0):
        raise ValueError("`correction` is another name for `ddof`. Give only one of them.")
    return ddof if correction is None else correction


def scale_of(x: Array, axes: Axes | None = None) -> Array:
    """Return a power of two near the greatest magnitude along `axes`, which stay with size 1.

    Dividing by it is exact, and leaves floats whose squares neither overflow nor all vanish.
    """
    limits = finfo(x.dtype)
    least = constant(float(limits.tiny), x.dtype, weak=False)
    return binade(max(ops.abs(stop_gradient(x)), axes, keepdims=True, initial=least), limits)


def std(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: ArrayLike = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: ArrayLike | None = None,
) -> Array:
    """Return the standard deviation: the square root of `var`, even where that overflows."""
    refuse_out(out)
    x, result = _samples(a, dtype)
    axes = _axes(x, axis)
    centered = _masked(_centered(x, axes, where, mean), where, 0)
    scale = scale_of(centered, axes)
    unit = centered / scale
    root = ops.sqrt(_average(unit * unit, axes, keepdims, where, _ddof(ddof, correction)))
    return convert(root * to_shape(scale, root.shape), result)


def _position(op: Operation, x: Array, axis: int | None, keepdims: bool | None) -> Array:
    line, along = axis_or_flat(x, axis)
    found = op(line, axis=along, dtype=as_dtype(int))
    return to_shape(found, reduced_shape(x.shape, _axes(x, axis), True)) if keepdims else found


def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """Return the index of the first greatest element, along `axis` or in the flattened array.

    NaN counts as greatest. An empty axis raises ValueError.
    """
    refuse_out(out)
    return _position(ops.argmax, asarray(a), axis, keepdims)


def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """Return the index of the first least element, as `argmax` does. NaN counts as least."""
    refuse_out(out)
    return _position(ops.argmin, asarray(a), axis, keepdims)
