"""SciPy's special functions, each with its partial derivatives.

They are outside the catalog, as a user's primitives are, so a backend with no kernel for one runs
it through the host. Each is computed in float64, and rounded once.
"""

import importlib
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from refnn.backends.interface import Buffer
from refnn.core.array import Array
from refnn.core.operation import Rule
from refnn.ops.elementwise import Elementwise, exp, log, log1p, only_where, scalar, sign, where

_ROOT_PI, _LOG_ROOT_TWO_PI = math.sqrt(math.pi), math.log(2 * math.pi) / 2


def _scipy() -> Any:
    return importlib.import_module("scipy.special")  # which is slow to import


def _special(
    name: str, *partials: Rule | None, kernel: Callable[..., Buffer] | None = None
) -> Elementwise:
    def reference(*args: Buffer) -> Buffer:
        return np.asarray((kernel or getattr(_scipy(), name))(*[x.astype(float) for x in args]))

    return Elementwise(f"special.{name}", reference, *partials)


def _unknown(name: str, argument: str) -> Rule:
    def refuse(*_: Array) -> NoReturn:
        raise NotImplementedError(
            f"refnn has no derivative of {name} in `{argument}`. Pass `stop_gradient({argument})`."
        )

    return refuse


def _ratio(x: Array, y: Array) -> Array:
    return x / where((x == 0) & (y == 0), scalar(1, y), y)


xlogy = _special("xlogy", lambda d, z, x, y: d * log(y), lambda d, z, x, y: d * _ratio(x, y))
xlog1py = _special(
    "xlog1py", lambda d, z, x, y: d * log1p(y), lambda d, z, x, y: d * _ratio(x, 1 + y)
)

# The gamma function and its kin.

digamma: Elementwise = _special("digamma", lambda d, y, x: d * polygamma(1.0, x))
polygamma: Elementwise = _special(
    "polygamma", _unknown("polygamma", "n"), lambda d, y, n, x: d * polygamma(n + 1, x)
)
gamma = _special("gamma", lambda d, y, x: d * y * digamma(x))
gammaln = _special("gammaln", lambda d, y, x: d * digamma(x))
gammasgn = _special("gammasgn", None)
poch = _special(
    "poch",
    lambda d, y, z, m: d * y * (digamma(z + m) - digamma(z)),
    lambda d, y, z, m: d * y * digamma(z + m),
)
betaln = _special(
    "betaln",
    lambda d, y, a, b: d * (digamma(a) - digamma(a + b)),
    lambda d, y, a, b: d * (digamma(b) - digamma(a + b)),
)
zeta: Elementwise = _special(
    "zeta", _unknown("zeta", "x"), lambda d, y, x, q: -d * x * zeta(x + 1, q)
)


def _gammainc_slope(a: Buffer, x: Buffer) -> Buffer:
    """The derivative in `a` has no closed form. The logarithm of the lesser tail is nearly
    straight, so a central difference of it, of the fourth order, has about ten digits.
    """
    lower, step = x < a, 1e-3 * np.minimum(a, np.sqrt(a))

    def tail(k: int) -> Buffer:
        moved = a + k * step
        return np.where(lower, _scipy().gammainc(moved, x), -_scipy().gammaincc(moved, x))

    def difference(k: int) -> Buffer:
        return np.log(tail(k) / tail(-k)) / (2 * k * step)

    value = tail(0)
    return np.where(abs(value) < 1e-290, 0, value * (4 * difference(1) - difference(2)) / 3)


def gamma_density(a: Array, x: Array) -> Array:
    return exp(xlogy(a - 1, x) - x - gammaln(a))


gammainc_slope = _special(
    "gammainc_slope",
    _unknown("gammainc's derivative", "a"),
    lambda d, y, a, x: d * gamma_density(a, x) * (log(x) - digamma(a)),
    kernel=_gammainc_slope,
)
# The rate at which log(x) must grow with `a` for gammainc(a, x) to stay the same.
gamma_quantile_slope = _special(
    "gamma_quantile_slope",
    _unknown("a gamma draw's derivative", "a"),
    _unknown("a gamma draw's derivative", "a"),
    kernel=lambda a, x: -_gammainc_slope(a, x) / np.exp(a * np.log(x) - x - _scipy().gammaln(a)),
)
gammainc = _special(
    "gammainc",
    lambda d, y, a, x: d * gammainc_slope(a, x),
    lambda d, y, a, x: d * gamma_density(a, x),
)
gammaincc = _special(
    "gammaincc",
    lambda d, y, a, x: -d * gammainc_slope(a, x),
    lambda d, y, a, x: -d * gamma_density(a, x),
)
betainc = _special(
    "betainc",
    _unknown("betainc", "a"),
    _unknown("betainc", "b"),
    lambda d, y, a, b, x: d * exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)),
)


def student_log_density(x: Array, df: Array) -> Array:
    return -(df + 1) / 2 * log1p(x * x / df) - betaln(df / 2, scalar(0.5, df)) - log(df) / 2


stdtr = _special(
    "stdtr",
    _unknown("Student's CDF", "df"),
    lambda d, y, df, x: d * exp(student_log_density(x, df)),
)

# The normal distribution.

erfc = _special("erfc", lambda d, y, x: d * (-2 / _ROOT_PI) * exp(-x * x))
erfcx = _special("erfcx", lambda d, y, x: d * (2 * x * y - 2 / _ROOT_PI))
dawsn = _special("dawsn", lambda d, y, x: d * (1 - 2 * x * y))
ndtri = _special("ndtri", lambda d, y, x: d * exp(y * y / 2 + _LOG_ROOT_TWO_PI))
# The density over the CDF, which both vanish far to the left.
_mills = _special(
    "mills",
    lambda d, y, x: -d * y * (x + y),
    kernel=lambda x: math.sqrt(2 / math.pi) / _scipy().erfcx(-x / math.sqrt(2)),
)
log_ndtr = _special("log_ndtr", lambda d, y, x: d * _mills(x))

# Bessel functions, integrals and series.


def _i1e_partial(d: Array, y: Array, x: Array) -> Array:
    over_x = where(x == 0, scalar(0.5, x), y / where(x == 0, scalar(1, x), x))
    return d * (i0e(x) - sign(x) * y - over_x)


def _spence_partial(d: Array, y: Array, x: Array) -> Array:
    other = where(x == 1, scalar(2, x), x)
    return d * (only_where(x == 1, (x - 3) / 2) + only_where(x != 1, log(other) / (1 - other)))


def _odd(name: str) -> Callable[[Buffer], Buffer]:
    return lambda x: np.copysign(getattr(_scipy(), name)(x), x)  # SciPy drops the sign of -0.0


i0e: Elementwise = _special("i0e", lambda d, y, x: d * (i1e(x) - sign(x) * y))
i1e: Elementwise = _special("i1e", _i1e_partial, kernel=_odd("i1e"))
i0: Elementwise = _special("i0", lambda d, y, x: d * i1(x))
i1: Elementwise = _special(
    "i1",
    lambda d, y, x: d * where(x == 0, scalar(0.5, x), i0(x) - y / (x + (x == 0))),
    kernel=_odd("i1"),
)
expi = _special("expi", lambda d, y, x: d * exp(x) / x)
exp1 = _special("exp1", lambda d, y, x: -d * exp(-x) / x)
spence = _special("spence", _spence_partial)
hyp1f1: Elementwise = _special(
    "hyp1f1",
    _unknown("hyp1f1", "a"),
    _unknown("hyp1f1", "b"),
    lambda d, y, a, b, x: d * a / b * hyp1f1(a + 1, b + 1, x),
)
