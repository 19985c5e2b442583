"""The normal distribution far from its mean, where `erf` rounds to 1 and can't be inverted.

Write Q(x) for the probability beyond x. The hazard h(x), the density over Q, is the slope of
-log Q, and is close to x. In its terms, nothing underflows:

    log Q(a) - log Q(a + t) = t (a + t / 2) + log(h(a + t) / h(a))
"""

from refnn import numpy as jnp
from refnn.core.array import Array

TAIL = 3.0  # where a tail begins. From there on, the counts of terms and steps below are enough


def tail_quantile(lower: Array, upper: Array, unit: Array) -> Array:
    """Return the point below which lies the share `unit` of the mass between two bounds."""
    first = _hazard(lower)

    def decay(t: Array) -> tuple[Array, Array]:
        """The formula above, and its slope."""
        slope = _hazard(lower + t)
        return t * (lower + t / 2) + jnp.log(slope / first), slope

    width = jnp.minimum(upper - lower, 100 / lower)  # no fraction reaches further
    target = -jnp.log1p(unit * jnp.expm1(-decay(width)[0]))
    # Start from the answer for a hazard that grows at the rate 1, and take Newton's steps.
    t = 2 * target / first / (1 + jnp.sqrt(1 + 2 * target / first / first))
    for _ in range(3 if unit.itemsize == 8 else 2):
        reached, slope = decay(t)
        t = t - (reached - target) / slope
    return lower + t


def _hazard(x: Array) -> Array:
    """Laplace's continued fraction: x + 1 / (x + 2 / (x + 3 / ...))."""
    result = x
    for k in range(56 if x.itemsize == 8 else 16, 0, -1):
        result = x + k / result
    return result
