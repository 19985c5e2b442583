"""Layers that slide a window over `[batch, *spatial, channels]`: convolutions and pools."""

import math
from collections.abc import Callable, Sequence

from refnn import lax, ops, random
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.lax.convolution import Padding, padding_widths
from refnn.layers.pooling import avg_pool, max_pool
from refnn.numpy.reductions import as_terms
from refnn.ops.elementwise import widened
from refnn.ops.windows import pad
from refnn.stack.base import Layer
from refnn.stack.initializers import NEARLY_ZERO, GlorotNormalInitializer, Initializer
from refnn.stack.routing import unary
from refnn.stack.shapes import ShapeDtype

__all__ = [
    "Conv", "CausalConv", "MaxPool", "SumPool", "AvgPool", "Conv1d", "ConvTranspose",
]  # fmt: skip

Reduce = Callable[[Array, Shape, Shape, str], Array]  # of (x, window, strides, padding)
_1D = "NWC", "WIO", "NWC"


class Conv(Layer):
    """Convolve with `filters` kernels, and add a bias. Its weights are `(w, b)`, or `w` alone.

    `dimension_numbers` names the axes of the input, the kernel and the output, and so sets the
    rank. If the batch comes first there may be several batch axes. `padding` is that of
    `lax.conv_general_dilated`. The kernel starts as Glorot's normal unless told otherwise.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: Padding = "VALID",
        dimension_numbers: Sequence[str] = ("NHWC", "HWIO", "NHWC"),
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = NEARLY_ZERO,
        use_bias: bool = True,
    ) -> None:
        super().__init__()
        kernel = dimension_numbers[1]
        if len(kernel_size) != len(kernel) - 2:
            raise ValueError(
                f"A kernel {kernel} has {len(kernel) - 2} spatial axes, but `kernel_size` is "
                f"{kernel_size}. For sequences, pass `dimension_numbers=('NWC', 'WIO', 'NWC')`."
            )
        self._filters, self._kernel_size, self._layout = filters, kernel_size, dimension_numbers
        self._strides, self._padding = strides or (1,) * len(kernel_size), padding
        glorot = GlorotNormalInitializer(kernel.index("O"), kernel.index("I"))
        self._kernel_initializer = kernel_initializer or glorot
        self._bias_initializer, self._use_bias = bias_initializer, use_bias

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        inputs, kernel, outputs = self._layout
        shape = input_signature.shape[len(self._extra_batch_axes(input_signature.shape)) :]
        channels = {"I": shape[inputs.index("C")], "O": self._filters}
        window = iter(self._kernel_size)
        w_shape = tuple(channels[axis] if axis in channels else next(window) for axis in kernel)
        b_shape = (self._filters,) + (1,) * len(outputs.partition("C")[2])
        w_key, b_key = random.split(self.rng)
        w = self._kernel_initializer(w_shape, w_key)
        self.weights = (w, self._bias_initializer(b_shape, b_key)) if self._use_bias else w

    def forward(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        w, b = self.weights if self._use_bias else (self.weights, None)
        batch = x.shape[: len(self._extra_batch_axes(x.shape)) + 1]
        x = x.reshape(math.prod(batch), *x.shape[len(batch) :])
        y = self._convolve(x, w)
        if len(batch) > 1:
            y = y.reshape(*batch, *y.shape[1:])
        return y if b is None else y + b

    def _convolve(self, x: Array, w: Array) -> Array:
        strides, padding = self._strides, self._padding
        return lax.conv_general_dilated(x, w, strides, padding, None, None, self._layout)

    def _extra_batch_axes(self, shape: Shape) -> Shape:
        inputs, _, outputs = self._layout
        extra = len(shape) - len(inputs)
        if extra < 0 or (extra and not inputs[0] == outputs[0] == "N"):
            raise ShapeError(
                f"The input must have the axes {inputs}, but its shape is {shape}. For one example "
                "write `x[None]`, and for one channel `x[..., None]`."
            )
        return shape[:extra]


class CausalConv(Conv):
    """A `Conv` of `[batch, time, channels]`, padded so that no step sees a later one."""

    def __init__(
        self,
        filters: int,
        kernel_width: int = 3,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = NEARLY_ZERO,
        use_bias: bool = True,
    ) -> None:
        initializers, padding = (kernel_initializer, bias_initializer), [(kernel_width - 1, 0)]
        super().__init__(filters, (kernel_width,), None, padding, _1D, *initializers, use_bias)


def Conv1d(
    filters: int,
    kernel_size: int,
    stride: int = 1,
    padding: Padding = "VALID",
    kernel_initializer: Initializer | None = None,
    bias_initializer: Initializer = NEARLY_ZERO,
    use_bias: bool = True,
) -> Conv:
    """A `Conv` of `[batch, time, channels]`."""
    initializers = kernel_initializer, bias_initializer
    return Conv(filters, (kernel_size,), (stride,), padding, _1D, *initializers, use_bias)


class ConvTranspose(Conv):
    """A `Conv` that spreads its input `strides` apart, as `lax.conv_transpose` does."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: Padding = "VALID",
        rhs_dilation: Sequence[int] | None = None,
        dimension_numbers: Sequence[str] = ("NHWC", "HWIO", "NHWC"),
        kernel_initialzer: Initializer | None = None,  # spelled as Trax's callers spell it
        bias_initializer: Initializer = NEARLY_ZERO,
    ) -> None:
        initializers = kernel_initialzer, bias_initializer
        super().__init__(filters, kernel_size, strides, padding, dimension_numbers, *initializers)
        self._dilation = rhs_dilation

    def _convolve(self, x: Array, w: Array) -> Array:
        return lax.conv_transpose(x, w, self._strides, self._padding, self._dilation, self._layout)


def MaxPool(
    pool_size: Sequence[int] = (2, 2), strides: Sequence[int] | None = None, padding: str = "VALID"
) -> Layer:
    """The largest element of each window. The strides default to 1, so windows overlap.

    `pool_size` and `strides` have a size for each spatial axis. `padding` is "VALID" or "SAME".

    >>> MaxPool((2,))(jnp.array([[[3], [1], [4]]])).tolist()
    [[[3], [4]]]
    """
    return _pool("MaxPool", max_pool, pool_size, strides, padding)


def AvgPool(
    pool_size: Sequence[int] = (2, 2), strides: Sequence[int] | None = None, padding: str = "VALID"
) -> Layer:
    """The mean of each window, padding left out. The arguments are those of `MaxPool`."""
    return _pool("AvgPool", avg_pool, pool_size, strides, padding)


def SumPool(
    pool_size: Sequence[int] = (2, 2), strides: Sequence[int] | None = None, padding: str = "VALID"
) -> Layer:
    """The sum of each window. The arguments are those of `MaxPool`."""
    return _pool("SumPool", _sum_pool, pool_size, strides, padding)


def _sum_pool(x: Array, window: Shape, strides: Shape, padding: str) -> Array:
    x = as_terms(x, None, promote_integers=True)
    padded = pad(widened(x), padding_widths(padding, x.shape, window, strides))
    return ops.sum_pool(padded, window=window, strides=strides).astype(x.dtype)


def _pool(
    kind: str, reduce: Reduce, size: Sequence[int], strides: Sequence[int] | None, padding: str
) -> Layer:
    name, steps = f"{kind}{size}".replace(" ", ""), strides or (1,) * len(size)
    return unary(name, _pooled, reduce=reduce, size=size, steps=steps, padding=padding)


def _pooled(x: ArrayLike, reduce: Reduce, size: Shape, steps: Shape, padding: str) -> Array:
    x = jnp.asarray(x)
    if not x.ndim - 2 == len(size) == len(steps):
        raise ShapeError(
            f"The input {x.shape} is [batch, *spatial, channels]. Give `pool_size` and `strides` "
            f"one size for each spatial axis, unlike {size} and {steps}."
        )
    if not isinstance(padding, str):
        raise ValueError(f"Pooling takes the padding 'SAME' or 'VALID', not {padding}.")
    return reduce(x, (1, *size, 1), (1, *steps, 1), padding.upper())
