"""The gamma distribution, and those that are made of it.

Its CDF has no handy inverse, so each element gets a key of its own, and tries until a proposal is
accepted (Marsaglia and Tsang, 2000). The derivative in the shape is that of the quantile at which
the draw lies (Figurnov et al., 2018).
"""

import math
import operator
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import ops
from refnn.compiler.jit import jit
from refnn.core.array import Array
from refnn.core.dtypes import DType, Shape
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.ops import special
from refnn.random.continuous import drawn, exponential, rademacher
from refnn.random.floats import normal, uniform
from refnn.random.keys import as_key, as_shape, fitted_shape, split
from refnn.transforms.control.while_loop import while_loop
from refnn.transforms.custom import custom_jvp
from refnn.transforms.vmap import vmap

__all__ = [
    "ball", "beta", "chisquare", "dirichlet", "f", "gamma", "generalized_normal", "loggamma", "t",
]  # fmt: skip


def _one(key: Array, a: Array) -> tuple[Array, Array]:
    """Return a draw for a shape of at least 1, and an exponential with which to lower the shape."""
    d = jnp.where(a < 1, a + 1, a) - 1 / 3
    c = 1 / 3 / jnp.sqrt(d)

    def redraw(state: Sequence[Array]) -> Sequence[Array]:
        key, own = split(state[0])
        return key, normal(own, (), a.dtype)

    def propose(state: Sequence[Array]) -> Sequence[Array]:
        key, first, second = split(state[0], 3)
        _, z = while_loop(lambda state: 1 + state[1] * c <= 0, redraw, redraw([first]))
        cube, square, unit = (1 + z * c) ** 3, z * z, uniform(second, (), a.dtype)
        rejected = unit >= 1 - 0.0331 * (square * square)
        rejected &= jnp.log(unit) >= square / 2 + d * (1 - cube + jnp.log(cube))
        return key, d * cube, rejected

    key, spare = split(key)
    _, draw, _ = while_loop(lambda state: state[2], propose, (key, d, jnp.asarray(True)))
    return draw, exponential(spare, (), a.dtype)


@jit
def _values(key: Array, a: Array) -> tuple[Array, Array]:
    """Return the draws and their logarithms, which a small shape can't make vanish."""
    draw, wait = (x.reshape(a.shape) for x in vmap(_one)(split(key, a.size), a.ravel()))
    lowering = jnp.where((a >= 1) | (wait == 0), 0, -wait / a)
    lowering = jnp.where(a < 0, math.nan, lowering)
    return draw * jnp.exp(lowering), jnp.log(draw) + lowering


def _gamma_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Sequence[Array], ...]:
    a, (x, log) = primals[1], _gamma(*primals)
    tiny = log < math.log(float(jnp.finfo(a.dtype).eps))  # there the CDF is x**a / gamma(a + 1)
    usual = jnp.where(tiny, a, x)
    slope = jnp.where(
        tiny, (special.digamma(a + 1) - log) / a, special.gamma_quantile_slope(a, usual)
    )
    return (x, log), (tangents[1] * (slope * x), tangents[1] * slope)


_gamma = custom_jvp(lambda key, a: _values(key, stop_gradient(a)))
_gamma.defjvp(_gamma_jvp)


def _draw(key: ArrayLike, shape: Shape, a: Array) -> Sequence[Array]:
    found: Sequence[Array] = _gamma(as_key(key), jnp.broadcast_to(a, shape))
    return found


def gamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from the density that is proportional to `x**(a - 1) * exp(-x)`.

    >>> round(gamma(refnn.random.PRNGKey(0), 2.0).item(), 3)
    1.59
    """
    return drawn(lambda shape, _, a: _draw(key, shape, a)[0], shape, dtype, a=a)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw the logarithm of `gamma`, which stays finite where a small `a` makes that 0."""
    return drawn(lambda shape, _, a: _draw(key, shape, a)[1], shape, dtype, a=a)


def _log_ratio(key: ArrayLike, shape: Shape, a: Array, b: Array) -> Array:
    first, second = split(key)
    return _draw(first, shape, a)[1] - _draw(second, shape, b)[1]


def beta(
    key: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw from the density on [0, 1] that is proportional to `x**(a - 1) * (1 - x)**(b - 1)`."""
    return drawn(lambda s, _, *ab: ops.sigmoid(_log_ratio(key, s, *ab)), shape, dtype, a=a, b=b)


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw vectors [*shape, N] of probabilities, with the concentrations `alpha` [..., N]."""
    if not (own := jnp.shape(alpha)):
        raise ShapeError("`alpha` needs an axis, with a concentration for each category.")
    sizes = fitted_shape(shape, alpha=own[:-1]) + own[-1:]
    return drawn(lambda s, _, a: ops.softmax(_draw(key, s, a)[1]), sizes, dtype, alpha=alpha)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw the sum of the squares of `df` standard normals."""
    return drawn(lambda shape, _, df: 2 * _draw(key, shape, df / 2)[0], shape, dtype, df=df)


def t(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from Student's distribution with `df` degrees of freedom."""

    def formula(shape: Shape, dtype: DType, df: Array) -> Array:
        first, second = split(key)
        return normal(first, shape, dtype) * jnp.sqrt(df / chisquare(second, df, shape, dtype))

    return drawn(formula, shape, dtype, df=df)


def f(
    key: ArrayLike,
    dfnum: ArrayLike,
    dfden: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Draw the ratio of two `chisquare` draws, each over its degrees of freedom."""

    def formula(shape: Shape, dtype: DType, top: Array, bottom: Array) -> Array:
        return jnp.exp(-_log_ratio(key, shape, bottom / 2, top / 2)) * bottom / top

    return drawn(formula, shape, dtype, dfnum=dfnum, dfden=dfden)


def generalized_normal(
    key: ArrayLike, p: float, shape: ShapeLike = (), dtype: DTypeLike | None = None
) -> Array:
    """Draw from the density that is proportional to `exp(-abs(x) ** p)`."""

    def formula(shape: Shape, dtype: DType, p: Array) -> Array:
        first, second = split(key)
        return rademacher(second, shape, dtype) * jnp.exp(_draw(first, shape, 1 / p)[1] / p)

    return drawn(formula, shape, dtype, p=p)


def ball(
    key: ArrayLike, d: int, p: float = 2, shape: ShapeLike = (), dtype: DTypeLike | None = None
) -> Array:
    """Draw vectors [*shape, d] uniformly from among those whose `p`-norm is at most 1."""

    def formula(shape: Shape, dtype: DType) -> Array:
        first, second = split(key)
        x = generalized_normal(first, p, (*shape, operator.index(d)), dtype)
        total = (abs(x) ** p).sum(-1) + exponential(second, shape, dtype)
        return x / total[..., None] ** (1 / p)

    return drawn(formula, as_shape(shape), dtype)
