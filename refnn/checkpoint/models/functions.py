"""The functions of one array that a config names: activations, quantizers and the like.

Each table gives, for a name, what makes the function from the options that were saved with it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

from refnn import nn, quant
from refnn import numpy as jnp
from refnn.checkpoint.models.layer import Unary, Version
from refnn.core.array import Array
from refnn.ops.elementwise import widened
from refnn.quant import quantizers

Makers = Mapping[str, Callable[..., Unary]]
Axes = int | Sequence[int] | None

EPSILON = 1e-7  # Keras's guard against dividing by zero


def _sparsemax(x: Array, axis: int = -1) -> Array:
    """Project on the simplex. The threshold is the largest that any top k elements would need."""
    x = jnp.moveaxis(x, axis, -1)
    totals = jnp.cumsum(-jnp.sort(-x), -1)
    counts = jnp.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    return jnp.moveaxis(nn.relu(x - jnp.max((totals - 1) / counts, -1, keepdims=True)), -1, axis)


ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "celu": nn.celu,
    "elu": nn.elu,
    "exponential": jnp.exp,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "glu": nn.glu,
    "hard_shrink": lambda x, threshold=0.5: jnp.where(abs(x) > threshold, x, 0),
    "hard_sigmoid": nn.hard_sigmoid,
    "hard_silu": nn.hard_silu,
    "hard_tanh": nn.hard_tanh,
    "leaky_relu": functools.partial(nn.leaky_relu, negative_slope=0.2),
    "leaky_tanh": quant.leaky_tanh,
    "linear": nn.identity,
    "log_sigmoid": nn.log_sigmoid,
    "log_softmax": nn.log_softmax,
    "mish": nn.mish,
    "relu": nn.relu,
    "relu6": nn.relu6,
    "selu": nn.selu,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
    "soft_shrink": lambda x, threshold=0.5: x - jnp.clip(x, -threshold, threshold),
    "softmax": nn.softmax,
    "softplus": nn.softplus,
    "softsign": nn.soft_sign,
    "sparse_plus": nn.sparse_plus,
    "sparse_sigmoid": nn.sparse_sigmoid,
    "sparsemax": _sparsemax,
    "squareplus": nn.squareplus,
    "tanh": jnp.tanh,
    "tanh_shrink": lambda x: x - jnp.tanh(x),
}
_SYNONYMS = dict(
    swish="silu", hard_swish="hard_silu", softmax_v2="softmax", log_softmax_v2="log_softmax"
)

QUANTIZERS: Makers = {**quantizers.BY_NAME, "NoOp": quant.NoOp, "NoOpQuantizer": quant.NoOp}


def activation(name: str, version: Version) -> Unary | None:
    """Return the activation that this version of Keras knows by `name`, if there is one."""
    if name == "hard_sigmoid" and version < (3, 0):
        return lambda x: jnp.clip(0.2 * x + 0.5, 0, 1)
    return ACTIVATIONS.get(_SYNONYMS.get(name, name))


def _norm_between(
    min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: Axes = 0
) -> Unary:
    def constrain(w: Array) -> Array:
        norms = jnp.sqrt(jnp.sum(w * w, axis, keepdims=True))
        wanted = rate * jnp.clip(norms, min_value, max_value) + (1 - rate) * norms
        return w * (wanted / (norms + EPSILON))

    return constrain


CONSTRAINTS: Makers = {
    "MaxNorm": lambda max_value=2, axis=0: _norm_between(0, max_value, axis=axis),
    "MinMaxNorm": _norm_between,
    "NonNeg": lambda: nn.relu,
    "UnitNorm": lambda axis=0: _norm_between(1, 1, axis=axis),
    "WeightClip": quant.WeightClip,
    "weight_clip": quant.WeightClip,
}


def elastic(l1: float = 0.0, l2: float = 0.0) -> Unary:
    """The penalty l1 sum|x| + l2 sum(x**2). At 0 the slope of |x| is 0."""

    def penalty(x: Array) -> Array:
        x = widened(x)
        return jnp.sum(x * (l1 * jnp.sign(x) + l2 * x))

    return penalty


REGULARIZERS: Makers = dict.fromkeys(["L1", "L2", "L1L2"], elastic)


def unit_length(x: Array, axis: Axes, least_square: float) -> Array:
    """Scale `x` to a length of 1 along `axis`, unless it is nearly zero."""
    wide = widened(x)
    squares = jnp.sum(wide * wide, axis, keepdims=True)
    return (wide / jnp.sqrt(jnp.maximum(squares, least_square))).astype(x.dtype)
