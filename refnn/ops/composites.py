"""The composites: what each one means, written in primitives.

Each takes its arguments in one layout, which the layers arrange. 16-bit floats are widened on the
way in and rounded once on the way out, which is what a fused kernel does too.
"""

import math

import numpy as np

from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.ops.composite import Composite, Trainable
from refnn.ops.elementwise import (
    binade,
    exp,
    log,
    maximum,
    ndtr,
    normal_density,
    only_where,
    rsqrt,
    scalar,
    sigmoid,
    sqrt,
    to_dtype,
    where,
    widened,
)
from refnn.ops.indexing import INT32, gather
from refnn.ops.linalg import matmul
from refnn.ops.reductions import max
from refnn.ops.shapes import broadcast, iota, reshape, sum, transpose
from refnn.ops.threefry import threefry

MASKED_LOGIT = -1e30


def _exponentials(x: Array) -> tuple[Array, Array, Array]:
    """Return x shifted along its last axis so that `exp` can't overflow, its exp, and their sum."""
    last = (x.ndim - 1,)
    shifted = x - stop_gradient(max(x, axes=last, keepdims=True))
    terms = exp(shifted)
    return shifted, terms, sum(terms, axes=last, keepdims=True)


def _standardized(
    x: Array, scale: Array, offset: Array, eps: float, axis: int
) -> tuple[Array, Array, Array]:
    if x.ndim != 2 or not x.shape[1:] == scale.shape == offset.shape:
        raise ShapeError(
            f"Expected [N, C], [C] and [C], not {x.type}, {scale.type}, {offset.type}."
        )
    wide, count = widened(x), x.shape[axis]
    mean = sum(wide, axes=(axis,), keepdims=True) / count
    centered = wide - mean
    variance = sum(centered * centered, axes=(axis,), keepdims=True) / count
    standard = centered * rsqrt(variance + eps)
    y = standard * to_dtype(scale, wide.dtype) + to_dtype(offset, wide.dtype)
    return to_dtype(y, x.dtype), mean.squeeze(axis), variance.squeeze(axis)


@Trainable
def relu(x: Array) -> Array:
    """max(x, 0), with derivative 0 at 0."""
    return where(x <= 0, scalar(0, x), x)


@Trainable
def gelu(x: Array) -> Array:
    """The tanh approximation of GELU. (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel."""
    wide = widened(x)
    u = math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide))
    return to_dtype(wide * sigmoid(2 * u), x.dtype)


@Trainable
def exact_gelu(x: Array) -> tuple[Array, Array]:
    """x times the probability that a standard normal is below x. Also its widened derivative."""
    wide = widened(x)
    below = ndtr(wide)
    return to_dtype(wide * below, x.dtype), below + wide * normal_density(wide)


@Trainable
def softmax(x: Array) -> Array:
    """exp(x), scaled so that the last axis sums to 1."""
    _, terms, total = _exponentials(widened(x))
    return to_dtype(terms / total, x.dtype)


@Trainable
def softmax_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """For logits [N, C] and integer labels [N]: the losses [N], and the widened probabilities."""
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ShapeError(
            f"Expected logits [N, C] and labels [N], not {logits.type}, {labels.type}."
        )
    shifted, terms, total = _exponentials(widened(logits))
    picked = gather(shifted, iota(size=len(labels), dtype=INT32), labels)
    return to_dtype(log(total).reshape(len(labels)) - picked, logits.dtype), terms / total


@Trainable
def batch_norm(x: Array, scale: Array, offset: Array, *, eps: float) -> tuple[Array, Array, Array]:
    """Standardize each column of x [N, C], then scale [C] and offset [C] it.

    Returns that, and the columns' widened means and variances.
    """
    return _standardized(x, scale, offset, eps, axis=0)


@Trainable
def layer_norm(x: Array, scale: Array, offset: Array, *, eps: float) -> tuple[Array, Array, Array]:
    """Standardize each row of x [N, C], then scale [C] and offset [C] it.

    Returns that, and the rows' widened means and variances.
    """
    return _standardized(x, scale, offset, eps, axis=1)


@Trainable
def shrink_rows(x: Array) -> tuple[Array, Array]:
    """Scale each row of x [N, C] below 2**33 by a power of two, so that its squares can be summed.

    Returns that, and the widened factors [N], which are 1 for all but huge rows.
    """
    if x.ndim != 2 or not x.shape[1]:
        raise ShapeError(f"Expected [N, C] with a column at least, not {x.type}.")
    wide = widened(x)
    peak = max(abs(stop_gradient(wide)), axes=(1,), keepdims=True)
    factors = 2.0**32 / maximum(binade(peak, np.finfo(wide.dtype)), scalar(2.0**32, wide))
    return to_dtype(wide * factors, x.dtype), factors.squeeze(1)


@Trainable
def attention(q: Array, k: Array, v: Array, mask: Array, *, scale: float) -> tuple[Array, Array]:
    """Average v [B, H, S, E], weighted by how well each q [B, H, T, D] matches each k [B, H, S, D].

    The boolean mask broadcasts to [B, H, T, S]. Returns [B, H, T, E], and the widened weights.
    """
    if not (
        q.ndim == k.ndim == v.ndim == mask.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]
    ):
        raise ShapeError(
            f"Expected four arrays [B, H, _, _], not {q.type}, {k.type}, {v.type}, {mask.type}."
        )
    logits = matmul(widened(q), transpose(widened(k), axes=(0, 1, 3, 2))) * scale
    # A finite floor, so that a query that may see no key averages them all rather than being NaN.
    masked = where(broadcast(mask, shape=logits.shape), logits, scalar(MASKED_LOGIT, logits))
    _, terms, total = _exponentials(masked)
    weights = terms / total
    return to_dtype(matmul(weights, widened(v)), q.dtype), weights


@Trainable
def dropout(x: Array, key: Array, *, rate: float) -> tuple[Array, Array]:
    """Zero x where `bernoulli(key, 1 - rate)` is false and scale up the rest. Also that mask."""
    words = threefry(key, iota(size=x.size, dtype=key.dtype))
    # The top 23 bits are the numerator of a uniform float32, over 2**23.
    threshold = math.ceil(float(np.float32(1 - rate)) * 2**23)
    kept = reshape((words[:, 0] ^ words[:, 1]) >> 9 < threshold, shape=x.shape)
    return to_dtype(only_where(kept, widened(x) / (1 - rate)), x.dtype), kept


@Composite
def adam_update(
    g: Array,
    mu: Array,
    nu: Array,
    mu_correction: Array,
    nu_correction: Array,
    *,
    b1: float,
    b2: float,
    eps: float,
    eps_root: float,
) -> tuple[Array, Array, Array]:
    """Adam's direction and its new moments, for g, mu and nu of one shape and dtype.

    The corrections are scalars of the widened dtype: 1 - b1**t and 1 - b2**t.
    """
    dtype, g = g.dtype, widened(g)
    mu = b1 * widened(mu) + (1 - b1) * g
    nu = b2 * widened(nu) + (1 - b2) * (g * g)
    direction = (mu / mu_correction) / (sqrt(nu / nu_correction + eps_root) + eps)
    return to_dtype(direction, dtype), to_dtype(mu, dtype), to_dtype(nu, dtype)
