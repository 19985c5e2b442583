"""Primitives that work on each element alone.

Their arguments broadcast against each other, and must already have one dtype: promotion is the
business of `refnn.numpy`. A derivative rule is `lambda g, result, *args`, one for each argument.
"""

import math
from collections.abc import Sequence
from typing import Any

from refnn.core.array import Array, from_host
from refnn.core.dtypes import BOOL, ArrayType, DType, accumulator
from refnn.core.errors import ShapeError
from refnn.core.operation import Primitive, Rule, each
from refnn.ops.rules import ANY, BITS, FLOAT, INTEGER, NUMBER, broadcast_shapes, common_type
from refnn.ops.shapes import align_rows, unbroadcast


def elementwise(name: str, kinds: str, *vjps: Rule | None, infer: Rule | None = None) -> Primitive:
    """Make a primitive for dtypes of these `kinds`. With no `vjps` its derivative is zero."""

    def result_type(*types: ArrayType, **params: Any) -> ArrayType:
        shape = broadcast_shapes(name, *(t.shape for t in types))
        element: ArrayType = infer(*types, **params) if infer else common_type(name, kinds, *types)
        return element.with_shape(shape)

    def batch(mapped: Sequence[bool], *args: Array, **params: Any) -> Array:
        return primitive(*align_rows(args, mapped), **params)

    def summed(rule: Rule, i: int) -> Rule:
        return lambda g, y, *args, **params: unbroadcast(rule(g, y, *args, **params), args[i].shape)

    vjp = each(*[rule and summed(rule, i) for i, rule in enumerate(vjps)]) if vjps else None
    primitive = Primitive(name, result_type, vjp, batch)
    return primitive


def _comparison(name: str) -> Primitive:
    return elementwise(name, ANY, infer=lambda *xs: ArrayType(common_type(name, ANY, *xs)[0], BOOL))


def _where_type(condition: ArrayType, x: ArrayType, y: ArrayType) -> ArrayType:
    common_type("where's condition", "b", condition)
    return common_type("where", ANY, x, y)


def _bitcast_type(x: ArrayType, dtype: DType) -> ArrayType:
    if x.dtype.itemsize != dtype.itemsize or BOOL in (x.dtype, dtype):
        raise ShapeError(f"bitcast needs numbers of one width, not {x.dtype} and {dtype}.")
    return ArrayType((), dtype)


def scalar(value: float, like: Array) -> Array:
    """Return a 0-d constant with the dtype of `like`."""
    return from_host(value, like.dtype)


def to_dtype(x: Array, dtype: DType) -> Array:
    return x if x.type.dtype == dtype else cast(x, dtype=dtype)


def widened(x: Array) -> Array:
    """Return 16-bit floats as float32, so that a formula of several steps rounds only once."""
    return to_dtype(x, accumulator(x.dtype))


def only_where(condition: Array, x: Array) -> Array:
    """Return `x` where the condition holds and 0 elsewhere, even if `x` is infinite there."""
    return where(condition, x, scalar(0, x))


def _share(g: Array, result: Array, mine: Array, other: Array) -> Array:
    """The cotangent of one argument of `maximum` or `minimum`. A tie gives each of them half."""
    return only_where(mine == result, where(other == result, g / 2, g))


def _power_base(g: Array, result: Array, x: Array, y: Array) -> Array:
    # The derivative of x**0 is 0 even at x = 0, where the formula would give 0 * inf.
    return g * y * power(x, where((x == 0) & (y == 0), y, y - 1))


def _power_exponent(g: Array, result: Array, x: Array, y: Array) -> Array:
    return g * result * log(where(x == 0, scalar(1, x), x))


cast: Primitive = elementwise(
    "cast",
    ANY,
    lambda g, y, x, dtype: cast(g, dtype=x.dtype),
    infer=lambda x, dtype: ArrayType((), dtype),
)
bitcast = elementwise("bitcast", NUMBER, infer=_bitcast_type)
where: Primitive = elementwise(
    "where",
    ANY,
    None,
    lambda g, z, condition, x, y: only_where(condition, g),
    lambda g, z, condition, x, y: where(condition, scalar(0, g), g),
    infer=_where_type,
)

negative = elementwise("negative", NUMBER, lambda g, y, x: -g)
add = elementwise("add", NUMBER, lambda g, z, x, y: g, lambda g, z, x, y: g)
subtract = elementwise("subtract", NUMBER, lambda g, z, x, y: g, lambda g, z, x, y: -g)
multiply = elementwise("multiply", NUMBER, lambda g, z, x, y: g * y, lambda g, z, x, y: g * x)
divide = elementwise("divide", FLOAT, lambda g, z, x, y: g / y, lambda g, z, x, y: -(g * z) / y)
floor_divide = elementwise("floor_divide", NUMBER)
remainder = elementwise("remainder", NUMBER, lambda g, z, x, y: g, lambda g, z, x, y: -g * (x // y))
power = elementwise("power", FLOAT, _power_base, _power_exponent)
maximum = elementwise("maximum", ANY, _share, lambda g, z, x, y: _share(g, z, y, x))
minimum = elementwise("minimum", ANY, _share, lambda g, z, x, y: _share(g, z, y, x))

abs = elementwise("abs", NUMBER, lambda g, y, x: where(x >= 0, g, -g))
sign = elementwise("sign", NUMBER)
floor = elementwise("floor", FLOAT)
round = elementwise("round", FLOAT)
nextafter = elementwise("nextafter", FLOAT)

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0

sqrt = elementwise("sqrt", FLOAT, lambda g, y, x: g / (2 * y))
rsqrt = elementwise("rsqrt", FLOAT, lambda g, y, x: g * (-0.5 * y / x))
exp = elementwise("exp", FLOAT, lambda g, y, x: g * y)
expm1 = elementwise("expm1", FLOAT, lambda g, y, x: g * exp(x))
log = elementwise("log", FLOAT, lambda g, y, x: g / x)
log1p = elementwise("log1p", FLOAT, lambda g, y, x: g / (1 + x))
sin = elementwise("sin", FLOAT, lambda g, y, x: g * cos(x))
cos: Primitive = elementwise("cos", FLOAT, lambda g, y, x: -g * sin(x))
tanh = elementwise("tanh", FLOAT, lambda g, y, x: g * (1 - y * y))
sigmoid = elementwise("sigmoid", FLOAT, lambda g, y, x: g * (y * (1 - y)))
erf = elementwise("erf", FLOAT, lambda g, y, x: g * _ERF_SLOPE * exp(-x * x))
erfinv = elementwise("erfinv", FLOAT, lambda g, y, x: g / _ERF_SLOPE * exp(y * y))
arctan2 = elementwise(
    "arctan2",
    FLOAT,
    lambda g, z, y, x: g * x / (x * x + y * y),
    lambda g, z, y, x: -g * y / (x * x + y * y),
)

equal = _comparison("equal")
not_equal = _comparison("not_equal")
less = _comparison("less")
less_equal = _comparison("less_equal")

invert = elementwise("invert", BITS)
bitwise_and = elementwise("bitwise_and", BITS)
bitwise_or = elementwise("bitwise_or", BITS)
bitwise_xor = elementwise("bitwise_xor", BITS)
left_shift = elementwise("left_shift", INTEGER)
right_shift = elementwise("right_shift", INTEGER)
