"""A convolution is one small affine map, applied to every window of its input."""

from collections.abc import Sequence
from typing import Any

from refnn import lax, pad
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.lax.convolution import Padding
from refnn.layers.convolution_parts import Convolution, add_bias, get_kernel, of_rank, with_batch


class ConvND(Convolution):
    """`y[n, p, o] = b[o] + sum(padded[n, p * stride + k * rate, i] * w[k, i, o] for k, i)`.

    The input is `[N, *spatial, C]`, or `[N, C, *spatial]` if `data_format` says so, and the batch
    axis may be absent. `w` is `[*kernel_shape, C / feature_group_count, output_channels]` in
    either format, and is multiplied by `mask` if there is one. `padding` is "SAME", "VALID",
    (before, after) widths, or functions like those of `refnn.pad`. A size, stride, rate or padding
    is one value for all spatial axes, or one for each.

    A wrong rank, mask or group count, or a kernel larger than the padded input, raises ValueError.

    >>> import refnn as hk
    >>> with hk.new_context(rng=0) as context:
    ...     hk.Conv2D(16, kernel_shape=3, stride=2)(jnp.ones([8, 28, 28, 1])).shape
    (8, 14, 14, 16)
    >>> hk.tree.map(jnp.shape, context.collect_params())
    {'conv2_d': {'b': (16,), 'w': (3, 3, 1, 16)}}
    """

    def __init__(
        self,
        num_spatial_dims: int,
        output_channels: int,
        kernel_shape: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        rate: int | Sequence[int] = 1,
        padding: Padding | pad.Widths | pad.PadFn | Sequence[pad.PadFn] = "SAME",
        with_bias: bool = True,
        w_init: Initializer | None = None,
        b_init: Initializer | None = None,
        data_format: str = "channels_last",
        mask: ArrayLike | None = None,
        feature_group_count: int = 1,
        name: str | None = None,
    ) -> None:
        n = num_spatial_dims
        super().__init__(
            n, kernel_shape, stride, with_bias, w_init, b_init, data_format, mask, name
        )
        self.output_channels, self.feature_group_count = output_channels, feature_group_count
        self.lhs_dilation = (1,) * n
        self.kernel_dilation: tuple[int, ...] = pad.per_axis(rate, n, "rate")
        self.padding = _name_or_widths(padding, self.kernel_shape, self.kernel_dilation)

    def __call__(self, inputs: ArrayLike, *, precision: lax.Precision | str | None = None) -> Array:
        inputs = jnp.asarray(inputs)
        x = with_batch(self, inputs, "ConvND")
        channels, groups = x.shape[self.channel_index], self.feature_group_count
        if groups < 1 or channels % groups or self.output_channels % groups:
            raise ShapeError(
                f"feature_group_count={groups} must divide both the {channels} channels of the "
                f"input {inputs.shape} and the {self.output_channels} output channels."
            )
        w = get_kernel(self, x, (channels // groups, self.output_channels), channels // groups)
        sliding = self.stride, self.padding, self.lhs_dilation, self.kernel_dilation
        y = add_bias(self, self._product(x, w, *sliding, groups))
        return y if y.ndim == inputs.ndim else y[0]


class Conv1D(ConvND):
    """`ConvND` over sequences, by default `[N, W, C]`."""

    __init__ = of_rank(ConvND.__init__, "NWC")


class Conv2D(ConvND):
    """`ConvND` over images, by default `[N, H, W, C]`."""

    __init__ = of_rank(ConvND.__init__, "NHWC")


class Conv3D(ConvND):
    """`ConvND` over volumes, by default `[N, D, H, W, C]`."""

    __init__ = of_rank(ConvND.__init__, "NDHWC")


def _name_or_widths(padding: Any, kernel_shape: Sequence[int], rate: Sequence[int]) -> Padding:
    if isinstance(padding, str):
        return padding.upper()
    if pad.is_padfn(padding):
        return pad.create_from_padfn(padding, kernel_shape, rate, len(rate))
    return pad.create_from_tuple(padding, len(rate))
