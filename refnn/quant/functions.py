"""Steps and clips: the functions of one number that quantizers and binary networks are made of.

The steps look at a number's bits. Some hardware compares a subnormal as zero, and a weight must
not change its sign by moving from one backend to another.
"""

from refnn import lax, ops
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype
from refnn.core.typing import ArrayLike
from refnn.formats.quantizer import as_floats
from refnn.ops.elementwise import scalar


def sign(x: ArrayLike) -> Array:
    """Return -1 below zero and +1 elsewhere, -0 included. NaN stays NaN. The gradient is zero.

    >>> sign(jnp.array([-1e-40, -0.0, 0.0, 3.0, jnp.nan]))
    Array([-1.,  1.,  1.,  1., nan], dtype=float32)
    """
    x = as_floats(x, "sign")
    bits = ops.bitcast(x, dtype=as_dtype(f"u{x.itemsize}"))
    minus_zero = scalar(1 << (8 * x.itemsize - 1), bits)  # negative numbers' bits lie above it
    return one_or_nan(x) - 2 * (bits > minus_zero).astype(x.dtype)


def heaviside(x: ArrayLike) -> Array:
    """Return 1 above zero and 0 elsewhere. NaN stays NaN. The gradient is zero."""
    x = as_floats(x, "heaviside")
    bits = ops.bitcast(x, dtype=as_dtype(f"i{x.itemsize}"))
    return one_or_nan(x) * (bits > 0).astype(x.dtype)


def hard_tanh(x: ArrayLike) -> Array:
    """Clip to [-1, 1]. The gradient is 1 on that interval, ends included, and 0 elsewhere."""
    x = as_floats(x, "hard_tanh")
    return jnp.where(abs(x) <= 1, x, sign(x))


def leaky_tanh(x: ArrayLike, alpha: float = 0.2) -> Array:
    """Like `hard_tanh`, but with the slope `alpha` from ±1 outward. At ±1 the slopes add up.

    >>> leaky_tanh(jnp.array([-3.0, 0.5, 2.0]), alpha=0.5)
    Array([-2. ,  0.5,  1.5], dtype=float32)
    """
    x = as_floats(x, "leaky_tanh")
    return hard_tanh(x) + alpha * jnp.where(abs(x) >= 1, x - sign(x), 0)


def one_or_nan(x: Array) -> Array:
    """Return NaN where `x` is NaN, and 1 elsewhere. On a CPU this is much cheaper than `where`."""
    return jnp.minimum(jnp.maximum(lax.stop_gradient(x), 1), 1)
