"""A depthwise convolution filters each channel alone: it has as many groups as channels."""

from collections.abc import Callable, Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.lax.convolution import Padding, Sliding
from refnn.layers.convolution import Convolution, add_bias, get_kernel, of_rank
from refnn.modules.methods import transparent
from refnn.modules.module import Module
from refnn.pad import per_axis


class DepthwiseConvND(Convolution):
    """Gives each of `C` channels `channel_multiplier` filters, whose outputs stand side by side.

    `w` is `[*kernel_shape, 1, C * channel_multiplier]`. The input must have its batch axis, and
    `padding` is a name or a (before, after) pair for each axis. The rest is as in `ConvND`.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     hk.DepthwiseConv1D(2, 1, w_init=jnp.ones)([[[1.0, 5.0]]]).tolist()
    [[[1.0, 1.0, 5.0, 5.0]]]
    """

    def __init__(
        self,
        num_spatial_dims: int,
        channel_multiplier: int,
        kernel_shape: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        rate: int | Sequence[int] = 1,
        padding: Padding = "SAME",
        with_bias: bool = True,
        w_init: Initializer | None = None,
        b_init: Initializer | None = None,
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> None:
        n = num_spatial_dims
        super().__init__(
            n, kernel_shape, stride, with_bias, w_init, b_init, data_format, None, name
        )
        self.channel_multiplier, self.padding = channel_multiplier, padding
        self.lhs_dilation = (1,) * n
        self.rhs_dilation: tuple[int, ...] = per_axis(rate, n, "rate")

    def __call__(self, inputs: ArrayLike) -> Array:
        x = jnp.asarray(inputs)
        if x.ndim != self.num_spatial_dims + 2:
            raise ShapeError(
                f"The input must have a batch axis, {self.num_spatial_dims} spatial and one of "
                f"channels, but its shape is {x.shape}. For a single example, write `x[None]`."
            )
        channels = x.shape[self.channel_index]
        w = get_kernel(self, x, (1, channels * self.channel_multiplier), 1)
        steps = self.stride, self.padding, self.lhs_dilation, self.rhs_dilation
        sliding = Sliding.of(x.shape, w.shape, self.dimension_numbers, *steps, channels)
        return add_bias(self, self._product(x, w, sliding))


class DepthwiseConv1D(DepthwiseConvND):
    """`DepthwiseConvND` over sequences, by default `[N, W, C]`."""

    __init__ = of_rank(DepthwiseConvND.__init__, "NWC")


class DepthwiseConv2D(DepthwiseConvND):
    """`DepthwiseConvND` over images, by default `[N, H, W, C]`."""

    __init__ = of_rank(DepthwiseConvND.__init__, "NHWC")


class DepthwiseConv3D(DepthwiseConvND):
    """`DepthwiseConvND` over volumes, by default `[N, D, H, W, C]`."""

    __init__ = of_rank(DepthwiseConvND.__init__, "NDHWC")


class SeparableDepthwiseConv2D(Module):
    """A `DepthwiseConv2D` with a kernel of one column, and then another with one row.

    The first has the multiplier and the stride, the second the bias, and both have the padding.
    Channels never mix: this is not the depthwise and pointwise pair of MobileNet.
    """

    def __init__(
        self,
        channel_multiplier: int,
        kernel_shape: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: Padding = "SAME",
        with_bias: bool = True,
        w_init: Initializer | None = None,
        b_init: Initializer | None = None,
        data_format: str = "NHWC",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        height, width = per_axis(kernel_shape, 2, "kernel_shape")
        shared = {"padding": padding, "w_init": w_init, "data_format": data_format}
        self._down = self._part(first=True)(
            channel_multiplier, [height, 1], stride, with_bias=False, **shared
        )
        self._across = self._part(first=False)(
            1, [1, width], with_bias=with_bias, b_init=b_init, **shared
        )

    def __call__(self, inputs: ArrayLike) -> Array:
        return self._across(self._down(inputs))

    @transparent
    def _part(self, first: bool) -> Callable[..., DepthwiseConvND]:
        """What builds each of the two. A quantized layer replaces it."""
        kind: type[DepthwiseConvND] = DepthwiseConv2D
        return kind
