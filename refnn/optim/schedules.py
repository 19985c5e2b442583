"""A schedule is a function from the count of steps taken so far to a number.

It computes with arrays and never branches on the count, so it can run under `jit`.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from refnn import numpy as jnp
from refnn.core.typing import Scalar

Schedule: TypeAlias = Callable[[Scalar], Scalar]
ScalarOrSchedule: TypeAlias = Scalar | Schedule


def constant_schedule(value: Scalar) -> Schedule:
    """Always `value`."""
    return lambda count: value


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """Wait `transition_begin` steps, move in a straight line to `end_value`, and stay there.

    With no `transition_steps` it stays at `init_value`.

    >>> [linear_schedule(1.0, 0.0, 4)(count).item() for count in range(6)]
    [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    if transition_steps <= 0:
        return constant_schedule(init_value)

    def schedule(count: Scalar) -> Scalar:
        taken = jnp.clip(count - max(transition_begin, 0), 0, transition_steps)
        return (init_value - end_value) * (1 - taken / transition_steps) + end_value

    return schedule


def cosine_decay_schedule(
    init_value: Scalar, decay_steps: int, alpha: Scalar = 0.0, exponent: Scalar = 1.0
) -> Schedule:
    """Fall along half a cosine wave, raised to `exponent`, to `alpha * init_value`, and stay there.

    `decay_steps` that isn't positive raises ValueError.
    """
    if not decay_steps > 0:
        raise ValueError(f"decay_steps must be positive, not {decay_steps}.")

    def schedule(count: Scalar) -> Scalar:
        angle = math.pi * jnp.minimum(count, float(decay_steps)) / decay_steps
        return init_value * ((1 - alpha) * (0.5 * (1 + jnp.cos(angle))) ** exponent + alpha)

    return schedule


def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: int,
    decay_steps: int,
    end_value: Scalar = 0.0,
    exponent: Scalar = 1.0,
) -> Schedule:
    """Rise in a straight line to `peak_value`, then fall along a cosine to `end_value`.

    `decay_steps` includes the warm-up, and raises ValueError unless it is the larger.
    """
    if not decay_steps > warmup_steps:
        raise ValueError(
            f"decay_steps ({decay_steps}) counts the warm-up too, so it must exceed warmup_steps "
            f"({warmup_steps})."
        )
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    alpha = end_value / peak_value if peak_value else 0.0
    fall = cosine_decay_schedule(peak_value, decay_steps - warmup_steps, alpha, exponent)
    return lambda count: jnp.where(count < warmup_steps, rise(count), fall(count - warmup_steps))
