"""A norm squares its elements, and a square can leave the range of a dtype that holds the norm.

So the elements are first divided by a number that brings the largest of them into a safe range.
"""

import math
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.identities import stop_gradient
from refnn.ops.elementwise import to_dtype, widened

# The squares of numbers from 1 / LARGE to LARGE, and any sum of those, are normal in float32.
LARGE = 2.0**32


def peak(x: Array, axes: Sequence[int] | None = None) -> Array:
    """The largest magnitude, as a constant. Any `axes` are kept, with size 1."""
    return jnp.max(abs(stop_gradient(x)), axes, keepdims=axes is not None, initial=0)


def safe_divisor(largest: Array, at_least: float = 0) -> Array:
    """What brings `largest` between `at_least` and LARGE. It is 1 if it is there, or can't be."""
    movable = jnp.isfinite(largest) & (largest > 0)
    return jnp.where(movable, largest / jnp.clip(largest, at_least, LARGE), 1)


def without_overflow(x: Array, axes: Sequence[int]) -> Array:
    """Shrink the slices of `x` along `axes` whose squares could overflow, and leave the others.

    It suits a function that ignores the size of its input, but for an `eps` that LARGE dwarfs.
    """
    if x.dtype.name not in ("bfloat16", "float32", "float64"):  # the others' squares fit float32
        return x
    excess = jnp.maximum(widened(peak(x, axes)) / LARGE, 1)
    halvings = jnp.ceil(jnp.log(excess) / math.log(2))  # since halving rounds nothing
    return x * to_dtype(0.5**halvings, x.dtype)
