"""The nonlinear functions as layers.

Each is a Serial of the function between two shape assertions, so its weights and state are
`((), (), ())`. That nesting is Trax's, and the layers after it get their keys by position.
"""

from collections.abc import Callable
from typing import Any

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.numpy.promotion import as_float
from refnn.stack.assertions import assert_shape
from refnn.stack.base import Fn, Layer


@assert_shape("...->...")
def _elementwise(name: str, f: Callable[[Any], Array]) -> Layer:
    return Fn(name, lambda x: f(x))  # Fn counts the arguments, and some of these have options


def Relu() -> Layer:
    """`max(x, 0)`.

    >>> Relu()(jnp.array([-1.0, 2.0]))
    Array([0., 2.], dtype=float32)
    """
    return _elementwise("Relu", nn.relu)


def ParametricRelu(a: float = 1.0) -> Layer:
    """`max(a * x, 0)`. Despite the name `a` isn't learned, and isn't the slope below 0."""
    return _elementwise("ParametricRelu", lambda x: jnp.maximum(jnp.multiply(a, x), 0.0))


def LeakyRelu(a: float = 0.01) -> Layer:
    """x from 0 up, and `a * x` below."""
    return _elementwise("LeakyRelu", lambda x: nn.leaky_relu(x, a))


def Elu(a: float = 1.0) -> Layer:
    """x above 0, and `a * (exp(x) - 1)` from 0 down."""
    return _elementwise("Elu", lambda x: nn.elu(x, a))


def Selu(alpha: float = 1.6732632423543772, lmbda: float = 1.0507009873554805) -> Layer:
    """`lmbda` times `Elu(alpha)`."""
    return _elementwise("Selu", lambda x: lmbda * nn.elu(x, alpha))


def Gelu() -> Layer:
    """x times the probability that a standard normal is below x."""
    return _elementwise("Gelu", lambda x: nn.gelu(x, approximate=False))


def FastGelu() -> Layer:
    """`Gelu`, estimated with tanh."""
    return _elementwise("FastGelu", nn.gelu)


def Sigmoid() -> Layer:
    """`1 / (1 + exp(-x))`."""
    return _elementwise("Sigmoid", lambda x: nn.sigmoid(as_float(x)))


def Tanh() -> Layer:
    """The hyperbolic tangent."""
    return _elementwise("Tanh", jnp.tanh)


def HardSigmoid() -> Layer:
    """`x + 1`, clipped to [0, 1]. So it rises between -1 and 0, and is no fit to `Sigmoid`."""
    return _elementwise("HardSigmoid", lambda x: jnp.maximum(0, jnp.minimum(1, jnp.add(x, 1))))


def HardTanh() -> Layer:
    """x, clipped to [-1, 1]. Its derivative is a half at both corners."""
    return _elementwise("HardTanh", lambda x: jnp.maximum(-1, jnp.minimum(1, x)))


def Softplus() -> Layer:
    """`log(1 + exp(x))`."""
    return _elementwise("Softplus", nn.softplus)


def Exp() -> Layer:
    """The exponential."""
    return _elementwise("Exp", jnp.exp)


def Log() -> Layer:
    """The natural logarithm."""
    return _elementwise("Log", jnp.log)


def Swish() -> Layer:
    """`x * sigmoid(x)`."""
    return _elementwise("Swish", lambda x: nn.silu(as_float(x)))


@assert_shape("...a->...b")
def Glu() -> Layer:
    """The first half of the last axis, whose size must be even, times the sigmoid of the second."""
    return Fn("Glu", lambda x: nn.glu(as_float(x)))
