"""The elementary functions that aren't primitives, as formulas that neither cancel nor overflow.

Where a formula has two branches, the one that isn't taken gets a harmless argument, or its NaN
would reach the gradient.
"""

import math

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.identities import stop_gradient
from refnn.numpy.formulas import formula

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctanh", "cbrt", "cosh", "deg2rad", "exp2",
    "float_power", "hypot", "log2", "log10", "logaddexp2", "rad2deg", "reciprocal", "sinc", "sinh",
    "tan",
]  # fmt: skip

_LN2 = math.log(2)
_HUGE = 2.0**28  # its square absorbs 1 in every float dtype


@formula
def tan(x: Array, /) -> Array:
    """Return the tangent of `x` radians."""
    return jnp.sin(x) / jnp.cos(x)


@formula
def arcsin(x: Array, /) -> Array:
    """Return the angle, from -pi/2 to pi/2, whose sine is `x`."""
    return jnp.arctan2(x, jnp.sqrt(1 - x) * jnp.sqrt(1 + x))


@formula
def arccos(x: Array, /) -> Array:
    """Return the angle, from 0 to pi, whose cosine is `x`."""
    return jnp.arctan2(jnp.sqrt(1 - x) * jnp.sqrt(1 + x), x)


@formula
def sinh(x: Array, /) -> Array:
    """Return the hyperbolic sine."""
    half = x / 2  # exp(x) overflows before the result does
    return (jnp.expm1(half) - jnp.expm1(-half)) * ((jnp.exp(half) + jnp.exp(-half)) / 2)


@formula
def cosh(x: Array, /) -> Array:
    """Return the hyperbolic cosine."""
    half = sinh(x / 2)
    return 1 + 2 * half * half


@formula
def arcsinh(x: Array, /) -> Array:
    """Return the number whose hyperbolic sine is `x`."""
    size = jnp.copysign(x, 1)  # unlike `abs`, it has the slope -1 at -0.0
    huge = size > _HUGE
    a = jnp.where(huge, 1, size)
    near = jnp.log1p(a + a * a / (1 + jnp.sqrt(1 + a * a)))
    return jnp.copysign(jnp.where(huge, jnp.log(jnp.where(huge, size, 1)) + _LN2, near), x)


@formula
def arccosh(x: Array, /) -> Array:
    """Return the number, not negative, whose hyperbolic cosine is `x`. It is NaN below 1."""
    huge = x > _HUGE
    t = jnp.where(huge, 2, x) - 1
    return jnp.where(huge, jnp.log(x) + _LN2, jnp.log1p(t + jnp.sqrt(t) * jnp.sqrt(t + 2)))


@formula
def arctanh(x: Array, /) -> Array:
    """Return the number whose hyperbolic tangent is `x`."""
    return (jnp.log1p(x) - jnp.log1p(-x)) / 2


@formula
def exp2(x: Array, /) -> Array:
    """Return 2 to the power `x`."""
    return jnp.power(2.0, x)


def _logarithm(x: Array, base: float) -> Array:
    y = jnp.log(x) / math.log(base)
    whole = jnp.round(y)
    exact = (jnp.power(base, whole) == x) & jnp.isfinite(y)
    return y + stop_gradient(jnp.where(exact, whole, 0) - jnp.where(exact, y, 0))


@formula
def log2(x: Array, /) -> Array:
    """Return the logarithm to the base 2, which is exact at the powers of 2.

    >>> log2(2**29).item()
    29.0
    """
    return _logarithm(x, 2.0)


@formula
def log10(x: Array, /) -> Array:
    """Return the logarithm to the base 10, which is exact at the powers of 10."""
    return _logarithm(x, 10.0)


@formula
def logaddexp2(x1: Array, x2: Array, /) -> Array:
    """Return `log2(2**x1 + 2**x2)`, without overflow."""
    return jnp.logaddexp(x1 * _LN2, x2 * _LN2) / _LN2


@formula
def cbrt(x: Array, /) -> Array:
    """Return the cube root, which has the sign of `x`."""
    root = jnp.copysign(x, 1) ** (1 / 3)
    # A third is inexact, which shows far from 1. One of Newton's steps mends that.
    usual = (root > 0) & (root < math.inf)
    a, y = (stop_gradient(jnp.where(usual, value, 1)) for value in (abs(x), root))
    return jnp.copysign(root + (a / (y * y) - y) / 3, x)


@formula
def hypot(x1: Array, x2: Array, /) -> Array:
    """Return `sqrt(x1**2 + x2**2)`, without overflow. Its gradient at the origin is 0."""
    unit = stop_gradient(jnp.maximum(abs(x1), abs(x2)))
    infinite = jnp.isinf(x1) | jnp.isinf(x2)
    edge = infinite | (unit == 0)
    a, b, unit = (jnp.where(edge, 1, value) for value in (x1, x2, unit))
    length = unit * jnp.sqrt(jnp.square(a / unit) + jnp.square(b / unit))
    return jnp.where(infinite, math.inf, jnp.where(edge, 0, length))


@formula
def sinc(x: Array, /) -> Array:
    """Return `sin(pi x) / (pi x)`, which is 1 at 0."""
    small = abs(x) < 0.02  # where the quotient's derivatives cancel
    t, s = math.pi * jnp.where(small, 1, x), jnp.square(math.pi * jnp.where(small, x, 0))
    return jnp.where(small, 1 - s / 6 * (1 - s / 20 * (1 - s / 42 * (1 - s / 72))), jnp.sin(t) / t)


@formula
def deg2rad(x: Array, /) -> Array:
    """Convert degrees to radians."""
    return x * (math.pi / 180)


@formula
def rad2deg(x: Array, /) -> Array:
    """Convert radians to degrees."""
    return x * (180 / math.pi)


@formula
def reciprocal(x: Array, /) -> Array:
    """Return `1 / x`, which is a float even for integers."""
    return 1 / x


@formula
def float_power(x: Array, y: Array, /) -> Array:
    """Return `x ** y`, which is a float even for integers."""
    return x**y
