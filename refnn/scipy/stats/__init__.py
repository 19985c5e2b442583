"""Densities and distribution functions, with SciPy's parameters.

A continuous distribution has `pdf`, `logpdf`, `cdf` and `sf`, and `ppf` where that has a closed
form. A discrete one has `pmf` and `logpmf`.

>>> round(gamma.cdf(2.0, a=1, scale=2).item(), 4), round(poisson.pmf(0, mu=1.0).item(), 4)
(0.6321, 0.3679)
"""

import math

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.nn import softplus
from refnn.numpy.linalg.lapack import solved
from refnn.numpy.promotion import promoted
from refnn.ops.elementwise import widened
from refnn.ops.special import stdtr, student_log_density
from refnn.scipy import special
from refnn.scipy.special import betainc, betaln, expit, gammainc, gammaincc, gammaln, xlog1py, xlogy
from refnn.scipy.stats import norm
from refnn.scipy.stats.families import Continuous, Discrete, Multivariate

__all__ = [
    "bernoulli", "beta", "binom", "cauchy", "chi2", "dirichlet", "expon", "gamma", "geom",
    "gumbel_r", "laplace", "logistic", "multivariate_normal", "norm", "pareto", "poisson", "t",
    "uniform",
]  # fmt: skip

beta = Continuous(
    lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b),
    lambda x, a, b: betainc(a, b, x),
    lambda x, a, b: betainc(b, a, 1 - x),
    low=0,
    high=1,
)
"""`beta.pdf(x, a, b)` is proportional to `x**(a - 1) * (1 - x)**(b - 1)`."""
cauchy = Continuous(
    lambda x: -jnp.log1p(x * x) - math.log(math.pi),
    lambda x: jnp.arctan2(1, -x) / math.pi,
    ppf=lambda q: jnp.tan(math.pi * (q - 0.5)),
)
"""`cauchy.pdf(x)` is `1 / (pi * (1 + x**2))`."""
chi2 = Continuous(
    lambda x, df: xlogy(df / 2 - 1, x / 2) - x / 2 - gammaln(df / 2) - math.log(2),
    lambda x, df: gammainc(df / 2, x / 2),
    lambda x, df: gammaincc(df / 2, x / 2),
    low=0,
)
"""`chi2.pdf(x, df)` is the density of the sum of the squares of `df` standard normals."""
expon = Continuous(
    lambda x: -x, lambda x: -jnp.expm1(-x), lambda x: jnp.exp(-x), lambda q: -jnp.log1p(-q), low=0
)
"""`expon.pdf(x)` is `exp(-x)`, from 0 on."""
gamma = Continuous(
    lambda x, a: xlogy(a - 1, x) - x - gammaln(a),
    lambda x, a: gammainc(a, x),
    lambda x, a: gammaincc(a, x),
    low=0,
)
"""`gamma.pdf(x, a)` is proportional to `x**(a - 1) * exp(-x)`."""
gumbel_r = Continuous(
    lambda x: -x - jnp.exp(-x),
    lambda x: jnp.exp(-jnp.exp(-x)),
    lambda x: -jnp.expm1(-jnp.exp(-x)),
    lambda q: -jnp.log(-jnp.log(q)),
)
"""`gumbel_r.cdf(x)` is `exp(-exp(-x))`."""
laplace = Continuous(
    lambda x: -abs(x) - math.log(2),
    lambda x: jnp.where(x < 0, jnp.exp(-abs(x)) / 2, 1 - jnp.exp(-abs(x)) / 2),
    ppf=lambda q: jnp.where(q < 0.5, jnp.log(2 * q), -jnp.log(2 - 2 * q)),
)
"""`laplace.pdf(x)` is `exp(-abs(x)) / 2`."""
logistic = Continuous(lambda x: -softplus(x) - softplus(-x), expit, ppf=special.logit)
"""`logistic.cdf(x)` is the sigmoid."""
pareto = Continuous(
    lambda x, b: jnp.log(b) - (b + 1) * jnp.log(x),
    lambda x, b: -jnp.expm1(-b * jnp.log(x)),
    lambda x, b: x**-b,
    lambda q, b: (1 - q) ** (-1 / b),
    low=1,
)
"""`pareto.pdf(x, b)` is `b / x**(b + 1)`, from 1 on."""
t = Continuous(student_log_density, lambda x, df: stdtr(df, x))
"""`t.pdf(x, df)` is the density of Student's distribution."""
uniform = Continuous(
    lambda x: jnp.where(jnp.isnan(x), x, 0), lambda x: x, lambda x: 1 - x, lambda q: q, 0, 1
)
"""`uniform.pdf(x)` is 1 from 0 to 1, and so covers `loc` to `loc + scale`."""


def _binomial(k: Array, n: Array, p: Array) -> Array:
    rest = jnp.maximum(n - k, 0)
    log = xlogy(k, p) + xlog1py(rest, -p) - betaln(k + 1, rest + 1) - jnp.log1p(n)
    return jnp.where(k > n, -math.inf, log)


bernoulli = Discrete(lambda k, p: xlogy(k, p) + xlog1py(1 - k, -p), high=1)
"""`bernoulli.pmf(k, p)` is `p` at 1, and `1 - p` at 0."""
binom = Discrete(_binomial)
"""`binom.pmf(k, n, p)` is the probability of `k` successes in `n` tries."""
geom = Discrete(lambda k, p: xlog1py(k - 1, -p) + jnp.log(p), low=1)
"""`geom.pmf(k, p)` is the probability that try `k` is the first success."""
poisson = Discrete(lambda k, mu: xlogy(k, mu) - mu - gammaln(k + 1))
"""`poisson.pmf(k, mu)` is `mu**k * exp(-mu) / k!`."""


def _multivariate_normal(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    x, mean, cov = promoted(x, mean, cov, floating=True)
    if not cov.ndim:
        each = norm.logpdf(x, mean, jnp.sqrt(cov))
        return each.sum(-1) if mean.ndim else each
    factor = jnp.linalg.cholesky(cov)
    z = solved(widened(factor), widened(x - mean)[..., None], "lower")[..., 0]
    log = norm.logpdf(z).sum(-1) - jnp.log(widened(jnp.linalg.diagonal(factor))).sum(-1)
    return log.astype(x.dtype)


def _dirichlet(x: ArrayLike, alpha: ArrayLike) -> Array:
    x, alpha = promoted(x, alpha, floating=True)
    if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
        raise ShapeError(f"Expected a vector, and a row of x for each: {alpha.type}, {x.type}.")
    x = jnp.concatenate([x, 1 - x.sum(0, keepdims=True)])[: len(alpha)]
    log = xlogy(alpha - 1, x.T).T.sum(0) + gammaln(alpha.sum()) - gammaln(alpha).sum()
    slack = 2 * len(x) * float(jnp.finfo(x.dtype).eps)
    return jnp.where((x > 0).all(0) & (abs(x.sum(0) - 1) < max(slack, 1e-6)), log, -math.inf)


multivariate_normal = Multivariate(_multivariate_normal)
"""`multivariate_normal.pdf(x, mean, cov)` takes vectors along the last axis."""
dirichlet = Multivariate(_dirichlet)
"""`dirichlet.pdf(x, alpha)` takes probabilities along the first axis. The last may be left out."""
