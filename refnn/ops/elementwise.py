"""Primitives that work on each element alone.

Their arguments broadcast against each other, and must already have one dtype: promotion is the
business of `refnn.numpy`.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.numerics import rounded_once, widen
from refnn.core.array import Array, from_host
from refnn.core.dtypes import BOOL, FLOAT32, ArrayType, DType, accumulator
from refnn.core.errors import ShapeError
from refnn.core.identities import first, stop_gradient
from refnn.core.operation import Flags, Operation, Rule
from refnn.ops.primitive import Primitive
from refnn.ops.rules import (
    ANY,
    BITS,
    FLOAT,
    INTEGER,
    MOVABLE,
    NUMBER,
    broadcast_shapes,
    common_type,
)
from refnn.ops.shapes import align_batched, all_batched, broadcast, unbroadcast


class Elementwise(Primitive):
    """A `Primitive` that works on each element alone, and so needs only its partial derivatives.

    Its arguments broadcast, and must have one dtype, of the `kinds` that NumPy's letters name.
    `reference` gets 16-bit floats as float32, and its result is rounded once.

    Each of `partials` is `rule(d, result, *args, **params)`, for one argument. It returns `d` times
    that partial derivative, and serves both modes. None says that the derivative is zero, and a
    lone None says so of every argument.

    >>> cube = Elementwise("cube", lambda x: x**3, lambda d, y, x: d * 3 * x * x)
    >>> float(refnn.grad(cube)(2.0)), float(refnn.jacfwd(cube)(2.0))
    (12.0, 12.0)
    """

    def __init__(
        self,
        name: str,
        reference: Kernel,
        *partials: Rule | None,
        kinds: str = FLOAT,
        infer: Rule | None = None,
    ) -> None:
        """With `infer`, that gives the result's dtype, and `reference` is used as it is."""

        def result_type(*types: ArrayType, **params: Any) -> ArrayType:
            shape = broadcast_shapes(name, *(t.shape for t in types))
            element = infer(*types, **params) if infer else common_type(name, kinds, *types)
            return ArrayType(shape, element.dtype, element.weak)

        rules = list(enumerate(partials))
        super().__init__(
            name,
            result_type,
            reference if infer else rounded_once(reference),
            vjp=[rule and functools.partial(self._cotangent, rule, i) for i, rule in rules],
            jvp=[rule and functools.partial(self._tangent, rule) for _, rule in rules],
            batch=self._batch,
            differentiable=partials != (None,),
        )
        # The derivatives of arithmetic round once anyway. The others take several steps.
        self._widens = kinds == FLOAT

    def _cotangent(
        self, rule: Rule, i: int, g: Array, y: Array, /, *args: Array, **params: Any
    ) -> Array:
        g = g if rule is _same else self._times(rule, g, y, args, params)
        return unbroadcast(g, args[i].type.shape)

    def _tangent(self, rule: Rule, t: Array, y: Array, /, *args: Array, **params: Any) -> Array:
        t = self._times(rule, t, y, args, params)
        return t if t.shape == y.shape else broadcast(t, shape=y.shape)

    def _times(self, rule: Rule, d: Array, y: Array, args: Sequence[Array], params: Any) -> Array:
        if self._widens and y.type.dtype.itemsize <= 2:
            d, args = widened(d), list(map(widened, args))
            y = self(*args, **params)
        if not isinstance(product := rule(d, y, *args, **params), Array):
            raise TypeError(f"A partial of {self.name} returned {product!r}. Multiply it by `d`.")
        return product

    def _like(self, x: Array, derivative: Array, rule: str) -> Array:
        # The one rounding, after all terms have been added.
        return super()._like(x, to_dtype(derivative, x.type.dtype), rule)

    def _batch(self, mapped: Flags, /, *args: Array, **params: Any) -> Array:
        return self(*align_batched(args, mapped), **params)


def _comparison(name: str) -> Elementwise:
    kinds = MOVABLE if name in ("equal", "not_equal") else ANY
    return Elementwise(
        name,
        lambda x, y: getattr(np, name)(widen(x), widen(y)),
        None,
        infer=lambda *xs: ArrayType(common_type(name, kinds, *xs).shape, BOOL),
    )


def _where_type(condition: ArrayType, x: ArrayType, y: ArrayType) -> ArrayType:
    common_type("where's condition", "b", condition)
    return common_type("where", MOVABLE, x, y)


def _cast_type(x: ArrayType, dtype: DType) -> ArrayType:
    if "k" in (x.dtype.kind, dtype.kind):
        raise TypeError(
            f"Can't convert {x} to {dtype}: typed keys and numbers don't mix. Use "
            "`random.key_data` or `random.wrap_key_data`."
        )
    return ArrayType((), dtype)


def _bitcast_type(x: ArrayType, dtype: DType) -> ArrayType:
    if x.dtype.itemsize != dtype.itemsize or BOOL in (x.dtype, dtype):
        raise ShapeError(f"bitcast needs numbers of one width, not {x.dtype} and {dtype}.")
    return _cast_type(x, dtype)


def scalar(value: float, like: Array) -> Array:
    """Return a 0-d constant with the dtype of `like`."""
    return from_host(value, like.dtype)


def zeros(type: ArrayType) -> Array:
    return broadcast(from_host(0, type.dtype, type.weak), shape=type.shape)


def to_dtype(x: Array, dtype: DType) -> Array:
    return x if x.type.dtype == dtype else cast(x, dtype=dtype)


def widened(x: Array) -> Array:
    """Return 16-bit floats as float32, so that a formula of several steps rounds only once."""
    return x if x.type.dtype is FLOAT32 else to_dtype(x, accumulator(x.dtype))


def binade(x: Array, limits: "np.finfo[np.floating]") -> Array:
    """Round magnitudes down to powers of two, by their bits, and keep their reciprocals normal."""
    word = np.dtype(f"u{x.itemsize}")
    exponent = bitcast(x, dtype=word) & (2**limits.bits - 2**limits.nmant)
    return minimum(bitcast(exponent, dtype=x.dtype), scalar(1 / float(limits.tiny), x))


def only_where(condition: Array, x: Array) -> Array:
    """Return `x` where the condition holds and 0 elsewhere, even if `x` is infinite there."""
    return where(condition, x, scalar(0, x))


def _share(d: Array, result: Array, mine: Array, other: Array) -> Array:
    """The partial of `maximum` or `minimum`. A tie gives each argument half."""
    return only_where(mine == result, where(other == result, d / 2, d))


def _power_base(d: Array, result: Array, x: Array, y: Array) -> Array:
    # The derivative of x**0 is 0 even at x = 0, where the formula would give 0 * inf.
    return d * y * power(x, where((x == 0) & (y == 0), y, y - 1))


def _power_exponent(d: Array, result: Array, x: Array, y: Array) -> Array:
    return d * result * log(where(x == 0, scalar(1, x), x))


def _over_squares(top: Array, x: Array, y: Array) -> Array:
    """Return `top / (x**2 + y**2)`, in units in which the squares can't overflow or vanish."""
    unit = stop_gradient(maximum(abs(x), abs(y)))
    unit = where(unit == math.inf, scalar(1, unit), unit)
    x, y = x / unit, y / unit
    return top / unit / (x * x + y * y) / unit


def _cast(x: Buffer, dtype: DType) -> Buffer:
    x = widen(x)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    # C leaves this undefined out of range. Here it saturates, and NaN becomes 0.
    limits = np.iinfo(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max + 1)
    whole = np.where(low | high | np.isnan(x), 0, x).astype(dtype)
    return np.where(low, dtype.type(limits.min), np.where(high, dtype.type(limits.max), whole))


def _sigmoid(x: Buffer) -> Buffer:
    small = np.exp(-np.abs(x))  # can't overflow, whichever the sign of x
    return np.where(x < 0, small, 1) / (1 + small)


def normal_density(x: Array) -> Array:
    return exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _special(name: str) -> Kernel:
    """A function of SciPy's, which is slow to import."""
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


def _same(d: Array, *_: object, **__: object) -> Array:
    return d


def _negated(d: Array, *_: object) -> Array:
    return -d


cast = Elementwise("cast", _cast, _same, kinds=ANY, infer=_cast_type)
bitcast = Elementwise("bitcast", lambda x, dtype: x.view(dtype), None, infer=_bitcast_type)
where: Elementwise = Elementwise(
    "where",
    np.where,
    None,
    lambda d, z, condition, x, y: only_where(condition, d),
    lambda d, z, condition, x, y: where(condition, scalar(0, d), d),
    kinds=ANY,
    infer=_where_type,
)

negative = Elementwise("negative", np.negative, _negated, kinds=NUMBER)
add = Elementwise("add", np.add, _same, _same, kinds=NUMBER)
subtract = Elementwise("subtract", np.subtract, _same, _negated, kinds=NUMBER)
multiply = Elementwise(
    "multiply", np.multiply, lambda d, z, x, y: d * y, lambda d, z, x, y: d * x, kinds=NUMBER
)
divide = Elementwise("divide", np.divide, lambda d, z, x, y: d / y, lambda d, z, x, y: -(d * z) / y)
floor_divide = Elementwise("floor_divide", np.floor_divide, None, kinds=NUMBER)
remainder = Elementwise(
    "remainder", np.remainder, _same, lambda d, z, x, y: -d * (x // y), kinds=NUMBER
)
power = Elementwise("power", np.power, _power_base, _power_exponent)
maximum = Elementwise(
    "maximum", np.maximum, _share, lambda d, z, x, y: _share(d, z, y, x), kinds=ANY
)
minimum = Elementwise(
    "minimum", np.minimum, _share, lambda d, z, x, y: _share(d, z, y, x), kinds=ANY
)

abs = Elementwise("abs", np.abs, lambda d, y, x: where(x >= 0, d, -d), kinds=NUMBER)
sign = Elementwise("sign", np.sign, None, kinds=NUMBER)
floor = Elementwise("floor", np.floor, None)
round = Elementwise("round", np.rint, None)
nextafter = Elementwise(
    "nextafter", np.nextafter, None, infer=functools.partial(common_type, "nextafter", FLOAT)
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0

sqrt = Elementwise("sqrt", np.sqrt, lambda d, y, x: d / (2 * y))
rsqrt = Elementwise("rsqrt", lambda x: 1 / np.sqrt(x), lambda d, y, x: d * (-0.5 * y / x))
exp = Elementwise("exp", np.exp, lambda d, y, x: d * y)
expm1 = Elementwise("expm1", np.expm1, lambda d, y, x: d * exp(x))
log = Elementwise("log", np.log, lambda d, y, x: d / x)
log1p = Elementwise("log1p", np.log1p, lambda d, y, x: d / (1 + x))
sin = Elementwise("sin", np.sin, lambda d, y, x: d * cos(x))
cos: Elementwise = Elementwise("cos", np.cos, lambda d, y, x: -d * sin(x))
tanh = Elementwise("tanh", np.tanh, lambda d, y, x: d * (1 - y * y))
sigmoid = Elementwise("sigmoid", _sigmoid, lambda d, y, x: d * (y * (1 - y)))
erf = Elementwise("erf", _special("erf"), lambda d, y, x: d * _ERF_SLOPE * exp(-x * x))
erfinv = Elementwise("erfinv", _special("erfinv"), lambda d, y, x: d / _ERF_SLOPE * exp(y * y))
ndtr = Elementwise("ndtr", _special("ndtr"), lambda d, y, x: d * normal_density(x))
arctan2 = Elementwise(
    "arctan2",
    np.arctan2,
    lambda d, z, y, x: d * _over_squares(x, x, y),
    lambda d, z, y, x: -d * _over_squares(y, x, y),
)

equal = _comparison("equal")
not_equal = _comparison("not_equal")
less = _comparison("less")
less_equal = _comparison("less_equal")

invert = Elementwise("invert", np.invert, kinds=BITS)
bitwise_and = Elementwise("bitwise_and", np.bitwise_and, kinds=BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, kinds=BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, kinds=BITS)
left_shift = Elementwise("left_shift", np.left_shift, kinds=INTEGER)
right_shift = Elementwise("right_shift", np.right_shift, kinds=INTEGER)

# What an assignment stores: the new value, whose derivative is that of the old one.
overwrite: Operation = Operation(
    "overwrite",
    lambda old, new: old,
    vjp=first,
    jvp=first,
    batch=lambda mapped, *args: overwrite(*all_batched(args, mapped)),
    definition=lambda old, new: stop_gradient(new),
)
