"""Batch normalization is one formula with two sources of statistics: the batch, or its history."""

from collections.abc import Sequence

from refnn import lax
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import accumulator
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.layers.affine import ScaledAndOffset
from refnn.layers.basic import parameter_dtype
from refnn.layers.data_formats import get_channel_index
from refnn.layers.moving_averages import ExponentialMovingAverage
from refnn.layers.standardize import batch_normalize, collapsed
from refnn.modules.introspection import get_params
from refnn.numpy.shapes import as_axes
from refnn.ops.elementwise import to_dtype, widened


class BatchNorm(ScaledAndOffset):
    """`(x - mean) / sqrt(variance + eps) * scale + offset`.

    The statistics are taken over `axis`, by default every axis but the channels of `data_format`.
    They and the parameters have the input's shape, with 1 along those axes. Training uses the
    batch's own statistics, and adds them to the moving averages that evaluation uses. For
    16-bit inputs those are float32. With `cross_replica_axis` the batch is that of all the rows of
    that named `vmap` or `pmap`, or of each of its groups.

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
        super().__init__(create_scale, create_offset, scale_init, offset_init, name)
        if cross_replica_axis is None and cross_replica_axis_index_groups is not None:
            raise ValueError("Groups of replicas need the name of their `cross_replica_axis`.")
        self.cross_replica_axis = cross_replica_axis
        self.cross_replica_axis_index_groups = cross_replica_axis_index_groups
        self.eps, self.axis, self.channel_index = eps, axis, get_channel_index(data_format)
        self.mean_ema, self.var_ema = (
            ExponentialMovingAverage(decay_rate, name=f"{kind}_ema") for kind in ("mean", "var")
        )

    def __call__(
        self,
        inputs: ArrayLike,
        is_training: bool,
        test_local_stats: bool = False,
        scale: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Array:
        """Normalize `inputs`. With `test_local_stats`, evaluation uses the batch's statistics too.

        A `scale` or `offset` that the layer doesn't create may be passed, in any shape that
        broadcasts. Evaluating with no history raises ValueError: initialize in training mode.
        """
        x = jnp.asarray(inputs)
        if (axes := self.axis) is None:
            axes = [i for i in range(x.ndim) if self.channel_index not in (i, i - x.ndim)]
        shape = collapsed(x.shape, as_axes(axes, x.ndim))
        if any(axis < 0 for axis in axes):  # Haiku's saved parameters keep the size along those
            saved = get_params().get(self.module_name, {}).values()
            haikus = [1 if i in axes else size for i, size in enumerate(x.shape)]
            shape = haikus if any(list(jnp.shape(p)) == haikus for p in saved) else shape
        x = x.astype(parameter_dtype(x))
        scale, offset = self._scale_and_offset(shape, x.dtype, scale, offset)
        wide = accumulator(x.dtype)

        def normalized(mean: Array, variance: Array) -> Array:
            gain = scale * lax.rsqrt(variance + float(self.eps))
            return to_dtype((x - mean) * gain + offset, jnp.result_type(x, scale, offset))

        if not (is_training or test_local_stats):
            return normalized(self.mean_ema.average.astype(wide), self.var_ema.average.astype(wide))
        if (name := self.cross_replica_axis) is None:
            y, mean, variance = batch_normalize(x, axes, scale, offset, self.eps)
        else:
            groups = self.cross_replica_axis_index_groups
            mean = lax.pmean(widened(x).mean(axes, keepdims=True), name, axis_index_groups=groups)
            spread = jnp.square(x - mean).mean(axes, keepdims=True)
            y = normalized(mean, variance := lax.pmean(spread, name, axis_index_groups=groups))
        if is_training:
            self.mean_ema(mean.astype(wide))
            self.var_ema(variance.astype(wide))
        return y
