"""More distributions of floats, each a formula of uniform or normal draws.

Parameters broadcast to `shape`, which by default is theirs, and a draw is differentiable in them.
"""

import math
import operator
from collections.abc import Callable

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import DType, Shape, accumulator, as_dtype
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.numpy.conversion import convert
from refnn.ops.products import beyond_policy
from refnn.random.discrete import bernoulli
from refnn.random.floats import float_dtype, normal, uniform
from refnn.random.keys import as_shape, fitted_shape, split

__all__ = [
    "cauchy", "exponential", "laplace", "logistic", "lognormal", "maxwell", "multivariate_normal",
    "orthogonal", "pareto", "rademacher", "rayleigh", "triangular", "wald", "weibull_min",
    "double_sided_maxwell",
]  # fmt: skip


def drawn(
    formula: Callable[..., Array],
    shape: ShapeLike | None,
    dtype: DTypeLike | None,
    **parameters: ArrayLike,
) -> Array:
    """Call `formula(shape, dtype, *parameters)` in at least float32, and round its result once."""
    dtype = float_dtype(dtype)
    arrays = {name: jnp.asarray(x, accumulator(dtype)) for name, x in parameters.items()}
    sizes = fitted_shape(shape, **{name: x.shape for name, x in arrays.items()})
    return convert(formula(sizes, accumulator(dtype), *arrays.values()), dtype)


def _positive(key: ArrayLike, shape: Shape, dtype: DType) -> Array:
    """`uniform`, but never 0, whose logarithm is infinite."""
    return jnp.maximum(uniform(key, shape, dtype), float(jnp.finfo(dtype).tiny))


def rademacher(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw -1 or 1, by default as integers.

    >>> rademacher(refnn.random.PRNGKey(42), (4,))
    Array([ 1, -1, -1, -1], dtype=int32)
    """
    return 2 * bernoulli(key, 0.5, shape).astype(as_dtype(int if dtype is None else dtype)) - 1


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw from the density `exp(-x)`, for x from 0 on."""
    return drawn(lambda *form: -jnp.log1p(-uniform(key, *form)), shape, dtype)


def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw from the density `exp(-abs(x)) / 2`."""

    def formula(shape: Shape, dtype: DType) -> Array:
        unit = uniform(key, shape, dtype, float(jnp.finfo(dtype).epsneg) - 1, 1)
        return jnp.sign(unit) * jnp.log1p(-abs(unit))

    return drawn(formula, shape, dtype)


def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw from the distribution whose CDF is the sigmoid."""

    def formula(shape: Shape, dtype: DType) -> Array:
        unit = _positive(key, shape, dtype)
        return jnp.log(unit) - jnp.log1p(-unit)

    return drawn(formula, shape, dtype)


def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw from the density `1 / (pi * (1 + x**2))`."""

    def formula(shape: Shape, dtype: DType) -> Array:
        return jnp.tan(math.pi * (uniform(key, shape, dtype, float(jnp.finfo(dtype).eps)) - 0.5))

    return drawn(formula, shape, dtype)


def lognormal(
    key: ArrayLike,
    sigma: ArrayLike = 1.0,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw `exp(sigma * z)`, where z is a standard normal."""
    return drawn(lambda s, d, sigma: jnp.exp(sigma * normal(key, s, d)), shape, dtype, sigma=sigma)


def pareto(
    key: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from the density `b / x**(b + 1)`, for x from 1 on."""
    return drawn(lambda s, d, b: jnp.exp(exponential(key, s, d) / b), shape, dtype, b=b)


def rayleigh(
    key: ArrayLike, scale: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw `scale` times the length of a standard normal vector in two dimensions."""

    def formula(shape: Shape, dtype: DType, scale: Array) -> Array:
        return scale * jnp.sqrt(-2 * jnp.log(_positive(key, shape, dtype)))

    return drawn(formula, shape, dtype, scale=scale)


def maxwell(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Draw the length of a standard normal vector in three dimensions."""
    return drawn(lambda s, d: jnp.linalg.norm(normal(key, (*s, 3), d), axis=-1), shape, dtype)


def double_sided_maxwell(
    key: ArrayLike,
    loc: ArrayLike,
    scale: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw `loc` plus or minus `scale` times `maxwell`. The parameters' axes follow `shape`."""
    own = jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(scale))
    first, second = split(key)

    def formula(shape: Shape, dtype: DType, loc: Array, scale: Array) -> Array:
        return loc + scale * rademacher(second, shape, dtype) * maxwell(first, shape, dtype)

    return drawn(formula, as_shape(shape) + own, dtype, loc=loc, scale=scale)


def weibull_min(
    key: ArrayLike,
    scale: ArrayLike,
    concentration: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw from the distribution whose CDF is `1 - exp(-(x / scale) ** concentration)`."""

    def formula(shape: Shape, dtype: DType, scale: Array, concentration: Array) -> Array:
        return scale * exponential(key, shape, dtype) ** (1 / concentration)

    return drawn(formula, shape or None, dtype, scale=scale, concentration=concentration)


def triangular(
    key: ArrayLike,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw from the density that rises straight from `left` to `mode`, and falls to `right`."""

    def formula(shape: Shape, dtype: DType, left: Array, mode: Array, right: Array) -> Array:
        unit, width = uniform(key, shape, dtype), right - left
        rising = unit < (mode - left) / width
        area = jnp.where(rising, unit * (mode - left), (1 - unit) * (right - mode))
        return jnp.where(rising, left + jnp.sqrt(area * width), right - jnp.sqrt(area * width))

    return drawn(formula, shape, dtype, left=left, mode=mode, right=right)


def wald(
    key: ArrayLike, mean: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from the inverse Gaussian distribution with this mean, and the shape 1."""

    def formula(shape: Shape, dtype: DType, mean: Array) -> Array:
        first, second = split(key)
        # A squared normal fixes the draw up to `mean * r` or `mean / r`, and a coin picks one.
        half = mean * jnp.square(normal(first, shape, dtype)) / 2
        ratio = 1 + half + jnp.sqrt(half * (half + 2))
        return mean * jnp.where(
            uniform(second, shape, dtype) <= ratio / (1 + ratio), 1 / ratio, ratio
        )

    return drawn(formula, shape, dtype, mean=mean)


@beyond_policy
def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    method: str = "cholesky",
) -> Array:
    """Draw vectors [*shape, N] with the mean [..., N] and the covariance [..., N, N].

    `method` says how to factor that: "cholesky", or for a singular one "eigh" or "svd".
    """
    if method not in ("cholesky", "eigh", "svd"):
        raise ValueError(f'The method must be "cholesky", "eigh" or "svd", not {method!r}.')
    dtype = float_dtype(dtype)
    mean, cov = jnp.asarray(mean, accumulator(dtype)), jnp.asarray(cov, accumulator(dtype))
    if not mean.ndim or cov.shape[-2:] != 2 * mean.shape[-1:]:
        raise ShapeError(
            f"Expected a mean [..., N] and a cov [..., N, N]: {mean.type}, {cov.type}."
        )
    if method == "cholesky":
        factor = jnp.linalg.cholesky(cov)
    else:
        values, vectors = jnp.linalg.eigh(cov) if method == "eigh" else jnp.linalg.svd(cov)[1::-1]
        # Rounding can leave a variance of 0 just below it.
        noise = -values.shape[-1] * float(jnp.finfo(cov.dtype).eps) * values.max(-1, keepdims=True)
        factor = (
            vectors * jnp.sqrt(jnp.where((noise <= values) & (values < 0), 0, values))[..., None, :]
        )
    sizes = fitted_shape(shape, mean=mean.shape[:-1], cov=cov.shape[:-2])
    z = normal(key, sizes + mean.shape[-1:], mean.dtype)
    return convert(mean + jnp.einsum("...ij,...j->...i", factor, z), dtype)


def orthogonal(
    key: ArrayLike,
    n: int,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    m: int | None = None,
) -> Array:
    """Draw matrices [*shape, n, m] with orthonormal rows or columns, whichever are fewer."""
    n, m = operator.index(n), operator.index(n if m is None else m)
    tall = drawn(
        lambda *form: ops.orthonormalize(normal(key, *form)),
        (*as_shape(shape), max(n, m), min(n, m)),
        dtype,
    )
    return tall.mT if n < m else tall
