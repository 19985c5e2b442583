"""Functions given by samples or by coefficients. A polynomial's start with the highest power's."""

import math
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.numpy.conversion import convert
from refnn.numpy.promotion import as_float, as_number, float_dtype, float_pair, pair, promoted
from refnn.numpy.shapes import Axes, axes_or_all
from refnn.ops.elementwise import to_dtype, widened

__all__ = [
    "ediff1d", "gradient", "interp", "polyadd", "polyder", "polyfit", "polymul", "polysub",
    "polyval", "trapezoid", "unwrap", "vander",
]  # fmt: skip


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | str | None = None,
    right: ArrayLike | str | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """Return the heights at `x` of the straight lines through the points `xp`, ascending, and `fp`.

    Beyond the ends they are `left` and `right`: by default the end's own, or with "extrapolate" the
    last line's. With a `period`, the places lie on a circle, and may be in any order.

    >>> interp([0.5, 9], [0, 1, 2], [0, 10, 30]).tolist()
    [5.0, 30.0]
    """
    operands = promoted(x, xp, fp, floating=True)
    at, places, heights = map(widened, operands)
    if places.ndim != 1 or places.shape != heights.shape or not places.size:
        raise ShapeError(f"Expected two vectors of one length, not {places.type}, {heights.type}.")
    if period is not None:
        turn, left, right = jnp.abs(period), None, None
        order = jnp.argsort(places % turn)
        at, places, heights = at % turn, places[order] % turn, heights[order]
        places = jnp.concatenate([places[-1:] - turn, places, places[:1] + turn])
        heights = jnp.concatenate([heights[-1:], heights, heights[:1]])
    after = jnp.searchsorted(places, at, "right").clip(1, len(places) - 1)
    width, rise = places[after] - places[after - 1], heights[after] - heights[after - 1]
    share = jnp.where(width == 0, 1, (at - places[after - 1]) / jnp.where(width == 0, 1, width))
    result = heights[after - 1] + share * rise
    for end, beyond, given in ((0, at < places[0], left), (-1, at > places[-1], right)):
        if not isinstance(given, str):
            result = jnp.where(beyond, heights[end] if given is None else given, result)
        elif given != "extrapolate":
            raise ValueError(f'Beyond an end there is a number or "extrapolate", not {given!r}.')
    return convert(result, operands[0].dtype)


def _steps(places: ArrayLike) -> Array:
    """Return the differences along the last axis, as floats. Those of integers don't wrap."""
    x = as_number(places)
    if is_float(x.dtype):
        return jnp.diff(x)
    steps = jnp.diff(to_dtype(x, np.dtype(np.int64)))
    return convert(steps, float_dtype(x.dtype), weak=True)


def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: Axes | None = None, edge_order: int | None = None
) -> Any:
    """Return the slope along each of `axis` by central differences, and one-sided ones at the ends.

    `varargs` are the spacing, or the coordinates, of the samples: for all axes, or for each.
    Several axes give a list.
    """
    x = as_float(f)
    axes = axes_or_all(axis, x.ndim)
    spacings = (varargs or (1,)) * len(axes) if len(varargs) < 2 else varargs
    if edge_order not in (None, 1):
        raise NotImplementedError("The differences at the ends are of the first order only.")
    if len(spacings) != len(axes) or any(x.shape[i] < 2 for i in axes):
        raise ShapeError(f"Each axis of {x.type} in {axes} needs two samples, and one spacing.")
    found = []
    for along, spacing in zip(axes, spacings):
        rises = jnp.diff(jnp.moveaxis(widened(x), along, -1))
        steps = jnp.broadcast_to(_steps(spacing) if jnp.ndim(spacing) else spacing, rises.shape)
        slopes, before, after = rises / steps, steps[..., :-1], steps[..., 1:]
        inner = (slopes[..., :-1] * after + slopes[..., 1:] * before) / (before + after)
        whole = jnp.concatenate([slopes[..., :1], inner, slopes[..., -1:]], -1)
        found.append(convert(jnp.moveaxis(whole, -1, along), x.dtype))
    return found[0] if len(found) == 1 else found


def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """Integrate along `axis` the straight lines through samples at `x`, or `dx` apart."""
    heights = jnp.moveaxis(as_float(y), axis, -1)
    if x is not None:
        dx = _steps(x if jnp.ndim(x) == 1 else jnp.moveaxis(x, axis, -1))
    elif jnp.ndim(dx):
        dx = jnp.moveaxis(jnp.array(dx, ndmin=heights.ndim), axis, -1)
    return ((heights[..., 1:] / 2 + heights[..., :-1] / 2) * dx).sum(-1)


def ediff1d(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Array:
    """Return the differences of the flattened array, between `to_begin` and `to_end`."""
    steps = jnp.diff(jnp.ravel(ary))
    parts = [part for part in (to_begin, steps, to_end) if part is not None]
    return jnp.concatenate(parts, None, steps.dtype)


def unwrap(
    p: ArrayLike, discont: ArrayLike | None = None, axis: int = -1, period: ArrayLike = 2 * math.pi
) -> Array:
    """Add whole periods, so that no step along `axis` exceeds `discont`, or half a period."""
    x = jnp.moveaxis(as_float(p), axis, -1)
    steps, half = jnp.diff(x, prepend=x[..., :1]), jnp.divide(period, 2)
    turns = jnp.sign(steps) * jnp.ceil((abs(steps) - half) / period)
    turns = jnp.where(abs(steps) < (half if discont is None else discont), 0, turns)
    return jnp.moveaxis(x - turns.cumsum(-1) * period, -1, axis)


def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """Return the polynomial's value at `x`, by Horner's rule.

    >>> polyval([1, 0, -2], 3).item()
    7
    """
    coefficients, at = promoted(p, x)
    result = widened(jnp.zeros(jnp.broadcast_shapes(coefficients.shape[1:], at.shape), at.dtype))
    for coefficient in coefficients:
        result = result * at + coefficient
    return convert(result, at.dtype)


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Add two polynomials."""
    x, y = sorted([jnp.asarray(a1), jnp.asarray(a2)], key=len)
    return y + jnp.pad(x, [(len(y) - len(x), 0)] + [(0, 0)] * (x.ndim - 1))


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Subtract the second polynomial from the first."""
    x, y = pair(a1, a2)
    return polyadd(x, -y)


def polymul(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Multiply two polynomials, as floats."""
    return jnp.convolve(a1, a2)


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """Differentiate a polynomial `m` times, as floats."""
    if m < 0:
        raise ValueError(f"The order of a derivative can't be negative, but it is {m}.")
    x = as_float(p)
    for _ in range(m):
        x = x[:-1] * jnp.arange(len(x) - 1, 0, -1)
    return x


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """Return the first `N` powers of a vector as columns, by default the highest first."""
    a = jnp.asarray(x)
    if a.ndim != 1:
        raise ShapeError(f"`vander` takes a vector, not {a.type}.")
    powers = jnp.arange(len(a) if N is None else N, dtype=a.dtype)
    return a[:, None] ** (powers if increasing else powers[::-1])


def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, *, w: ArrayLike | None = None
) -> Array:
    """Return the polynomial of degree `deg` whose errors, times `w`, have the least sum of squares.

    `y` may have a column for each of several fits. `rcond` is that of `linalg.lstsq`.
    """
    at, heights = float_pair(x, y)
    weights = jnp.ones_like(at) if w is None else jnp.asarray(w, at.dtype)
    powers = vander(at, deg + 1) * weights[:, None]
    sizes = jnp.linalg.norm(powers, axis=0)  # columns of one size are better conditioned
    return (jnp.linalg.lstsq(powers / sizes, (heights.T * weights).T, rcond)[0].T / sizes).T
