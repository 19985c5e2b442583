"""Distributions of counts.

A small mean is reached by adding up waiting times, and a large one by Hörmann's transformed
rejection (1993). The whole array tries together, as it does in JAX, whose draws these are.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from refnn import numpy as jnp
from refnn.compiler.jit import jit
from refnn.core.array import Array
from refnn.core.dtypes import FLOAT32, DType, Shape, as_dtype
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.numpy.promotion import as_float
from refnn.ops.elementwise import to_dtype, widened
from refnn.ops.special import gammaln
from refnn.random.continuous import drawn
from refnn.random.floats import float_dtype, uniform
from refnn.random.keys import as_key, fitted_shape, split
from refnn.transforms.control.scan import scan
from refnn.transforms.control.while_loop import while_loop

__all__ = ["binomial", "geometric", "multinomial", "poisson"]

_LARGE = 10  # the mean from which rejection is quicker


def _wide(x: Array) -> Array:
    """Logarithms of factorials are huge, and their differences small."""
    return to_dtype(x, np.dtype(np.float64))


def _arrivals(key: Array, limit: Array, wait: Callable[[Array], Array], successor: int) -> Array:
    """Count the waits, each made of a uniform draw, that fit within `limit`."""

    def step(state: Sequence[Array]) -> Sequence[Array]:
        keys, count, time = split(state[0]), state[1], state[2]
        time = time + wait(uniform(keys[1 - successor], limit.shape, limit.dtype))
        return keys[successor], count + (time <= limit), time

    start = key, jnp.zeros_like(limit), jnp.zeros_like(limit)
    return jnp.asarray(while_loop(lambda state: (state[2] <= limit).any(), step, start)[1])


def _rejection(
    key: Array,
    a: Array,
    b: Array,
    centre: Array,
    squeeze: Array,
    height: Array,
    log_mass: Callable[[Array], Array],
) -> Array:
    """Bend a uniform into a hat of width `b` and tails `a`, which covers the mass over `height`."""

    def propose(state: Sequence[Array]) -> Sequence[Array]:
        key, first, second = split(state[0], 3)
        u, v = uniform(first, a.shape, a.dtype) - 0.5, uniform(second, a.shape, a.dtype)
        margin = 0.5 - abs(u)
        k = jnp.floor((2 * a / margin + b) * u + centre)
        under = jnp.log(v * height / (a / (margin * margin) + b)) <= log_mass(_wide(k))
        accepted = ((margin >= 0.07) & (v <= squeeze)) | (under & (k >= 0) & (margin > 0))
        return key, jnp.where(accepted, k, state[1]), state[2] | accepted

    start = key, jnp.zeros_like(a), jnp.zeros(a.shape, bool)
    return jnp.asarray(while_loop(lambda state: ~state[2].all(), propose, start)[1])


@jit
def _poisson(key: Array, mean: Array) -> Array:
    large = (mean >= _LARGE) & (mean < math.inf)
    few = _arrivals(key, jnp.where(mean < _LARGE, mean, 0), lambda u: -jnp.log(u), successor=0)
    rate = jnp.where(large, mean, 1e5)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    hat = -0.059 + 0.02483 * b, b, rate + 0.43, 0.9277 - 3.6224 / (b - 2)
    many = _rejection(
        key,
        *hat,
        1.1239 + 1.1328 / (b - 3.4),
        lambda k: k * jnp.log(_wide(rate)) - _wide(rate) - gammaln(k + 1),
    )
    return jnp.where(mean >= 0, jnp.where(large, many, jnp.where(mean < _LARGE, few, mean)), -1)


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw how many independent events occur, given the mean. A negative one or NaN gives -1.

    >>> poisson(refnn.random.PRNGKey(0), jnp.array([2.0, 100.0])).tolist()
    [0, 95]
    """
    mean = stop_gradient(jnp.asarray(lam, FLOAT32))
    counts = _poisson(as_key(key), jnp.broadcast_to(mean, fitted_shape(shape, lam=mean.shape)))
    return jnp.astype(counts, int if dtype is None else dtype)


@jit
def _binomial(key: Array, n: Array, p: Array) -> Array:
    valid = (n >= 0) & (p >= 0) & (p <= 1)
    usual, rare = valid & (n < math.inf), jnp.where(valid, jnp.minimum(p, 1 - p), 0.5)
    large, tries = usual & (n * rare > _LARGE), jnp.floor(n)
    failure = -abs(jnp.log1p(-rare))  # a -0.0 makes the wait for an impossible success infinite
    limit = jnp.where(usual & ~large, tries, 0)
    few = _arrivals(key, limit, lambda u: jnp.ceil(jnp.log(u) / failure), successor=1)

    m, q = jnp.where(large, tries, 1e4), jnp.where(large, rare, 0.5)
    spread = jnp.sqrt(m * q * (1 - q))
    b = 1.15 + 2.53 * spread

    def log_mass(k: Array) -> Array:
        return k * jnp.log(_wide(q / (1 - q))) - gammaln(k + 1) - gammaln(_wide(m) - k + 1)

    peak = log_mass(_wide(jnp.floor((m + 1) * q)))
    hat = -0.0873 + 0.0248 * b + 0.01 * q, b, m * q + 0.5, 0.92 - 4.2 / b
    many = _rejection(key, *hat, (2.83 + 5.1 / b) * spread, lambda k: log_mass(k) - peak)
    count = jnp.where(large, many, few)
    count = jnp.where(p < 0.5, count, tries - count)
    return jnp.where(usual, count, jnp.where(valid, math.inf, math.nan))


def binomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw how many of `n` tries succeed, each with probability `p`: a float, or NaN if invalid."""

    def formula(shape: Shape, dtype: DType, *parameters: Array) -> Array:
        n, p = (jnp.broadcast_to(stop_gradient(x), shape) for x in parameters)
        return jnp.asarray(_binomial(as_key(key), n, p))

    return drawn(formula, shape, dtype, n=n, p=p)


def multinomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    unroll: int = 1,
) -> Array:
    """Draw how many of `n` tries fall in each category along the last axis of `p`, as floats."""
    weights = widened(as_float(p))
    weights = jnp.moveaxis(jnp.broadcast_to(weights, fitted_shape(shape, p=weights.shape)), -1, 0)
    later = jnp.cumsum(weights[::-1], 0)[::-1]
    shares = jnp.clip(weights / jnp.where(later == 0, 1, later), 0, 1)

    def category(left: Array, own: Sequence[Array]) -> tuple[Array, Array]:
        count = binomial(own[0], left, own[1], dtype=shares.dtype)
        return left - count, count

    total = jnp.full(shares.shape[1:], n, shares.dtype)
    _, counts = scan(category, total, (split(as_key(key), len(shares)), shares))
    return jnp.moveaxis(counts, 0, -1).astype(float_dtype(dtype))


def geometric(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw how many tries it takes to succeed, each with probability `p`."""
    chance = widened(as_float(p))
    unit = uniform(key, fitted_shape(shape, p=chance.shape), chance.dtype)
    unit = jnp.where(unit == 0, 1, unit)
    tries = jnp.floor(jnp.log(unit) / jnp.log1p(-chance)) + 1
    return tries.astype(as_dtype(int if dtype is None else dtype))
