"""The nonlinear functions as layers.

Each is a Serial of the function between two shape assertions, so its weights and state are
`((), (), ())`. That nesting is Trax's, and the layers after it get their keys by position.
"""

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, Function
from refnn.numpy.promotion import as_float
from refnn.ops.elementwise import to_dtype, widened
from refnn.stack.assertions import assert_shape
from refnn.stack.base import Layer
from refnn.stack.routing import unary

__all__ = [
    "Relu", "ParametricRelu", "LeakyRelu", "Elu", "Selu", "Gelu", "FastGelu", "Sigmoid", "Tanh",
    "HardSigmoid", "HardTanh", "Softplus", "Exp", "Log", "Swish", "Glu", "ThresholdedLinearUnit",
]  # fmt: skip


@assert_shape("...->...")
def _elementwise(name: str, f: Function, **options: object) -> Layer:
    return unary(name, f, **options)


def Relu() -> Layer:
    """`max(x, 0)`.

    >>> Relu()(jnp.array([-1.0, 2.0]))
    Array([0., 2.], dtype=float32)
    """
    return _elementwise("Relu", nn.relu)


def ParametricRelu(a: float = 1.0) -> Layer:
    """`max(a * x, 0)`. Despite the name `a` isn't learned, and isn't the slope below 0."""
    return _elementwise("ParametricRelu", _parametric_relu, a=a)


def LeakyRelu(a: float = 0.01) -> Layer:
    """x from 0 up, and `a * x` below."""
    return _elementwise("LeakyRelu", nn.leaky_relu, negative_slope=a)


def Elu(a: float = 1.0) -> Layer:
    """x above 0, and `a * (exp(x) - 1)` from 0 down."""
    return _elementwise("Elu", nn.elu, alpha=a)


def Selu(alpha: float = 1.6732632423543772, lmbda: float = 1.0507009873554805) -> Layer:
    """`lmbda` times `Elu(alpha)`."""
    return _elementwise("Selu", _selu, alpha=alpha, lmbda=lmbda)


def Gelu() -> Layer:
    """x times the probability that a standard normal is below x."""
    return _elementwise("Gelu", nn.gelu, approximate=False)


def FastGelu() -> Layer:
    """`Gelu`, estimated with tanh."""
    return _elementwise("FastGelu", nn.gelu)


def Sigmoid() -> Layer:
    """`1 / (1 + exp(-x))`."""
    return _elementwise("Sigmoid", _on_floats, function=nn.sigmoid)


def Tanh() -> Layer:
    """The hyperbolic tangent."""
    return _elementwise("Tanh", jnp.tanh)


def HardSigmoid() -> Layer:
    """`x + 1`, clipped to [0, 1]. So it rises between -1 and 0, and is no fit to `Sigmoid`."""
    return _elementwise("HardSigmoid", _hard_sigmoid)


def HardTanh() -> Layer:
    """x, clipped to [-1, 1]. Its derivative is a half at both corners."""
    return _elementwise("HardTanh", _hard_tanh)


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
    return _elementwise("Swish", _on_floats, function=nn.silu)


@assert_shape("...a->...b")
def Glu() -> Layer:
    """The first half of the last axis, whose size must be even, times the sigmoid of the second."""
    return unary("Glu", _on_floats, function=nn.glu)


class ThresholdedLinearUnit(Layer):
    """`max(x, threshold)`. Its one weight is the threshold, which starts at 0."""

    def init_weights_and_state(self, input_signature: object) -> None:
        self.weights = jnp.zeros((), jnp.float32)

    def forward(self, x: ArrayLike) -> Array:
        return jnp.maximum(x, self.weights)


def _on_floats(x: ArrayLike, function: Function) -> Array:
    y: Array = function(as_float(x))
    return y


def _parametric_relu(x: ArrayLike, a: float) -> Array:
    return jnp.maximum(jnp.multiply(a, x), 0.0)


def _selu(x: ArrayLike, alpha: float, lmbda: float) -> Array:
    x = as_float(x)
    return to_dtype(lmbda * nn.elu(widened(x), alpha), x.dtype)


def _hard_sigmoid(x: ArrayLike) -> Array:
    return jnp.maximum(0, jnp.minimum(1, jnp.add(x, 1)))


def _hard_tanh(x: ArrayLike) -> Array:
    return jnp.maximum(-1, jnp.minimum(1, x))
