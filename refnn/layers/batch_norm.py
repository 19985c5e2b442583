"""Batch normalization is one formula with two sources of statistics: the batch, or its history."""

import math
from collections.abc import Sequence
from typing import Any

from refnn import lax, ops
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.initializers import Initializer
from refnn.layers.averages import ExponentialMovingAverage
from refnn.layers.formats import get_channel_index
from refnn.modules.module import Module
from refnn.modules.parameters import get_parameter
from refnn.numpy.shapes import as_axes


class BatchNorm(Module):
    """`(x - mean) / sqrt(variance + eps) * scale + offset`.

    The statistics are taken over `axis`, by default every axis but the channels of `data_format`.
    They and the parameters have the input's shape, with 1 along those axes. Training uses the
    batch's own statistics, and adds them to the moving averages that evaluation uses.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     norm = hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.9, eps=0)
    ...     norm([[1.0], [3.0]], is_training=True).tolist()
    ...     norm([[5.0]], is_training=False).tolist()
    [[-1.0], [1.0]]
    [[3.0]]
    """

    def __init__(
        self,
        create_scale: bool,
        create_offset: bool,
        decay_rate: float,
        eps: float = 1e-5,
        scale_init: Initializer | None = None,
        offset_init: Initializer | None = None,
        axis: Sequence[int] | None = None,
        cross_replica_axis: str | Sequence[str] | None = None,
        cross_replica_axis_index_groups: Sequence[Sequence[int]] | None = None,
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        _check_initializer("scale", create_scale, scale_init)
        _check_initializer("offset", create_offset, offset_init)
        if cross_replica_axis is not None or cross_replica_axis_index_groups is not None:
            raise ValueError(
                "refnn has no named axes, so BatchNorm can't average over replicas. Leave out "
                "`cross_replica_axis` and its groups, and call the layer on the whole batch."
            )
        self.cross_replica_axis = self.cross_replica_axis_index_groups = None
        self.create_scale, self.scale_init = create_scale, scale_init or jnp.ones
        self.create_offset, self.offset_init = create_offset, offset_init or jnp.zeros
        self.eps, self.axis, self.channel_index = eps, axis, get_channel_index(data_format)
        self.mean_ema, self.var_ema = (
            ExponentialMovingAverage(decay_rate, name=f"{kind}_ema") for kind in ("mean", "var")
        )

    def __call__(
        self,
        inputs: Any,
        is_training: bool,
        test_local_stats: bool = False,
        scale: Any = None,
        offset: Any = None,
    ) -> Array:
        """Normalize `inputs`. With `test_local_stats`, evaluation uses the batch's statistics too.

        A `scale` or `offset` that the layer doesn't create may be passed, in any shape that
        broadcasts. Evaluating with no history raises ValueError: initialize in training mode.
        """
        x = jnp.asarray(inputs)
        axes = _all_but(self.channel_index, x.ndim) if self.axis is None else self.axis
        # As in Haiku, the parameters keep their size along an axis given as a negative number.
        shape = _collapsed(x.shape, axes)
        if self.create_scale:
            _check_absent("scale", scale)
            scale = get_parameter("scale", shape, x.dtype, self.scale_init)
        if self.create_offset:
            _check_absent("offset", offset)
            offset = get_parameter("offset", shape, x.dtype, self.offset_init)
        scale = jnp.asarray(1.0 if scale is None else scale)
        offset = jnp.asarray(0.0 if offset is None else offset)
        dtype = jnp.result_type(x.dtype, 1.0)  # the statistics of integers are floats

        if is_training or test_local_stats:
            y, mean, variance = _normalize(x.astype(dtype), axes, scale, offset, float(self.eps))
            if is_training:
                self.mean_ema(mean.astype(dtype))
                self.var_ema(variance.astype(dtype))
            return y
        mean, variance = (jnp.asarray(ema.average, dtype) for ema in (self.mean_ema, self.var_ema))
        gain = scale * lax.rsqrt(variance + float(self.eps))
        return jnp.add((x - mean) * gain, offset)


def _normalize(
    x: Array, axes: Sequence[int], scale: Array, offset: Array, eps: float
) -> tuple[Array, Array, Array]:
    """Return the layer's result by the batch's own statistics, and that mean and variance.

    `ops.batch_norm` does the arithmetic, on a table with a column for each mean.
    """
    axes = sorted(as_axes(axes, x.ndim))
    shape = tuple(_collapsed(x.shape, axes))
    if jnp.broadcast_shapes(shape, scale.shape, offset.shape) != shape:  # they vary within a column
        y, mean, variance = _normalize(x, axes, jnp.asarray(1.0), jnp.asarray(0.0), eps)
        return y * scale + offset, mean, variance

    leading = range(len(axes))
    rows, columns = math.prod(x.shape[axis] for axis in axes), math.prod(shape)
    dtype = jnp.result_type(x, scale, offset)
    x = jnp.moveaxis(x.astype(dtype), axes, leading)  # nothing moves if the channels are last
    scale, offset = (jnp.broadcast_to(v.astype(dtype), shape).ravel() for v in (scale, offset))
    y, mean, variance = ops.batch_norm.results(x.reshape(rows, columns), scale, offset, eps=eps)
    y = jnp.moveaxis(y.reshape(x.shape), leading, axes)
    return y, mean.reshape(shape), variance.reshape(shape)


def _all_but(channel_index: int, ndim: int) -> list[int]:
    return [axis for axis in range(ndim) if channel_index not in (axis, axis - ndim)]


def _collapsed(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def _check_initializer(name: str, created: bool, init: Initializer | None) -> None:
    if init is not None and not created:
        raise ValueError(
            f"`{name}_init` has nothing to initialize. Drop it, or pass `create_{name}=True`."
        )


def _check_absent(name: str, given: Any) -> None:
    if given is not None:
        raise ValueError(
            f"This BatchNorm learns its own {name}. To pass one, build it with "
            f"`create_{name}=False`."
        )
