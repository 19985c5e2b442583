"""JAX's low-level names for functions of each element. Operands broadcast, but don't promote.

They must have one dtype, which a Python number adopts, or it is a TypeError. So is an integer
where only floats have a meaning.
"""

import enum
import operator
from collections.abc import Callable, Sequence

import numpy as np

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import convert
from refnn.numpy.promotion import promoted
from refnn.numpy.signatures import declared
from refnn.ops import special
from refnn.ops.rules import ANY, BITS, FLOAT, INTEGER, NUMBER, common_type

__all__ = [
    "RoundingMethod", "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh",
    "bessel_i0e", "bessel_i1e", "betainc", "bitcast_convert_type", "bitwise_and", "bitwise_not",
    "bitwise_or", "bitwise_xor", "cbrt", "ceil", "clamp", "convert_element_type", "cos", "cosh",
    "digamma", "div", "eq", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt",
    "igamma", "igamma_grad_a", "igammac", "integer_pow", "is_finite", "le", "lgamma", "log",
    "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "nextafter", "polygamma",
    "population_count", "pow", "reciprocal", "rem", "round", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh", "zeta",
]  # fmt: skip


def _operands(name: str, kinds: str, args: Sequence[ArrayLike]) -> Sequence[Array]:
    firm = [x.type for x in map(jnp.asarray, args) if not x.weak_type]
    arrays = promoted(*args)
    common_type(name, kinds, *firm, arrays[0].type)
    return arrays


def _strict(header: str, kinds: str, op: Callable[..., Array], doc: str) -> Callable[..., Array]:
    name = header.partition("(")[0]
    return declared(header, doc, lambda *args: op(*_operands(name, kinds, args)))


def _viewed(kind: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """Apply `function` to the same bits as signed or as unsigned integers."""
    return lambda x, *others: convert(
        function(*[convert(a, np.dtype(f"{kind}{x.itemsize}")) for a in (x, *others)]), *x.type[1:]
    )


def _div(x: Array, y: Array) -> Array:
    return x / y if is_float(x.dtype) else (x - jnp.fmod(x, y)) // y


def _clamp(low: Array, x: Array, high: Array) -> Array:
    inside = (low < x) & (x < high)
    return jnp.clip(jnp.where(inside, x, stop_gradient(x)), low, high)


add = _strict("add(x, y)", NUMBER, jnp.add, "`x + y`.")
sub = _strict("sub(x, y)", NUMBER, jnp.subtract, "`x - y`.")
mul = _strict("mul(x, y)", NUMBER, jnp.multiply, "`x * y`.")
div = _strict("div(x, y)", NUMBER, _div, "`x / y`. For integers it rounds toward zero.")
rem = _strict("rem(x, y)", NUMBER, jnp.fmod, "The remainder of `div`, which has the sign of `x`.")
neg = _strict("neg(x)", NUMBER, jnp.negative, "`-x`.")
abs = _strict("abs(x)", NUMBER, jnp.abs, "The absolute value.")
sign = _strict("sign(x)", NUMBER, jnp.sign, "-1, 0 or 1.")
square = _strict("square(x)", NUMBER, jnp.square, "`x * x`.")
max = _strict("max(x, y)", ANY, jnp.maximum, "The greater of each pair, or NaN if either is.")
min = _strict("min(x, y)", ANY, jnp.minimum, "The lesser of each pair, or NaN if either is.")
clamp = _strict(
    "clamp(min, x, max)", ANY, _clamp, "`x` within the bounds. At one, `x` has no gradient."
)
floor = _strict("floor(x)", FLOAT, jnp.floor, "Round down.")
ceil = _strict("ceil(x)", FLOAT, jnp.ceil, "Round up.")
nextafter = _strict(
    "nextafter(x1, x2)", FLOAT, jnp.nextafter, "The float next to `x1`, toward `x2`."
)
is_finite = _strict("is_finite(x)", FLOAT, jnp.isfinite, "Whether it is neither infinite nor NaN.")
reciprocal = _strict("reciprocal(x)", FLOAT, jnp.reciprocal, "`1 / x`.")
sqrt = _strict("sqrt(x)", FLOAT, jnp.sqrt, "The square root.")
cbrt = _strict("cbrt(x)", FLOAT, jnp.cbrt, "The cube root.")
exp = _strict("exp(x)", FLOAT, jnp.exp, "e to the power `x`.")
exp2 = _strict("exp2(x)", FLOAT, jnp.exp2, "2 to the power `x`.")
expm1 = _strict("expm1(x)", FLOAT, jnp.expm1, "`exp(x) - 1`.")
log = _strict("log(x)", FLOAT, jnp.log, "The natural logarithm.")
log1p = _strict("log1p(x)", FLOAT, jnp.log1p, "`log(1 + x)`.")
logistic = _strict("logistic(x)", FLOAT, ops.sigmoid, "`1 / (1 + exp(-x))`.")
sin = _strict("sin(x)", FLOAT, jnp.sin, "The sine.")
cos = _strict("cos(x)", FLOAT, jnp.cos, "The cosine.")
tan = _strict("tan(x)", FLOAT, jnp.tan, "The tangent.")
asin = _strict("asin(x)", FLOAT, jnp.arcsin, "The inverse of `sin`.")
acos = _strict("acos(x)", FLOAT, jnp.arccos, "The inverse of `cos`.")
atan = _strict("atan(x)", FLOAT, jnp.arctan, "The inverse of `tan`.")
atan2 = _strict("atan2(x, y)", FLOAT, jnp.arctan2, "The angle of the point `x` up and `y` right.")
sinh = _strict("sinh(x)", FLOAT, jnp.sinh, "The hyperbolic sine.")
cosh = _strict("cosh(x)", FLOAT, jnp.cosh, "The hyperbolic cosine.")
tanh = _strict("tanh(x)", FLOAT, jnp.tanh, "The hyperbolic tangent.")
asinh = _strict("asinh(x)", FLOAT, jnp.arcsinh, "The inverse of `sinh`.")
acosh = _strict("acosh(x)", FLOAT, jnp.arccosh, "The inverse of `cosh`.")
atanh = _strict("atanh(x)", FLOAT, jnp.arctanh, "The inverse of `tanh`.")
erfc = _strict("erfc(x)", FLOAT, special.erfc, "`1 - erf(x)`.")
erf_inv = _strict("erf_inv(x)", FLOAT, ops.erfinv, "The inverse of `erf`.")
lgamma = _strict("lgamma(x)", FLOAT, special.gammaln, "`refnn.scipy.special.gammaln`.")
digamma = _strict("digamma(x)", FLOAT, special.digamma, "The derivative of `lgamma`.")
polygamma = _strict("polygamma(m, x)", FLOAT, special.polygamma, "`refnn.scipy.special.polygamma`.")
igamma = _strict("igamma(a, x)", FLOAT, special.gammainc, "`refnn.scipy.special.gammainc`.")
igammac = _strict("igammac(a, x)", FLOAT, special.gammaincc, "`refnn.scipy.special.gammaincc`.")
igamma_grad_a = _strict(
    "igamma_grad_a(a, x)", FLOAT, special.gammainc_slope, "The derivative of `igamma(a, x)` in `a`."
)
betainc = _strict("betainc(a, b, x)", FLOAT, special.betainc, "`refnn.scipy.special.betainc`.")
zeta = _strict("zeta(x, q)", FLOAT, special.zeta, "`refnn.scipy.special.zeta`.")
bessel_i0e = _strict("bessel_i0e(x)", FLOAT, special.i0e, "`refnn.scipy.special.i0e`.")
bessel_i1e = _strict("bessel_i1e(x)", FLOAT, special.i1e, "`refnn.scipy.special.i1e`.")
eq = _strict("eq(x, y)", ANY, jnp.equal, "`x == y`.")
ne = _strict("ne(x, y)", ANY, jnp.not_equal, "`x != y`.")
lt = _strict("lt(x, y)", ANY, jnp.less, "`x < y`.")
le = _strict("le(x, y)", ANY, jnp.less_equal, "`x <= y`.")
gt = _strict("gt(x, y)", ANY, jnp.greater, "`x > y`.")
ge = _strict("ge(x, y)", ANY, jnp.greater_equal, "`x >= y`.")
bitwise_not = _strict("bitwise_not(x)", BITS, jnp.invert, "`~x`.")
bitwise_and = _strict("bitwise_and(x, y)", BITS, jnp.bitwise_and, "`x & y`.")
bitwise_or = _strict("bitwise_or(x, y)", BITS, jnp.bitwise_or, "`x | y`.")
bitwise_xor = _strict("bitwise_xor(x, y)", BITS, jnp.bitwise_xor, "`x ^ y`.")
shift_left = _strict("shift_left(x, y)", INTEGER, jnp.left_shift, "`x << y`.")
shift_right_logical = _strict(
    "shift_right_logical(x, y)",
    INTEGER,
    _viewed("u", jnp.right_shift),
    "`x >> y`, shifting in zeros.",
)
shift_right_arithmetic = _strict(
    "shift_right_arithmetic(x, y)",
    INTEGER,
    _viewed("i", jnp.right_shift),
    "`x >> y`, shifting in copies of the highest bit.",
)
population_count = _strict(
    "population_count(x)", INTEGER, _viewed("u", jnp.bitwise_count), "How many bits are set."
)


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """The float `x` to the power `y`, which may be an integer."""
    exponent = [y] if is_float(jnp.result_type(y)) else []
    return jnp.power(_operands("pow", FLOAT, [x, *exponent])[0], y)


def integer_pow(x: ArrayLike, y: int) -> Array:
    """`x` to the power of a Python int, by multiplying."""
    return jnp.power(x, operator.index(y))


class RoundingMethod(enum.IntEnum):
    """Where `round` takes a half."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


def round(x: ArrayLike, rounding_method: int = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """Round floats to whole numbers. Unlike in `refnn.numpy`, a half by default goes away from 0.

    >>> round(jnp.array([0.5, -2.5])).tolist()
    [1.0, -3.0]
    """
    (a,) = _operands("round", FLOAT, [x])
    if RoundingMethod(rounding_method) == RoundingMethod.TO_NEAREST_EVEN:
        return jnp.round(a)
    part, whole = jnp.modf(stop_gradient(a))
    return jnp.where(jnp.abs(part) >= 0.5, whole + jnp.sign(a), whole)


def convert_element_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """The same as `refnn.numpy.astype`."""
    return jnp.astype(operand, new_dtype)


def bitcast_convert_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """Read the same bits as another dtype.

    A narrower one adds a last axis, with the lowest bits first, and a wider one consumes it.

    >>> bitcast_convert_type(jnp.float32(1), jnp.uint8).tolist()
    [0, 0, 128, 63]
    """
    x, dtype = jnp.asarray(operand), as_dtype(new_dtype)
    if x.itemsize > dtype.itemsize:
        return x[..., None].view(dtype)
    if x.itemsize < dtype.itemsize and x.shape[-1:] != (dtype.itemsize // x.itemsize,):
        raise ShapeError(f"The last axis of {x.type} must hold the bits of just one {dtype}.")
    return x.view(dtype)[..., 0] if x.itemsize < dtype.itemsize else x.view(dtype)
