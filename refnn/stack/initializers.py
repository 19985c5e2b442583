"""Here an initializer is a function of `(shape, key)`: it is handed its key, and draws none.

Each function below makes an initializer. Its arrays are float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from refnn import numpy as jnp
from refnn import random
from refnn.core.array import Array
from refnn.random.floats import TRUNCATED_STDDEV

__all__ = [
    "RandomNormalInitializer", "RandomUniformInitializer", "ScaledInitializer",
    "GlorotNormalInitializer", "GlorotUniformInitializer", "LeCunNormalInitializer",
    "LeCunUniformInitializer", "KaimingNormalInitializer", "KaimingUniformInitializer",
    "OrthogonalInitializer",
]  # fmt: skip

Initializer: TypeAlias = Callable[[Sequence[int], Array], Array]


def RandomNormalInitializer(stddev: float = 1e-2) -> Initializer:
    """Normal, with mean 0."""
    return partial(_normal, stddev)


def _normal(stddev: float, shape: Sequence[int], rng: Array) -> Array:
    return stddev * random.normal(rng, shape, jnp.float32)


def RandomUniformInitializer(lim: float = 1.0) -> Initializer:
    """Uniform on `[-lim, lim)`.

    >>> RandomUniformInitializer(0.5)((2,), random.PRNGKey(0))
    Array([0.447667  , 0.47857988], dtype=float32)
    """
    return partial(_uniform, lim)


def _uniform(lim: float, shape: Sequence[int], rng: Array) -> Array:
    return random.uniform(rng, shape, jnp.float32, -lim, lim)


def ScaledInitializer(
    out_dim: int, in_dim: int, scale: float, mode: str, distribution: str
) -> Initializer:
    """Mean 0 and variance `scale / fan`, where the fans are the sizes of `in_dim` and `out_dim`.

    No other axis counts, so a convolution starts larger than under `VarianceScaling`. A vector's
    length is both its fans. `mode` is "fan_in", "fan_out" or "fan_avg", and `distribution` is
    "normal", "truncated_normal" or "uniform". Anything else, or a `scale` that isn't positive,
    raises ValueError; an unknown distribution does so when it is drawn from.
    """
    if scale <= 0:
        raise ValueError(f"`scale` is a variance, so it must be positive, not {scale}.")
    if mode not in ("fan_in", "fan_out", "fan_avg"):
        raise ValueError(f"`mode` is 'fan_in', 'fan_out' or 'fan_avg', not {mode!r}.")
    return partial(_scaled, (in_dim, out_dim), scale, mode, distribution)


def _scaled(
    axes: tuple[int, int],
    scale: float,
    mode: str,
    distribution: str,
    shape: Sequence[int],
    rng: Array,
    nonreceptive_dims: object = None,  # it names axes that shouldn't count, and none does
) -> Array:
    fan_in, fan_out = (shape[axis if len(shape) != 1 else 0] for axis in axes)
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    variance = scale / max(1, fans[mode])

    def root(square: float) -> Array:  # rounded before the root, which decides the last bit
        return jnp.sqrt(jnp.asarray(square, jnp.float32))

    match distribution:
        case "uniform":
            return random.uniform(rng, shape, jnp.float32, -root(3 * variance), root(3 * variance))
        case "normal":
            return random.normal(rng, shape, jnp.float32) * root(variance)
        case "truncated_normal":
            z = random.truncated_normal(rng, -2, 2, shape, jnp.float32)
            return z * (root(variance) / TRUNCATED_STDDEV)
    raise ValueError(
        f"`distribution` is 'normal', 'truncated_normal' or 'uniform', not {distribution!r}."
    )


def GlorotNormalInitializer(out_dim: int = -1, in_dim: int = -2, scale: float = 1.0) -> Initializer:
    """Normal, with variance `scale` over the mean of the two fans."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_avg", "normal")


def GlorotUniformInitializer(
    out_dim: int = -1, in_dim: int = -2, scale: float = 1.0
) -> Initializer:
    """Uniform, with variance `scale` over the mean of the two fans."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_avg", "uniform")


def LeCunNormalInitializer(out_dim: int = -1, in_dim: int = -2, scale: float = 1.0) -> Initializer:
    """Normal, with variance `scale / fan_in`."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_in", "normal")


def LeCunUniformInitializer(out_dim: int = -1, in_dim: int = -2, scale: float = 1.0) -> Initializer:
    """Uniform, with variance `scale / fan_in`."""
    return ScaledInitializer(out_dim, in_dim, scale, "fan_in", "uniform")


def KaimingNormalInitializer(
    out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
    """Normal, with variance `2 / sqrt(1 + param**2) / fan_in`. `param` is a leaky ReLU's slope."""
    return LeCunNormalInitializer(out_dim, in_dim, 2 / math.hypot(1, param))


def KaimingUniformInitializer(
    out_dim: int = -1, in_dim: int = -2, param: float = 0.0
) -> Initializer:
    """Uniform, with the variance of `KaimingNormalInitializer`."""
    return LeCunUniformInitializer(out_dim, in_dim, 2 / math.hypot(1, param))


def OrthogonalInitializer(stddev: float = 1.0) -> Initializer:
    """`stddev` times a random orthogonal matrix, whose rows are all the axes but the last.

    Its columns are orthonormal, or its rows are if they are the fewer.
    """
    return partial(_orthogonal, stddev)


def _orthogonal(stddev: float, shape: Sequence[int], rng: Array) -> Array:
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    return stddev * random.orthogonal(rng, rows, (), jnp.float32, columns).reshape(shape)


# The defaults of the layers. A bias starts all but zero.
GLOROT_UNIFORM = GlorotUniformInitializer()
NEARLY_ZERO = RandomNormalInitializer(1e-6)
