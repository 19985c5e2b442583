"""What the ordinary, transposed and depthwise convolutions share: all but their kernel's shape."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer, TruncatedNormal
from refnn.lax.convolution import ConvDimensionNumbers, convolve
from refnn.layers.basic import parameter_dtype
from refnn.layers.data_formats import get_channel_index
from refnn.modules.context import get_parameter
from refnn.modules.methods import transparent
from refnn.modules.module import Module
from refnn.pad import per_axis


class Convolution(Module):
    """The settings of any convolution layer."""

    def __init__(
        self,
        num_spatial_dims: int,
        kernel_shape: Any,
        stride: Any,
        with_bias: bool,
        w_init: Initializer | None,
        b_init: Initializer | None,
        data_format: str,
        mask: ArrayLike | None,
        name: str | None,
    ) -> None:
        super().__init__(name=name)
        if num_spatial_dims < 1:
            raise ValueError(
                "There are only convolution operations for `num_spatial_dims` greater than 0, "
                f"and it is {num_spatial_dims}. With no spatial axis, use Linear."
            )
        n = self.num_spatial_dims = num_spatial_dims
        self.kernel_shape: Shape = per_axis(kernel_shape, n, "kernel_shape")
        self.stride: Shape = per_axis(stride, n, "stride")
        self.with_bias, self.w_init, self.b_init = with_bias, w_init, b_init or jnp.zeros
        self.mask = mask
        self.data_format, self.channel_index = data_format, get_channel_index(data_format)
        data = (0, n + 1, *range(1, n + 1)) if self.channel_index == -1 else tuple(range(n + 2))
        self.dimension_numbers = ConvDimensionNumbers(data, (n + 1, n, *range(n)), data)

    @transparent
    def _product(self, x: Array, w: Array, *steps: Any, fill: float = 0) -> Array:
        """A step of its own, so that a quantized layer can replace it."""
        return convolve(x, jnp.asarray(w), self.dimension_numbers, *steps, fill=fill)


def of_rank(general: Callable[..., None], data_format: str) -> Callable[..., None]:
    """Make an `__init__` from one that takes `num_spatial_dims`, for the rank of `data_format`.

    It has the other arguments, in their order, and `data_format` as its default format.
    """
    this, _, *others = inspect.signature(general).parameters.values()
    others = [p.replace(default=data_format) if p.name == "data_format" else p for p in others]
    format_position = [p.name for p in others].index("data_format")

    def __init__(self: Convolution, *args: Any, **kwargs: Any) -> None:
        if len(args) <= format_position:
            kwargs.setdefault("data_format", data_format)
        general(self, len(data_format) - len("NC"), *args, **kwargs)

    vars(__init__)["__signature__"] = inspect.Signature([this, *others])
    return __init__


def with_batch(layer: Convolution, x: Array, kind: str) -> Array:
    """Return `x`, as a batch of one if it is a single example."""
    rank = layer.num_spatial_dims + 2
    if x.ndim not in (rank - 1, rank):
        raise ShapeError(
            f"Input to {kind} needs to have rank in {[rank - 1, rank]}, but input has shape "
            f"{x.shape}. It takes an optional batch axis, {rank - 2} spatial and one of channels. "
            "For one channel write `x[..., None]`, and for more batch axes use BatchApply."
        )
    return x if x.ndim == rank else x[None]


def get_kernel(layer: Convolution, x: Array, channels: Shape, inputs_per_output: int) -> Array:
    """Return the parameter `w`, of shape `[*kernel_shape, *channels]`, times any mask."""
    shape = (*layer.kernel_shape, *channels)
    if layer.mask is not None and jnp.shape(layer.mask) != shape:
        raise ShapeError(
            "Mask needs to have the same shape as weights. Shapes are: "
            f"{jnp.shape(layer.mask)} for the mask, and {shape}. Use `broadcast_to`."
        )
    fan_in = math.prod(layer.kernel_shape) * inputs_per_output
    w_init = layer.w_init or TruncatedNormal(1 / math.sqrt(max(1, fan_in)))
    w = get_parameter("w", shape, parameter_dtype(x), w_init)
    return w if layer.mask is None else jnp.asarray(w) * layer.mask


def add_bias(layer: Convolution, y: Array) -> Array:
    """Add the parameter `b`, if the layer has one, to each channel."""
    if not layer.with_bias:
        return y
    trailing = (1,) * layer.num_spatial_dims if layer.channel_index == 1 else ()
    b: Array = get_parameter("b", (y.shape[layer.channel_index], *trailing), y.dtype, layer.b_init)
    return y + b
