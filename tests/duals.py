"""Dual numbers in NumPy's float64, which also bound what a narrower dtype may make of them.

A derivative is a sum, over the paths through a program, of products of partial derivatives. Either
mode computes that sum, so one bound serves both: enlarge each partial by its error, and see how
much the sum of the products' sizes grows.
"""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
from scipy import special

# In the working dtype a function is within 10 eps (OP-9), and a sum of 9 terms within 9 (OP-14). A
# rule adds a few roundings. Those like 1 - tanh(x)**2 cancel, so this counts absolutely as well.
WORKING_EPSILONS = 16
# On its way through a step a derivative is stored as a product, as the sum that undoes a
# broadcast, and as the sum over all uses. A function such as `mean` may hold a second product.
ROUNDINGS = 4


class Unfit(Exception):
    """A step leaves its domain, or is too near a jump for its result to say much."""


class Precision:
    """The errors of one dtype."""

    def __init__(self, dtype):
        self.dtype, info = dtype, ml_dtypes.finfo(dtype)
        self.rounding = float(info.eps) / 2
        self.underflow = float(info.tiny) * self.rounding
        working = np.finfo(np.float32) if info.bits == 16 else info
        self.working = WORKING_EPSILONS * float(working.eps)
        self.edge = ROUNDINGS * self.rounding + self.working
        self.lost = 0.0  # how far the underflow of cotangents may move each input's


class Dual:
    """A value and its error, and its derivatives by every input along a first axis.

    `size` is the sum of the paths' sizes, and `most` is that with all partials enlarged.
    """

    def __init__(self, precision, value, error, slope, size, most):
        self.precision, self.value, self.error = precision, np.asarray(value), np.asarray(error)
        self.slope, self.size, self.most = slope, size, most
        self.shape, self.ndim = self.value.shape, self.value.ndim
        with np.errstate(invalid="ignore"):  # of a step that will prove unfit
            precision.lost += ROUNDINGS * precision.underflow * most.reshape(len(most), -1).sum(1)

    @property
    def slope_error(self):
        return self.most - self.size

    def __getitem__(self, index):
        return linear(lambda x: x[index], self)

    def __lt__(self, other):
        other = _lift(other, self)
        if (abs(self.value - other.value) <= 2 * (self.error + other.error)).any():
            raise Unfit
        return self.value < other.value

    def __gt__(self, other):
        return _lift(other, self) < self

    def __matmul__(self, other):
        if other.ndim == 1:
            return sum(self * other, -1)
        return sum(self[..., None] * other, -2)


def inputs(precision, *arrays):
    """Make a dual of each array. Its derivatives are by all their elements, in order."""
    units = np.eye(np.sum([x.size for x in arrays]))
    parts = np.split(units, np.cumsum([x.size for x in arrays])[:-1], axis=1)
    for x, part in zip(arrays, parts, strict=True):
        value, slope = x.astype(np.float64), part.reshape(-1, *x.shape)
        # An error of an ulp makes a tie show as a jump.
        yield Dual(precision, value, np.spacing(abs(value)), slope, slope, slope)


def _lift(x, like):
    if isinstance(x, Dual):
        return x
    value = np.asarray(x).astype(np.float64)
    exact = value.astype(like.precision.dtype).astype(np.float64) == value
    zeros = np.zeros((len(like.slope), *value.shape))
    error = np.where(exact, 0, like.precision.rounding * abs(value))
    return Dual(like.precision, value, error, zeros, zeros, zeros)


def pointwise(function, *partials):
    """Make a function of duals, from one of arrays and its partial derivatives."""

    @np.errstate(all="ignore")
    def apply(*operands):
        like = next(x for x in operands if isinstance(x, Dual))
        precision, args = like.precision, [_lift(x, like) for x in operands]
        corners = [*itertools.product(*[(x.value - x.error, x.value + x.error) for x in args])]

        def estimate(f):
            center = np.asarray(f(*[x.value for x in args]), np.float64)
            moved = functools.reduce(np.maximum, [abs(f(*at) - center) for at in corners])
            return center, moved + precision.working * (1 + abs(center))

        value, error = estimate(function)
        error += precision.rounding * (abs(value) + error) + precision.underflow
        slope, size, most = np.zeros((3, len(like.slope), *value.shape))
        for x, operand, partial in zip(args, operands, partials, strict=True):
            if x is operand:
                p, p_error = estimate(partial)
                at = (slice(None), *[None] * (value.ndim - x.ndim))
                slope += p * x.slope[at]
                size += abs(p) * x.size[at]
                most += (abs(p) + p_error) * (1 + precision.edge) * x.most[at]
        return Dual(precision, value, error, slope, size, most + ROUNDINGS * precision.underflow)

    return apply


def linear(function, *args):
    """Apply a function that only moves elements and adds them up."""
    precision = args[0].precision
    value = function(*[x.value for x in args])
    error = function(*[x.error for x in args])
    if np.max(function(*[np.ones(x.shape) for x in args])) > 1:
        terms = function(*[abs(x.value) + x.error for x in args])
        error = error + (precision.rounding + precision.working) * terms
    slope, size, most = (
        np.stack([function(*xs) for xs in zip(*[getattr(x, name) for x in args])])
        for name in ("slope", "size", "most")
    )
    return Dual(precision, value, error, slope, size, most * (1 + precision.edge))


def _constant(c):
    return lambda *xs: np.full(np.broadcast(*xs).shape, float(c))


_ZERO, _ONE, _ERF_SLOPE = _constant(0), _constant(1), 2 / math.sqrt(math.pi)

add = pointwise(np.add, _ONE, _ONE)
subtract = pointwise(np.subtract, _ONE, _constant(-1))
multiply = pointwise(np.multiply, lambda x, y: y, lambda x, y: x)
divide = pointwise(np.divide, lambda x, y: 1 / y, lambda x, y: -x / y**2)
floor_divide = pointwise(np.floor_divide, _ZERO, _ZERO)
remainder = pointwise(np.remainder, _ONE, lambda x, y: -(x // y))
power = pointwise(np.power, lambda x, y: y * x ** (y - 1), lambda x, y: x**y * np.log(x))
maximum = pointwise(np.maximum, lambda x, y: 1.0 * (x > y), lambda x, y: 1.0 * (x < y))
minimum = pointwise(np.minimum, lambda x, y: 1.0 * (x < y), lambda x, y: 1.0 * (x > y))
arctan2 = pointwise(np.arctan2, lambda y, x: x / (x**2 + y**2), lambda y, x: -y / (x**2 + y**2))
logaddexp = pointwise(
    np.logaddexp, lambda x, y: special.expit(x - y), lambda x, y: special.expit(y - x)
)

negative = pointwise(np.negative, _constant(-1))
absolute = pointwise(np.abs, np.sign)
sign, floor, ceil, rint = (pointwise(f, _ZERO) for f in (np.sign, np.floor, np.ceil, np.rint))
square = pointwise(np.square, lambda x: 2 * x)
sqrt = pointwise(np.sqrt, lambda x: 0.5 * x**-0.5)
rsqrt = pointwise(lambda x: x**-0.5, lambda x: -0.5 * x**-1.5)
exp, expm1 = pointwise(np.exp, np.exp), pointwise(np.expm1, np.exp)
log, log1p = pointwise(np.log, lambda x: 1 / x), pointwise(np.log1p, lambda x: 1 / (1 + x))
sin, cos = pointwise(np.sin, np.cos), pointwise(np.cos, lambda x: -np.sin(x))
arctan = pointwise(np.arctan, lambda x: 1 / (1 + x**2))
tanh = pointwise(np.tanh, lambda x: np.cosh(x) ** -2)
sigmoid = pointwise(special.expit, lambda x: special.expit(x) * special.expit(-x))
relu = pointwise(lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0))
softplus = pointwise(lambda x: np.logaddexp(x, 0), special.expit)
erf = pointwise(special.erf, lambda x: _ERF_SLOPE * np.exp(-(x**2)))
erfinv = pointwise(special.erfinv, lambda x: np.exp(special.erfinv(x) ** 2) / _ERF_SLOPE)

_OPERATORS = {"add": add, "sub": subtract, "mul": multiply, "truediv": divide}
_OPERATORS |= {"floordiv": floor_divide, "mod": remainder, "pow": power}
for _name, _f in _OPERATORS.items():
    setattr(Dual, f"__{_name}__", _f)
    setattr(Dual, f"__r{_name}__", lambda x, y, f=_f: f(y, x))
Dual.__neg__, Dual.__abs__, Dual.__array_ufunc__ = negative, absolute, None


def where(condition, x, y):
    choose = functools.partial(np.where, condition)
    return pointwise(choose, lambda *_: choose(1.0, 0.0), lambda *_: choose(0.0, 1.0))(x, y)


def clip(x, low, high):
    return minimum(maximum(x, low), high)


def sum(x, axis=None):
    return linear(lambda x: np.sum(x, axis), x)


def mean(x, axis):
    return sum(x, axis) / x.shape[axis]


def var(x, axis):
    return mean(square(x - linear(lambda m: np.expand_dims(m, axis), mean(x, axis))), axis)


def std(x, axis):
    return sqrt(var(x, axis))


def _folded(combine):
    def reduce(x, axis):
        parts = [linear(lambda x, i=i: np.take(x, i, axis), x) for i in range(x.shape[axis])]
        return functools.reduce(combine, parts)

    return reduce


max, min, prod = _folded(maximum), _folded(minimum), _folded(multiply)


def cumsum(x, axis):
    return linear(lambda x: np.cumsum(x, axis), x)


def transpose(x):
    return linear(np.transpose, x)


def stack(parts):
    return linear(lambda *xs: np.stack(xs), *parts)


def cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


def scan(step, carry, xs):
    ys = []
    for i in range(xs.shape[0]):
        carry, y = step(carry, xs[i])
        ys.append(y)
    return carry, stack(ys)


def while_loop(test, step, carry):
    while test(carry):
        carry = step(carry)
    return carry
