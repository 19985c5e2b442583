"""Reductions that skip NaN. Each takes the arguments of the function without `nan` in its name."""

import math
from collections.abc import Callable
from typing import Any

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import is_float
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.extras.statistics import median, quantile, quantiles
from refnn.numpy.shapes import Axes, refuse_out
from refnn.numpy.signatures import arguments_of

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin",
    "nanpercentile", "nanprod", "nanquantile", "nanstd", "nansum", "nanvar",
]  # fmt: skip


def _filled(a: ArrayLike, neutral: float) -> Array:
    x = jnp.asarray(a)
    return jnp.where(jnp.isnan(x), neutral, x) if is_float(x.dtype) else x


def _counted(a: ArrayLike, where: ArrayLike | None) -> Array:
    return ~jnp.isnan(a) if where is None else ~jnp.isnan(a) & where


@arguments_of(jnp.sum)
def nansum(a: ArrayLike, **options: Any) -> Array:
    """`sum`, with NaN as 0."""
    return jnp.sum(_filled(a, 0), **options)


@arguments_of(jnp.cumsum)
def nancumsum(a: ArrayLike, **options: Any) -> Array:
    """`cumsum`, with NaN as 0."""
    return jnp.cumsum(_filled(a, 0), **options)


@arguments_of(jnp.prod)
def nanprod(a: ArrayLike, **options: Any) -> Array:
    """`prod`, with NaN as 1."""
    return jnp.prod(_filled(a, 1), **options)


@arguments_of(jnp.cumprod)
def nancumprod(a: ArrayLike, **options: Any) -> Array:
    """`cumprod`, with NaN as 1."""
    return jnp.cumprod(_filled(a, 1), **options)


def _extreme(reduce: Callable[..., Array], neutral: float, a: ArrayLike, **options: Any) -> Array:
    result = reduce(_filled(a, neutral), **options)
    if options["initial"] is not None or not is_float(result.dtype):
        return result
    only_nan = jnp.isnan(a).all(options["axis"], keepdims=options["keepdims"])
    return jnp.where(only_nan, math.nan, result)


@arguments_of(jnp.max)
def nanmax(**given: Any) -> Array:
    """`max` of the numbers, or NaN if there is none."""
    return _extreme(jnp.max, -math.inf, **given)


@arguments_of(jnp.min)
def nanmin(**given: Any) -> Array:
    """`min` of the numbers, or NaN if there is none."""
    return _extreme(jnp.min, math.inf, **given)


def _first(found: Array, **options: Any) -> Array:
    return jnp.where(found.any(**options), found.argmax(**options), -1)


@arguments_of(jnp.argmax)
def nanargmax(a: ArrayLike, axis: int | None, **options: Any) -> Array:
    """`argmax` of the numbers, or -1 if there is none."""
    return _first(jnp.equal(a, nanmax(a, axis, keepdims=True)), axis=axis, **options)


@arguments_of(jnp.argmin)
def nanargmin(a: ArrayLike, axis: int | None, **options: Any) -> Array:
    """`argmin` of the numbers, or -1 if there is none."""
    return _first(jnp.equal(a, nanmin(a, axis, keepdims=True)), axis=axis, **options)


def nanmean(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`mean` of the numbers."""
    return jnp.mean(a, axis, dtype, out, keepdims, where=_counted(a, where))


def nanvar(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`var` of the numbers."""
    return jnp.var(_filled(a, 0), axis, dtype, out, ddof, keepdims, where=_counted(a, where))


@arguments_of(nanvar)
def nanstd(a: ArrayLike, where: ArrayLike | None, **options: Any) -> Array:
    """`std` of the numbers."""
    return jnp.std(_filled(a, 0), where=_counted(a, where), **options)


@arguments_of(quantile)
def nanquantile(out: None, overwrite_input: bool, **given: Any) -> Array:
    """`quantile` of the numbers."""
    refuse_out(out)
    return quantiles(**given, skip_nan=True)


@arguments_of(quantile)
def nanpercentile(q: ArrayLike, **given: Any) -> Array:
    """`percentile` of the numbers."""
    return nanquantile(q=jnp.divide(q, 100), **given)


@arguments_of(median)
def nanmedian(**given: Any) -> Array:
    """`median` of the numbers."""
    return nanquantile(q=0.5, method="midpoint", **given)
