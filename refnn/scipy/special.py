"""Special functions. Each works on every element alone, but for the three that normalize.

Arguments broadcast, and promote to one float dtype.
"""

import math
from collections.abc import Callable
from types import ModuleType

from refnn import nn, ops
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike
from refnn.nn import logsumexp
from refnn.nn.probabilities import Axis
from refnn.numpy.formulas import formula, rounded_once
from refnn.numpy.promotion import as_float
from refnn.numpy.signatures import declared
from refnn.ops import special

__all__ = [
    "beta", "betainc", "betaln", "dawsn", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv",
    "exp1", "expi", "expit", "factorial", "gamma", "gammainc", "gammaincc", "gammaln", "gammasgn",
    "hyp1f1", "i0", "i0e", "i1", "i1e", "kl_div", "log_ndtr", "log_softmax", "logit", "logsumexp",
    "multigammaln", "ndtr", "ndtri", "poch", "polygamma", "rel_entr", "softmax", "spence",
    "xlog1py", "xlogy", "zeta",
]  # fmt: skip


def _primitive(header: str, doc: str, home: ModuleType = special) -> Callable[..., Array]:
    """Make a `formula` of the primitive that has the same name."""
    op = getattr(home, header.partition("(")[0])
    return declared(header, doc, lambda *args: rounded_once(op, *args))


gamma = _primitive("gamma(x)", "The gamma function, which is `(x - 1)!` at the positive integers.")
gammaln = _primitive(
    "gammaln(x)", "The logarithm of the magnitude of `gamma`, which doesn't overflow."
)
gammasgn = _primitive("gammasgn(x)", "The sign of `gamma`.")
digamma = _primitive("digamma(x)", "The derivative of `gammaln`.")
polygamma = _primitive("polygamma(n, x)", "The `n`th derivative of `digamma`.")
poch = _primitive("poch(z, m)", "The rising factorial: `gamma(z + m) / gamma(z)`.")
gammainc = _primitive(
    "gammainc(a, x)", "The CDF at `x` of the gamma distribution with the shape `a`."
)
gammaincc = _primitive(
    "gammaincc(a, x)", "`1 - gammainc(a, x)`, accurately even far out in the tail."
)
betaln = _primitive("betaln(a, b)", "The logarithm of the magnitude of `beta`.")
betainc = _primitive(
    "betainc(a, b, x)", "The CDF at `x` of the beta distribution. It has a derivative in `x` only."
)
erf = _primitive("erf(x)", "The error function.", ops)
erfinv = _primitive("erfinv(x)", "The inverse of `erf`.", ops)
erfc = _primitive("erfc(x)", "`1 - erf(x)`, accurately even for large `x`.")
erfcx = _primitive("erfcx(x)", "`exp(x**2) * erfc(x)`, without overflow.")
dawsn = _primitive("dawsn(x)", "Dawson's integral: that of `exp(t**2 - x**2)` from 0 to `x`.")
ndtr = _primitive("ndtr(x)", "The CDF of the standard normal distribution.", ops)
ndtri = _primitive("ndtri(p)", "The inverse of `ndtr`.")
i0 = _primitive("i0(x)", "The modified Bessel function of order 0.")
i1 = _primitive("i1(x)", "The modified Bessel function of order 1.")
i0e = _primitive("i0e(x)", "`exp(-abs(x)) * i0(x)`, without overflow.")
i1e = _primitive("i1e(x)", "`exp(-abs(x)) * i1(x)`, without overflow.")
expi = _primitive("expi(x)", "The integral of `exp(t) / t` up to `x`.")
exp1 = _primitive("exp1(x)", "The integral of `exp(-t) / t` from `x` on.")
spence = _primitive(
    "spence(x)", "The dilogarithm: the integral of `log(t) / (1 - t)` from 1 to `x`."
)
hyp1f1 = _primitive(
    "hyp1f1(a, b, x)",
    "Kummer's confluent hypergeometric function. It has a derivative in `x` only.",
)
xlogy = _primitive("xlogy(x, y)", "`x * log(y)`, which is 0 where `x` is 0, even if `y` is too.")
xlog1py = _primitive(
    "xlog1py(x, y)", "`x * log1p(y)`, which is 0 where `x` is 0, even if `y` is -1."
)


@formula
def zeta(x: Array, q: Array | float = 1.0) -> Array:
    """The sum of `(n + q) ** -x` from n = 0. It has a derivative in `q` only."""
    return special.zeta(x, q)


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """The logarithm of `ndtr`, accurately in both tails, whatever the `series_order`.

    >>> round(log_ndtr(-40.0).item(), 2)
    -804.61
    """
    return special.log_ndtr(as_float(x))


def factorial(n: ArrayLike, exact: bool = False) -> Array:
    """`gamma(n + 1)`, or 0 for a negative `n`. The result is a float, so `exact` raises."""
    if exact:
        raise NotImplementedError(
            "`factorial` gives floats. For an exact one use `math.factorial`."
        )
    x = as_float(n)
    return jnp.where(x < 0, 0, gamma(jnp.where(x < 0, 0, x) + 1))


@formula
def beta(a: Array, b: Array) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`, without overflow."""
    return gammasgn(a) * gammasgn(b) * gammasgn(a + b) * jnp.exp(betaln(a, b))


def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the multivariate gamma function in `d` dimensions."""
    x = as_float(a)
    terms = gammaln(x[..., None] - jnp.arange(d, dtype=x.dtype) / 2)
    return terms.sum(-1) + d * (d - 1) / 4 * math.log(math.pi)


@formula
def expit(x: Array) -> Array:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return ops.sigmoid(x)


@formula
def logit(x: Array) -> Array:
    """The inverse of `expit`: `log(x / (1 - x))`."""
    central = abs(x - 0.5) < 0.25  # where the two logarithms cancel
    near = 2 * jnp.arctanh(jnp.where(central, 2 * x - 1, 0))
    return jnp.where(central, near, jnp.log(x) - jnp.log1p(-x))


@formula
def entr(x: Array) -> Array:
    """A term of the entropy: `-x * log(x)`, and -inf for a negative `x`."""
    return jnp.where(x < 0, -math.inf, -xlogy(x, jnp.where(x < 0, 1, x)))


@formula
def rel_entr(p: Array, q: Array) -> Array:
    """A term of the relative entropy: `p * log(p / q)`, 0 where `p` is 0, and otherwise inf."""
    outside = (p <= 0) | (q <= 0)
    a, b = jnp.where(outside, 1, p), jnp.where(outside, 1, q)
    edge = jnp.where((p == 0) & (q >= 0), 0, math.inf)
    return jnp.where(outside, edge, a * (jnp.log(a) - jnp.log(b)))


@formula
def kl_div(p: Array, q: Array) -> Array:
    """`rel_entr(p, q) - p + q`, which is never negative."""
    return rel_entr(p, q) - p + q


def softmax(x: ArrayLike, /, *, axis: Axis = None) -> Array:
    """`refnn.nn.softmax`, by default over all axes."""
    return nn.softmax(x, axis)


def log_softmax(x: ArrayLike, /, *, axis: Axis = None) -> Array:
    """`refnn.nn.log_softmax`, by default over all axes."""
    return nn.log_softmax(x, axis)
