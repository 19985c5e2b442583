"""Dividing a matrix by its largest singular value leaves one that stretches no vector.

Power iteration estimates that value. Weights change slowly, so each call takes a step or two from
where the last one stopped.
"""

import math

from refnn import lax
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike
from refnn.initializers import RandomNormal
from refnn.layers.basic import parameter_dtype
from refnn.modules.context import get_state, set_state
from refnn.modules.module import Module
from refnn.ops.elementwise import widened

LARGE = 2.0**32  # the squares of numbers of this size, and any sum of those, fit in float32


class SpectralNorm(Module):
    """`value / sigma`, where `n_steps` of power iteration estimate the singular value `sigma`.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0):
    ...     norm = hk.SpectralNorm(eps=0, n_steps=20)
    ...     norm([[4.0, 0.0], [0.0, 1.0]]).tolist(), norm.sigma.item()
    ([[1.0, 0.0], [0.0, 0.25]], 4.0)
    """

    def __init__(self, eps: float = 1e-4, n_steps: int = 1, name: str | None = None) -> None:
        super().__init__(name=name)
        if n_steps < 1:
            raise ValueError(f"The estimate takes at least one step, but `n_steps` is {n_steps}.")
        self.eps, self.n_steps = eps, n_steps

    def __call__(
        self, value: ArrayLike, update_stats: bool = True, error_on_non_matrix: bool = False
    ) -> Array:
        """Normalize `value` as a matrix whose columns are its last axis.

        Fewer than two axes raise ValueError, and so do more with `error_on_non_matrix`.
        """
        value = jnp.asarray(value)
        if value.ndim < 2:
            raise ValueError(
                f"{value.type} has no singular values, which takes two axes. Leave it as it is: "
                "SNParamsTree has `ignore_regex` for that."
            )
        if value.ndim > 2 and error_on_non_matrix:
            raise ValueError(f"{value.type} isn't a matrix, and `error_on_non_matrix` is set.")
        wide = widened(value.astype(parameter_dtype(value)))
        # Beside small weights `eps` isn't small, and would shrink `u` to nothing.
        peak = jnp.max(abs(lax.stop_gradient(wide)), initial=0)
        divisor = jnp.where(jnp.isfinite(peak) & (peak > 0), peak / jnp.clip(peak, 1, LARGE), 1)
        matrix = (wide / divisor).reshape(math.prod(value.shape[:-1]), value.shape[-1])

        u = start = get_state("u0", [1, matrix.shape[1]], matrix.dtype, RandomNormal())
        for _ in range(self.n_steps):
            v = _unit(u @ matrix.T, self.eps)
            u = _unit(v @ matrix, self.eps)
        u, v = lax.stop_gradient((u, v))  # at the fixed point, sigma's derivative in them is 0
        sigma = (v @ matrix @ u.T).reshape(())
        if update_stats:  # a matrix of zeros has no direction, and `u` would never leave 0
            set_state("u0", jnp.where(sigma == 0, start, u))
            set_state("sigma", sigma * divisor)
        normalized = matrix / jnp.where(sigma == 0, 1, sigma)
        return normalized.reshape(value.shape).astype(parameter_dtype(value))

    @property
    def u0(self) -> Array:
        """The estimate `[1, columns]` of the singular vector. ValueError before the first call."""
        return jnp.asarray(get_state("u0"))

    @property
    def sigma(self) -> Array:
        """The estimate of the singular value, or 1 before the first update."""
        return jnp.asarray(get_state("sigma", (), init=jnp.ones))


def _unit(x: Array, eps: float) -> Array:
    squares = jnp.sum(x * x) + eps
    return x * lax.rsqrt(jnp.where(squares == 0, 1, squares))
