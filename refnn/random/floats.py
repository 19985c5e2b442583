"""Random floats: bits become a fraction in [0, 1), and a distribution's inverse CDF bends that."""

import math
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import FLOAT32, DType, as_dtype, is_float
from refnn.core.identities import stop_gradient
from refnn.ops.elementwise import scalar
from refnn.random.keys import as_key, as_shape, bits, fitted_shape

_FLOAT64, _UINT64 = np.dtype(np.float64), np.dtype(np.uint64)


def uniform(
    key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0
) -> Array:
    """Draw floats uniformly from [minval, maxval).

    The bounds broadcast to `shape`, and are differentiable. A dtype that isn't a float raises
    ValueError, as it does for the other draws of floats.

    >>> uniform(refnn.random.PRNGKey(42), (3,))
    Array([0.48870957, 0.6797972 , 0.6162715 ], dtype=float32)
    """
    key, dtype = as_key(key), _float_dtype(dtype)
    low, high = jnp.asarray(minval, dtype), jnp.asarray(maxval, dtype)
    shape = fitted_shape(as_shape(shape), minval=low.shape, maxval=high.shape)
    return jnp.maximum(low, _multiply_add(fractions(key, shape, dtype), high - low, low))


def normal(key: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Draw floats from the standard normal distribution."""
    unit = fractions(key, shape, dtype)
    just_above_minus_one = float(jnp.finfo(unit.dtype).eps) / 2 - 1  # erfinv(-1) is infinite
    return math.sqrt(2) * ops.erfinv(2 * unit + just_above_minus_one)


def truncated_normal(
    key: Any, lower: Any, upper: Any, shape: Any = None, dtype: Any = None
) -> Array:
    """Draw standard normal floats that lie strictly between `lower` and `upper`.

    The bounds broadcast to `shape`, which by default is theirs, and are differentiable.
    """
    key, dtype = as_key(key), _float_dtype(dtype)
    lower, upper = jnp.asarray(lower, dtype), jnp.asarray(upper, dtype)
    shape = fitted_shape(shape, lower=lower.shape, upper=upper.shape)
    mass = uniform(key, shape, dtype, ops.erf(lower / math.sqrt(2)), ops.erf(upper / math.sqrt(2)))
    # Rounding can carry a sample onto a bound, or past it.
    least = ops.nextafter(stop_gradient(lower), scalar(math.inf, lower))
    most = ops.nextafter(stop_gradient(upper), scalar(-math.inf, upper))
    return jnp.clip(math.sqrt(2) * ops.erfinv(mass), least, most)


def gumbel(key: Any, shape: Any = (), dtype: Any = None, mode: str | None = None) -> Array:
    """Draw floats from the standard Gumbel distribution.

    `mode="high"` spends twice the bits to reach twice as far into the upper tail.
    """
    key, dtype, shape = as_key(key), _float_dtype(dtype), as_shape(shape)
    tiny = float(jnp.finfo(dtype).tiny)  # keeps the logarithms finite
    if not is_high_precision("low" if mode is None else mode):
        return -jnp.log(-jnp.log(jnp.maximum(fractions(key, shape, dtype), tiny)))
    coarse, fine = fractions(key, (2, *shape), dtype)
    unit = jnp.where(coarse >= 0.5, coarse, coarse + float(jnp.finfo(dtype).eps) * fine + tiny)
    return -jnp.log(-jnp.log1p(-unit))


def fractions(key: Any, shape: Any, dtype: Any) -> Array:
    """Draw from [0, 1), in steps of the dtype's epsilon: one random bit for each of its digits."""
    key, dtype = as_key(key), _float_dtype(dtype)
    digits: int = jnp.finfo(dtype).nmant
    width = next(width for width in (8, 16, 32, 64) if width > digits)
    whole = bits(key, shape, f"uint{width}") >> width - digits
    return whole.astype(dtype) * math.ldexp(1, -digits)


def is_high_precision(mode: str) -> bool:
    if mode not in ("low", "high"):
        raise ValueError(f"mode must be 'low' or 'high', not {mode!r}.")
    return mode == "high"


def _float_dtype(spec: Any) -> DType:
    dtype = as_dtype(float if spec is None else spec)
    if not is_float(dtype):
        raise ValueError(
            f"This distribution draws floats, not {dtype}. For integers use `randint`. If it is "
            "a layer's initializer, cast the layer's input: `x.astype(float)`."
        )
    return dtype


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Return a * b + c as JAX's compiler does: rounded once in 32 and 64 bits, and twice in 16."""
    if a.dtype == FLOAT32:
        return (a.astype(_FLOAT64) * b + c).astype(FLOAT32)
    product = a * b
    total = product + c
    if a.dtype != _FLOAT64:
        return total
    # Nothing is wider than float64, so work out what each rounding lost, and add it back.
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost_in_product = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    c_as_added = total - product
    lost_in_sum = (product - (total - c_as_added)) + (c - c_as_added)
    return total + stop_gradient(lost_in_product + lost_in_sum)


def _halves(x: Array) -> tuple[Array, Array]:
    """Split a float64 into two parts so short that their products are exact."""
    high = ops.bitcast(ops.bitcast(x, dtype=_UINT64) >> 27 << 27, dtype=_FLOAT64)
    return high, x - high
