"""Pooling reduces each window to one number. Padding takes no part in the result."""

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, Shape, is_float
from refnn.core.errors import RefnnDeprecationWarning, ShapeError, warn
from refnn.core.typing import ArrayLike
from refnn.lax.convolution import padding_widths
from refnn.modules.module import Module
from refnn.numpy.promotion import as_number, float_dtype
from refnn.numpy.shapes import as_axis
from refnn.ops.elementwise import to_dtype, widened
from refnn.ops.windows import pad

Sizes: TypeAlias = int | Sequence[int]


def max_pool(
    value: ArrayLike,
    window_shape: Sizes,
    strides: Sizes,
    padding: str,
    channel_axis: int | None = -1,
) -> Array:
    """Return the largest element of each window. Among equals, the first gets the gradient.

    `window_shape` and `strides` give the sizes of the last axes, channels included, and earlier
    axes get 1: `(2, 2, 1)` suits `[..., H, W, C]`. Only sizes for all the axes may pool
    `channel_axis`, so `(2, 2)` on images raises ValueError. A single number stands for every axis
    but the first and `channel_axis`, and unless it is 1 gives a DeprecationWarning. `padding` is
    "SAME" or "VALID". Any other, or a window larger than the padded input, raises ValueError.

    >>> max_pool([3, 1, 4, 1, 5], [2], [2], "SAME").tolist()
    [3, 4, 5]
    """
    x = jnp.asarray(value)
    widths, sliding = _plan(x, window_shape, strides, padding, channel_axis)
    lowest = -math.inf if is_float(x.dtype) else 0 if x.dtype == BOOL else jnp.iinfo(x.dtype).min
    return to_dtype(ops.max_pool(pad(as_number(x), widths, lowest), **sliding), x.dtype)


def avg_pool(
    value: ArrayLike,
    window_shape: Sizes,
    strides: Sizes,
    padding: str,
    channel_axis: int | None = -1,
) -> Array:
    """Return the mean of each window, over the elements that aren't padding.

    The arguments are those of `max_pool`. Integers give floats.

    >>> avg_pool([3, 1, 4, 1, 5], [2], [2], "SAME").tolist()
    [2.0, 2.5, 5.0]
    """
    x = jnp.asarray(value)
    widths, sliding = _plan(x, window_shape, strides, padding, channel_axis)
    terms = widened(x) if is_float(x.dtype) else to_dtype(x, jnp.float64.dtype)  # for exact sums
    totals = ops.sum_pool(pad(terms, widths), **sliding)
    counts: Array | int = math.prod(sliding["window"])
    if any(map(any, widths)):
        shape = [size if window > 1 else 1 for size, window in zip(x.shape, sliding["window"])]
        counts = ops.sum_pool(pad(jnp.ones(shape, totals.dtype), widths), **sliding)
    return to_dtype(totals / counts, float_dtype(x.dtype))


class _Pool(Module):
    def __init__(
        self,
        window_shape: Sizes,
        strides: Sizes,
        padding: str,
        channel_axis: int | None = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.window_shape, self.strides = window_shape, strides
        self.padding, self.channel_axis = padding, channel_axis


class MaxPool(_Pool):
    """`max_pool` as a module."""

    def __call__(self, value: ArrayLike) -> Array:
        return max_pool(value, self.window_shape, self.strides, self.padding, self.channel_axis)


class AvgPool(_Pool):
    """`avg_pool` as a module."""

    def __call__(self, value: ArrayLike) -> Array:
        return avg_pool(value, self.window_shape, self.strides, self.padding, self.channel_axis)


def _plan(
    x: Array, window_shape: Sizes, strides: Sizes, padding: str, channel_axis: int | None
) -> tuple[list[tuple[int, int]], dict[str, Shape]]:
    """Return the padding of each axis, and the parameters of the primitive."""
    if padding not in ("SAME", "VALID"):
        raise ValueError(f"Invalid padding {padding!r}: pooling takes 'SAME' or 'VALID'.")
    if any(isinstance(sizes, int) and sizes != 1 for sizes in (window_shape, strides)):
        warn(
            "A single number as `window_shape` or `strides` skips the first axis, which under vmap "
            "is no batch axis. Give the sizes of one example instead, such as (2, 2, 1) for 2.",
            RefnnDeprecationWarning,
        )
    window = _for_each_axis(x, window_shape, channel_axis, "window_shape")
    steps = _for_each_axis(x, strides, channel_axis, "strides")
    return padding_widths(padding, x.shape, window, steps), {"window": window, "strides": steps}


def _for_each_axis(x: Array, sizes: Sizes, channel_axis: int | None, name: str) -> Shape:
    if isinstance(sizes, int):
        if channel_axis and abs(channel_axis) >= x.ndim:
            raise ValueError(
                f"Invalid channel axis {channel_axis}: an input of shape {x.shape} has no such "
                "axis after its batch axis. If it has no channels, pass `channel_axis=None`."
            )
        skipped = (0, channel_axis % x.ndim if channel_axis else 0)
        sizes = [1 if axis in skipped else sizes for axis in range(x.ndim)]
    if len(sizes) > x.ndim or min(sizes, default=1) < 1:
        raise ShapeError(
            f"To pool an input of shape {x.shape}, give at most {x.ndim} positive sizes for the "
            f"window and for the strides, not {sizes}."
        )
    given = tuple(map(operator.index, sizes))
    full = (1,) * (x.ndim - len(given)) + given
    if len(given) < x.ndim and channel_axis is not None:
        channels = as_axis(channel_axis, x.ndim)
        if full[channels] != 1:
            spatial = (*full[1 : channels + 1], 1, *full[channels + 1 :])
            raise ShapeError(
                f"`{name}={given}` belongs to the last axes of the input {x.shape}, so it would "
                f"pool the channels, on axis {channels}. Write {spatial} to leave them alone, or "
                f"{full} if you mean it. If there are no channels, pass `channel_axis=None`."
            )
    return full
