"""Arithmetic on each element. Operands broadcast against each other, and promote to one dtype."""

import builtins
import operator

import numpy as np

from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, is_float
from refnn.numpy.conversion import ArrayLike, asarray, convert
from refnn.numpy.promotion import (
    as_float,
    as_number,
    constant,
    float_pair,
    pair,
)
from refnn.numpy.shapes import broadcast_to, refuse_out
from refnn.ops.elementwise import scalar, widened


def add(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return `x + y`. For booleans that is *or*."""
    x, y = pair(x, y)
    return ops.bitwise_or(x, y) if x.type.dtype.kind == "b" else ops.add(x, y)


def subtract(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return `x - y`. Two booleans raise TypeError."""
    return ops.subtract(*pair(x, y))


def multiply(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return `x * y`. For booleans that is *and*."""
    x, y = pair(x, y)
    return ops.bitwise_and(x, y) if x.type.dtype.kind == "b" else ops.multiply(x, y)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 / x2`, which is a float even for integers."""
    return ops.divide(*float_pair(x1, x2))


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 // x2`: the quotient, rounded down."""
    return ops.floor_divide(*map(as_number, pair(x1, x2)))


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 % x2`, which has the sign of `x2`."""
    return ops.remainder(*map(as_number, pair(x1, x2)))


def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 ** x2`. Integers to a negative Python int raise TypeError.

    >>> power([1, 2, 3], 2), power(4, -0.5)
    (Array([1, 4, 9], dtype=int32), Array(0.5, dtype=float32, weak_type=True))
    """
    if isinstance(x2, int | np.integer):
        return _static_power(as_number(x1), int(x2))
    x, y = map(as_number, pair(x1, x2))
    if not is_float(x.dtype):
        return _integer_power(x, y)
    if x.type.weak and type(x2) is not float and not asarray(x2).type.weak:
        x = convert(x, x.dtype)  # `0.9 ** step` is not weak, although `0.9 * step` is
    return ops.power(x, y)


def _static_power(x: Array, n: int) -> Array:
    if n < 0 and not is_float(x.dtype):
        raise TypeError(f"Integers have no negative powers, such as {n}. Convert to floats first.")
    if n == 0:
        return broadcast_to(convert(scalar(1, x), *x.type[1:]), x.shape)
    result = base = x if n in (1, 2) else widened(x)
    for bit in f"{builtins.abs(n):b}"[1:]:
        result = ops.multiply(result, result)
        if bit == "1":
            result = ops.multiply(result, base)
    return convert(1 / result if n < 0 else result, *x.type[1:])


def _integer_power(x: Array, n: Array) -> Array:
    """Square and multiply, once for each bit that the exponent may have."""
    result = constant(1, x.dtype)
    for bit in range(8 * n.itemsize):
        result = ops.where((n >> bit & 1) == 1, result * x, result)
        x = x * x
    return result


def negative(x: ArrayLike, /) -> Array:
    """Return `-x`. Booleans raise TypeError."""
    return ops.negative(asarray(x))


def abs(x: ArrayLike, /) -> Array:
    """Return the absolute value. Its derivative at 0 is 1."""
    a = asarray(x)
    return a if a.dtype.kind in "bu" else ops.abs(a)


def sign(x: ArrayLike, /) -> Array:
    """Return -1, 0 or 1 as `x` is negative, zero or positive, and NaN for NaN."""
    return ops.sign(asarray(x))


def square(x: ArrayLike, /) -> Array:
    """Return `x * x`."""
    a = as_number(x)
    return ops.multiply(a, a)


def sqrt(x: ArrayLike, /) -> Array:
    """Return the square root, which is NaN below 0."""
    return ops.sqrt(as_float(x))


def exp(x: ArrayLike, /) -> Array:
    """Return e to the power `x`."""
    return ops.exp(as_float(x))


def expm1(x: ArrayLike, /) -> Array:
    """Return `exp(x) - 1`, accurately even near 0."""
    return ops.expm1(as_float(x))


def log(x: ArrayLike, /) -> Array:
    """Return the natural logarithm, which is -inf at 0 and NaN below."""
    return ops.log(as_float(x))


def log1p(x: ArrayLike, /) -> Array:
    """Return `log(1 + x)`, accurately even near 0."""
    return ops.log1p(as_float(x))


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `log(exp(x1) + exp(x2))`, without overflow."""
    x, y = float_pair(x1, x2)
    dtype, weak = x.dtype, x.type.weak and y.type.weak
    x, y = widened(x), widened(y)
    # Either order gives the same smooth function, so every derivative is right at a tie too.
    ascending = x < y
    high, low = ops.where(ascending, y, x), ops.where(ascending, x, y)
    same_infinity = (x == y) & (abs(x) == np.inf)
    zero = constant(0, x.dtype)  # chosen before subtracting, or a NaN would stop `debug_nans`
    gap = ops.where(same_infinity, zero, low - ops.where(same_infinity, zero, high))
    return convert(high + log1p(exp(gap)), dtype, weak)


def sin(x: ArrayLike, /) -> Array:
    """Return the sine of `x` radians."""
    return ops.sin(as_float(x))


def cos(x: ArrayLike, /) -> Array:
    """Return the cosine of `x` radians."""
    return ops.cos(as_float(x))


def arctan(x: ArrayLike, /) -> Array:
    """Return the angle, from -pi/2 to pi/2, whose tangent is `x`."""
    return arctan2(as_float(x), 1)


def arctan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the angle, from -pi to pi, of the point `x2` to the right and `x1` up."""
    return ops.arctan2(*float_pair(x1, x2))


def tanh(x: ArrayLike, /) -> Array:
    """Return the hyperbolic tangent."""
    return ops.tanh(as_float(x))


def floor(x: ArrayLike, /) -> Array:
    """Round down, keeping the dtype."""
    a = asarray(x)
    return ops.floor(a) if is_float(a.dtype) else a


def ceil(x: ArrayLike, /) -> Array:
    """Round up, keeping the dtype."""
    a = asarray(x)
    return -ops.floor(-a) if is_float(a.dtype) else a


def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """Round to a number of decimal places. A half goes to the even neighbour.

    >>> round([0.5, 1.5, 2.5]), round([1.25], 1)
    (Array([0., 2., 2.], dtype=float32), Array([1.2], dtype=float32))
    """
    refuse_out(out)
    x, decimals = asarray(a), operator.index(decimals)
    if x.dtype == BOOL:
        raise ValueError("Booleans can't be rounded.")
    if not is_float(x.dtype):
        if decimals < 0:
            raise NotImplementedError("To round integers to tens or more, convert them to floats.")
        return x
    if decimals == 0:
        return ops.round(x)
    scale = 10.0**decimals
    return convert(ops.round(widened(x) * scale) / scale, *x.type[1:])


def maximum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return the greater of each pair, or NaN if either is. A tie shares the gradient."""
    return ops.maximum(*pair(x, y))


def minimum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Return the lesser of each pair, or NaN if either is. A tie shares the gradient."""
    return ops.minimum(*pair(x, y))


def clip(arr: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """Return `minimum(maximum(arr, min), max)`. A bound of None is no bound."""
    x = asarray(arr)
    if min is not None:
        x = maximum(x, min)
    return x if max is None else minimum(x, max)
