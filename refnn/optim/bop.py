"""Bop trains weights that are ±1 and nothing else: it only decides when to flip one.

A latent weight's size is really inertia. Bop keeps that in its own state, as an average of the
gradient, and flips a weight once the average has pushed against it hard enough.
"""

from numbers import Real
from typing import NamedTuple

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import PyTree, Scalar
from refnn.ops.elementwise import to_dtype
from refnn.optim.base import (
    GradientTransformation,
    Rounded,
    check_state,
    first_count,
    map_updates,
    next_count,
    zeros_like,
)
from refnn.optim.schedules import ScalarOrSchedule


class BopState(NamedTuple):
    count: Array  # type: ignore[assignment]
    m: PyTree


def bop(
    threshold: ScalarOrSchedule = 1e-8, gamma: ScalarOrSchedule = 1e-4
) -> GradientTransformation:
    """Average the gradient, m += gamma (g - m), and flip each weight w for which w m > threshold.

    Either argument may be a schedule. `update` needs the params, and `apply_updates` then leaves
    them at exactly ±1, whatever they began as. Where w m equals the threshold, that is +1. A
    negative threshold, or a gamma outside [0, 1], raises ValueError.

    >>> from refnn.optim import apply_updates
    >>> w, optimizer = jnp.array([1.0, 1.0, -0.3]), bop(threshold=0.25, gamma=0.5)
    >>> updates, state = optimizer.update(jnp.array([1.0, 0.25, 0.0]), optimizer.init(w), w)
    >>> apply_updates(w, updates)
    Array([-1.,  1., -1.], dtype=float32)
    """
    if isinstance(threshold, Real) and not float(threshold) >= 0:
        raise ValueError(f"Bop's threshold is a magnitude, so zero or more, not {threshold}.")
    if isinstance(gamma, Real) and not 0 <= float(gamma) <= 1:
        raise ValueError(f"Bop's gamma is the newest gradient's share, from 0 to 1, not {gamma}.")

    def init(params: PyTree) -> BopState:
        return BopState(first_count(), zeros_like(params))

    def update(updates: PyTree, state: BopState, params: PyTree = None) -> tuple[PyTree, BopState]:
        check_state(state, BopState)
        if params is None:
            raise ValueError("bop needs the weights: call `update(gradients, state, params)`.")
        limit, rate = (x(state.count) if callable(x) else x for x in (threshold, gamma))
        m = map_updates(lambda g, m: to_dtype(m + rate * (g - m), m.dtype), updates, state.m)
        flips = map_updates(lambda m, w: Rounded(_flipped(w, m, limit) - w), m, params)
        return flips, BopState(next_count(state.count), m)

    return GradientTransformation(init, update)


def _flipped(w: Array, m: Array, threshold: Scalar) -> Array:
    wanted = jnp.sign(threshold - w * m) * jnp.sign(w)
    return to_dtype(jnp.sign(wanted + 0.5), w.dtype)  # 0 goes to +1
