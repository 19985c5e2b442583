"""A bias on its own, for adding after something other than a Linear."""

from collections.abc import Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.layers.basic import parameter_dtype
from refnn.modules.context import get_parameter
from refnn.modules.module import Module


class Bias(Module):
    """`x + b * multiplier`, where `b` varies along `bias_dims`: by default all but the batch axis.

    Raises ValueError if the input has fewer than two axes, if an example's shape isn't the
    `output_size` given, or if `bias_dims` names the batch axis or one that the input lacks.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     bias = hk.Bias(bias_dims=[1])
    ...     bias(jnp.ones([8, 3, 5])).shape, bias.bias_shape
    ((8, 3, 5), (3, 1))
    """

    def __init__(
        self,
        output_size: Sequence[int] | None = None,
        bias_dims: Sequence[int] | None = None,
        b_init: Initializer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.output_size, self.bias_dims, self.b_init = output_size, bias_dims, b_init or jnp.zeros
        self.input_size: Shape | None = None  # of one example, in the latest call
        self.bias_shape: Shape | None = None

    def __call__(self, inputs: ArrayLike, multiplier: ArrayLike | None = None) -> Array:
        x = jnp.asarray(inputs)
        if x.ndim < 2:
            raise ValueError(f"Bias takes a batch [N, ...], not {x.type}. Add an axis: `x[None]`.")
        if self.output_size is not None and x.shape[1:] != tuple(self.output_size):
            raise ValueError(
                f"`output_size` is {self.output_size}, but the examples of {x.type} have the shape "
                f"{x.shape[1:]}. Leave it out to accept that."
            )
        self.input_size, self.bias_shape = x.shape[1:], _bias_shape(x, self.bias_dims)
        b = get_parameter("b", self.bias_shape, parameter_dtype(x), self.b_init)
        return jnp.add(x, b if multiplier is None else b * multiplier)


def _bias_shape(x: Array, bias_dims: Sequence[int] | None) -> Shape:
    """The shape of `x` from the first of `bias_dims` on, with 1 along the other axes."""
    if bias_dims is None:
        return x.shape[1:]
    if not all(0 < abs(axis) < x.ndim for axis in bias_dims):
        raise ValueError(
            f"`bias_dims` is {bias_dims}, but may name only axes of {x.type} after the batch axis."
        )
    axes = [axis % x.ndim for axis in bias_dims]
    first = min(axes, default=x.ndim)
    return tuple(x.shape[axis] if axis in axes else 1 for axis in range(first, x.ndim))
