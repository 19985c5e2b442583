"""The small steps that optimizers are chained from."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

from refnn import numpy as jnp
from refnn import ops, tree
from refnn.core.array import Array
from refnn.core.dtypes import FLOAT32
from refnn.core.typing import DTypeLike, PyTree, Scalar
from refnn.numpy.promotion import as_float, constant
from refnn.numpy.reductions import scale_of
from refnn.ops.elementwise import widened
from refnn.optim.base import (
    GradientTransformation,
    OptState,
    cast,
    check_state,
    first_count,
    in_float32,
    map_updates,
    masked,
    next_count,
    stateless,
    zeros_like,
)
from refnn.optim.schedules import ScalarOrSchedule, Schedule


class ScaleByScheduleState(NamedTuple):
    count: Array  # type: ignore[assignment]


class WeightDecaySchedule(NamedTuple):
    count: Array  # type: ignore[assignment]


class TraceState(NamedTuple):
    trace: PyTree


def scale(step_size: Scalar) -> GradientTransformation:
    """Multiply the updates by `step_size`."""

    def scaled(updates: PyTree, _: PyTree) -> PyTree:
        # A number becomes an array once for all the usual leaves, and not once for each.
        factor = constant(step_size, FLOAT32, False) if type(step_size) is float else None

        def times(g: Array) -> Array:
            if factor is not None and g.type.dtype is FLOAT32 and not g.type.weak:
                return ops.multiply(factor, g)
            return jnp.multiply(step_size, g)

        return map_updates(times, updates)

    return stateless(scaled)


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by `step_size_fn(count)`, where the first update has the count 0."""
    if not callable(step_size_fn):
        raise TypeError(f"A schedule is a function of the count. For {step_size_fn}, use `scale`.")

    def scaled(updates: PyTree, _: PyTree, step_size: Scalar) -> PyTree:
        return map_updates(lambda g: _times(step_size, g), updates)

    return _scheduled(scaled, step_size_fn, ScaleByScheduleState)


def _scheduled(
    transform: Callable[[PyTree, PyTree, Scalar], PyTree],
    schedule: Schedule,
    state_type: type[ScaleByScheduleState | WeightDecaySchedule],
) -> GradientTransformation:
    """Like `stateless`, but count the steps, and pass `transform` the schedule's value too."""

    def update(updates: PyTree, state: OptState, params: PyTree = None) -> tuple[PyTree, OptState]:
        check_state(state, state_type)
        updates = transform(updates, params, schedule(state.count))
        return updates, state_type(next_count(state.count))

    return in_float32(GradientTransformation(lambda params: state_type(first_count()), update))


def trace(
    decay: Scalar, nesterov: bool = False, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformation:
    """Momentum: keep `t = g + decay * t`, and return it. `nesterov` looks one such step further."""

    def accumulate(g: Array, total: Array) -> Array:
        return g + decay * total

    def update(
        updates: PyTree, state: TraceState, params: PyTree = None
    ) -> tuple[PyTree, TraceState]:
        check_state(state, TraceState)
        totals = map_updates(accumulate, updates, state.trace)
        updates = map_updates(accumulate, updates, totals) if nesterov else totals
        return updates, TraceState(cast(totals, accumulator_dtype))

    def init(params: PyTree) -> TraceState:
        return TraceState(zeros_like(params, accumulator_dtype))

    return in_float32(GradientTransformation(init, update))


def global_norm(updates: PyTree) -> Array:
    """The Euclidean length of all the leaves, taken as one vector, in float32 or wider.

    >>> global_norm({"a": jnp.array([3.0]), "b": jnp.array([[4.0]])})
    Array(5., dtype=float32)
    """
    divisor, squares = _sum_of_squares(updates)
    return divisor * jnp.sqrt(squares)


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Shrink all the updates by one factor, if need be, so that `global_norm` is `max_norm`.

    A negative `max_norm` raises ValueError.
    """
    if isinstance(max_norm, Real) and not float(max_norm) >= 0:
        raise ValueError(f"max_norm is a length, so zero or more, not {max_norm}.")

    def clip(updates: PyTree, _: PyTree) -> PyTree:
        divisor, squares = _sum_of_squares(updates)
        short = divisor * jnp.sqrt(squares) <= max_norm
        norm = jnp.sqrt(jnp.where(short, 1, squares))  # the root of 0 has no derivative
        limit = jnp.where(short, 1, max_norm)

        def clipped(g: Array) -> Array:
            return jnp.where(short, g, (g / divisor / norm * limit).astype(as_float(g).dtype))

        return map_updates(clipped, updates)

    return stateless(clip)


def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0, mask: PyTree = None
) -> GradientTransformation:
    """Add `weight_decay * params` to the updates, where `mask` (see `masked`) is true.

    `weight_decay` may be a schedule. An `update` without `params` raises ValueError.
    """
    if mask is not None:
        return masked(add_decayed_weights(weight_decay), mask)
    if callable(weight_decay):
        return _scheduled(_decayed, weight_decay, WeightDecaySchedule)
    return stateless(lambda updates, params: _decayed(updates, params, weight_decay))


def _decayed(updates: PyTree, params: PyTree, rate: Scalar) -> PyTree:
    if params is None:
        raise ValueError(
            "Weight decay needs the parameters. Pass them: `update(gradients, state, params)`."
        )
    return map_updates(lambda g, p: g + _times(rate, p), updates, params)


def _times(rate: Scalar, x: Array) -> Array:
    """`rate * x`, in the dtype of a float `x` even if a schedule's is wider."""
    return jnp.asarray(rate, as_float(x).dtype) * x


def _sum_of_squares(updates: PyTree) -> tuple[Array, Array]:
    """Return a divisor that keeps the squares in range, and their sum after dividing by it."""
    leaves = [widened(as_float(g)) for g in tree.leaves(updates)] or [jnp.zeros(())]
    peaks = [jnp.max(abs(g)) for g in leaves if g.size] or [jnp.float32(0)]
    divisor = scale_of(functools.reduce(jnp.maximum, peaks))
    return divisor, functools.reduce(jnp.add, [jnp.square(g / divisor).sum() for g in leaves])
