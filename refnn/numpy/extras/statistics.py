"""Averages, quantiles, covariances and histograms."""

import math
from collections.abc import Sequence
from typing import Any

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import convert
from refnn.numpy.indexing import as_indices
from refnn.numpy.promotion import as_float, as_number, float_pair
from refnn.numpy.shapes import Axes, as_axes, axes_or_all, refuse_out
from refnn.numpy.signatures import arguments_of
from refnn.ops.elementwise import widened
from refnn.ops.products import beyond_policy

__all__ = [
    "average", "bincount", "corrcoef", "cov", "histogram", "histogram_bin_edges", "median",
    "percentile", "ptp", "quantile",
]  # fmt: skip

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def ptp(a: ArrayLike, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Array:
    """Return the greatest element less the least."""
    return jnp.max(a, axis, out, keepdims) - jnp.min(a, axis, out, keepdims)


def average(
    a: ArrayLike,
    axis: Axes | None = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Any:
    """Return the weighted mean, and if `returned` the sum of the weights too.

    The weights have the shape of `a`, or of its `axis`.

    >>> average([1, 2, 4], weights=[2, 1, 1]).item()
    2.0
    """
    x, w = (as_float(a), jnp.ones_like(a)) if weights is None else float_pair(a, weights)
    if w.shape != x.shape:
        axes = () if axis is None else as_axes(axis, x.ndim)
        if axis is None or w.shape != tuple(x.shape[i] for i in axes):
            raise ShapeError(f"The weights {w.type} fit neither {x.type} nor its axis {axis}.")
        w = jnp.moveaxis(jnp.array(w, ndmin=x.ndim), range(-w.ndim, 0), axes)
    w = jnp.broadcast_to(w.astype(widened(x).dtype), x.shape)
    total = w.sum(axis, keepdims=keepdims)
    mean = convert((widened(x) * w).sum(axis, keepdims=keepdims) / total, x.dtype)
    return (mean, convert(total, x.dtype)) if returned else mean


def quantiles(
    a: ArrayLike, q: ArrayLike, axis: Axes | None, method: str, keepdims: bool, skip_nan: bool
) -> Array:
    """What `quantile` and `nanquantile` have in common."""
    if method not in _METHODS:
        raise ValueError(f"The method must be one of {_METHODS}, not {method!r}.")
    x, share = as_float(a), widened(as_float(q))
    axes = axes_or_all(axis, x.ndim)
    moved = jnp.moveaxis(widened(x), axes, range(len(axes)))
    rest = moved.shape[len(axes) :]
    ordered = jnp.sort(moved.reshape(jnp.size(x, axes), *rest), 0)
    if not len(ordered):
        ordered = jnp.full((1, *rest), math.nan, ordered.dtype)
    last = jnp.maximum(jnp.sum(~jnp.isnan(ordered), 0) - 1, 0)
    place = share.reshape(share.size, *[1] * len(rest)).clip(0, 1) * last
    low, high = (
        jnp.take_along_axis(ordered, jnp.minimum(whole(place).astype(int), last), 0)
        for whole in (jnp.floor, jnp.ceil)
    )
    weight = place - jnp.floor(place)
    if method == "linear":
        mixed = jnp.where(low == high, 0, weight)  # or an infinity would be multiplied by 0
        result = low * (1 - mixed) + jnp.where(mixed == 0, 0, high) * mixed
        result = jnp.where(jnp.isfinite(low + high), low * (1 - weight) + high * weight, result)
    elif method == "midpoint":
        result = low / 2 + high / 2
    else:
        result = jnp.where(weight > 0.5 if method == "nearest" else method == "higher", high, low)
    if not skip_nan:
        result = jnp.where(jnp.isnan(ordered[-1]), math.nan, result)
    result = convert(result.reshape(share.shape + rest), x.dtype)
    return jnp.expand_dims(result, [share.ndim + i for i in axes]) if keepdims else result


def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    """Return the value below which lies the share `q` of the elements. The axes of `q` come first.

    Between two elements, `method` is "linear", "lower", "higher", "midpoint" or "nearest".

    >>> quantile([1, 2, 3, 10], [0, 0.5]).tolist()
    [1.0, 2.5]
    """
    refuse_out(out)
    return quantiles(a, q, axis, method, keepdims, skip_nan=False)


@arguments_of(quantile)
def percentile(q: ArrayLike, **given: Any) -> Array:
    """`quantile`, with `q` from 0 to 100."""
    return quantile(q=jnp.divide(q, 100), **given)


def median(
    a: ArrayLike,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """Return the middle element, or the mean of the middle two."""
    return quantile(a, 0.5, axis, out, method="midpoint", keepdims=keepdims)


@beyond_policy
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Return the covariances of the rows of `m` and then `y`, or without `rowvar` their columns.

    `ddof` is 1, or 0 with `bias`. `fweights` say how often each observation was made, and
    `aweights` how much it is trusted.
    """
    tables = [jnp.asarray(x, dtype) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in tables):
        raise ShapeError(f"`cov` takes vectors or matrices, not {tables[-1].type}.")
    x = as_float(jnp.vstack([x if rowvar else x.T for x in tables]))
    ones = jnp.ones(x.shape[1], widened(x).dtype)
    counts, trust = (
        ones if w is None else jnp.asarray(w, ones.dtype) for w in (fweights, aweights)
    )
    weights = counts * trust
    mean, total = average(widened(x), 1, weights, returned=True, keepdims=True)
    freedom = total - (1 - bias if ddof is None else ddof) * (weights @ trust) / total
    centered = x - mean
    return convert(centered * weights @ centered.T / freedom, x.dtype).squeeze()


def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, dtype: DTypeLike | None = None
) -> Array:
    """Return Pearson's correlations: `cov`, divided by the standard deviations."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = jnp.sqrt(jnp.diag(c))
    ratio = c / deviations[:, None] / deviations
    return jnp.where(abs(ratio) > 1, jnp.sign(ratio), ratio)


def bincount(
    x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0, *, length: int | None = None
) -> Array:
    """Count how often each integer from 0 up occurs in a vector, or add up its `weights`.

    A negative one counts as 0. If `x` is traced, `length` must say how many to count, and greater
    ones are left out.

    >>> bincount([0, 2, 2]).tolist()
    [1, 0, 2]
    """
    bins = as_indices(as_number(x))
    w = jnp.ones(bins.shape, int) if weights is None else as_number(weights)
    if bins.ndim != 1 or w.shape != bins.shape:
        raise ShapeError(f"bincount takes a vector, and as many weights: {bins.type}, {w.type}.")
    if length is None:
        length = max(minlength, int(bins.max()) + 1 if bins.size else 0)
    counts: Array = jnp.zeros(length, w.dtype).at[jnp.maximum(bins, 0)].add(w, mode="drop")
    return counts


def histogram_bin_edges(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[ArrayLike] | Array | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """Return `bins` if it is a vector, or else the edges of that many equal bins across `range`.

    By default that is from the least element to the greatest.
    """
    x = as_float(a)
    if jnp.ndim(bins):
        return jnp.asarray(bins, x.dtype)
    low, high = (x.min(), x.max()) if range is None else jnp.asarray(range, x.dtype)
    margin = jnp.where(low == high, 0.5, 0)
    edges: Array = jnp.linspace(
        low - margin, high + margin, int(jnp.asarray(bins)) + 1, dtype=x.dtype
    )
    return edges


def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[ArrayLike] | Array | None = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, Array]:
    """Return the count or the weight in each bin, as floats, and `histogram_bin_edges`.

    A bin includes its lower edge, and the last one both. A `density` integrates to 1.
    """
    x, w = float_pair(a, jnp.ones_like(a) if weights is None else weights)
    edges = histogram_bin_edges(x, bins, range)
    found = jnp.searchsorted(edges, x, "right") - (x == edges[-1])
    counts = bincount(found.ravel(), widened(w).ravel(), length=len(edges))[1:]
    return convert(counts / jnp.diff(edges) / counts.sum() if density else counts, x.dtype), edges
