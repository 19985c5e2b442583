"""The composites: what each one means, written in primitives.

Each takes its arguments in one layout, which the layers arrange. 16-bit floats are widened on the
way in and rounded once on the way out, which is what a fused kernel does too.
"""

import math

from refnn.core.array import Array
from refnn.core.composite import Composite, Trainable
from refnn.core.dtypes import accumulator
from refnn.core.errors import ShapeError
from refnn.core.operation import stop_gradient
from refnn.ops.elementwise import exp, log, rsqrt, scalar, sigmoid, sqrt, to_dtype, where
from refnn.ops.indexing import INT32, gather
from refnn.ops.reductions import max
from refnn.ops.shapes import iota, sum


def _widened(x: Array) -> Array:
    return to_dtype(x, accumulator(x.dtype))


def _exponentials(x: Array) -> tuple[Array, Array, Array]:
    """Return x shifted along its last axis so that `exp` can't overflow, its exp, and their sum."""
    last = (x.ndim - 1,)
    shifted = x - stop_gradient(max(x, axes=last, keepdims=True))
    terms = exp(shifted)
    return shifted, terms, sum(terms, axes=last, keepdims=True)


@Trainable
def relu(x: Array) -> Array:
    """max(x, 0), with derivative 0 at 0."""
    return where(x <= 0, scalar(0, x), x)


@Trainable
def gelu(x: Array) -> Array:
    """The tanh approximation of GELU. (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel."""
    wide = _widened(x)
    u = math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide))
    return to_dtype(wide * sigmoid(2 * u), x.dtype)


@Trainable
def softmax(x: Array) -> Array:
    """exp(x), scaled so that the last axis sums to 1."""
    _, terms, total = _exponentials(_widened(x))
    return to_dtype(terms / total, x.dtype)


@Trainable
def softmax_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """For logits [N, C] and integer labels [N]: the losses [N], and the widened probabilities."""
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ShapeError(
            f"Expected logits [N, C] and labels [N], not {logits.type}, {labels.type}."
        )
    shifted, terms, total = _exponentials(_widened(logits))
    picked = gather(shifted, iota(size=len(labels), dtype=INT32), labels)
    return to_dtype(log(total).reshape(len(labels)) - picked, logits.dtype), terms / total


@Trainable
def batch_norm(x: Array, scale: Array, offset: Array, *, eps: float) -> tuple[Array, Array, Array]:
    """Standardize each column of x [N, C], then scale [C] and offset [C] it.

    Returns that, and the columns' widened means and variances.
    """
    if x.ndim != 2 or not x.shape[1:] == scale.shape == offset.shape:
        raise ShapeError(
            f"Expected [N, C], [C] and [C], not {x.type}, {scale.type}, {offset.type}."
        )
    wide = _widened(x)
    mean = sum(wide, axes=(0,), keepdims=False) / len(x)
    centered = wide - mean
    variance = sum(centered * centered, axes=(0,), keepdims=False) / len(x)
    gain = to_dtype(scale, wide.dtype) * rsqrt(variance + eps)
    return to_dtype(centered * gain + to_dtype(offset, wide.dtype), x.dtype), mean, variance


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
    dtype, g = g.dtype, _widened(g)
    mu = b1 * _widened(mu) + (1 - b1) * g
    nu = b2 * _widened(nu) + (1 - b2) * (g * g)
    direction = (mu / mu_correction) / (sqrt(nu / nu_correction + eps_root) + eps)
    return to_dtype(direction, dtype), to_dtype(mu, dtype), to_dtype(nu, dtype)
