"""These layers normalize each example by its own statistics, so they need no state and no batch.

They differ in what is pooled: any axes, each channel's positions, or each group of channels.
"""

import operator
from collections.abc import Iterable, Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.typing import ArrayLike
from refnn.initializers import Initializer
from refnn.layers.affine import ScaledAndOffset
from refnn.layers.basic import parameter_dtype
from refnn.layers.data_formats import get_channel_index
from refnn.layers.standardize import layer_normalize, rms_normalize
from refnn.numpy.shapes import as_axes
from refnn.ops.elementwise import to_dtype, widened

AxisOrAxes = int | Sequence[int] | slice


class LayerNorm(ScaledAndOffset):
    """`(x - mean) / sqrt(variance + eps) * scale + offset`, by the statistics over `axis`.

    The parameters vary along `param_axis`, by default the last axis whatever `axis` is. An axis
    that the input lacks raises ValueError. `use_fast_variance` changes nothing: the variance is
    always taken about the mean, so it doesn't cancel.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     norm = hk.LayerNorm(axis=-1, create_scale=True, create_offset=True, eps=0)
    ...     norm([[1.0, 3.0], [50.0, 10.0]]).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    def __init__(
        self,
        axis: AxisOrAxes,
        create_scale: bool,
        create_offset: bool,
        eps: float = 1e-5,
        scale_init: Initializer | None = None,
        offset_init: Initializer | None = None,
        use_fast_variance: bool = False,
        name: str | None = None,
        *,
        param_axis: AxisOrAxes | None = None,
    ) -> None:
        super().__init__(create_scale, create_offset, scale_init, offset_init, name)
        self.axis = _tuple_or_slice("axis", axis)
        self.param_axis = _tuple_or_slice("param_axis", -1 if param_axis is None else param_axis)
        self.eps, self.use_fast_variance = eps, use_fast_variance

    def __call__(
        self, inputs: ArrayLike, scale: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """A `scale` or `offset` that the layer doesn't create may be passed, if it broadcasts."""
        x = jnp.asarray(inputs)
        axes, shape = _axes_of(x, self.axis), _parameter_shape(x, self.param_axis)
        scale, offset = self._scale_and_offset(shape, parameter_dtype(x), scale, offset)
        return layer_normalize(x, axes, scale, offset, self.eps)


class InstanceNorm(LayerNorm):
    """LayerNorm over the spatial axes, with a scale and an offset for each channel."""

    def __init__(
        self,
        create_scale: bool,
        create_offset: bool,
        eps: float = 1e-5,
        scale_init: Initializer | None = None,
        offset_init: Initializer | None = None,
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> None:
        channels = get_channel_index(data_format)
        spatial = slice(2, None) if channels == 1 else slice(1, -1)
        settings = create_scale, create_offset, eps, scale_init, offset_init
        super().__init__(spatial, *settings, name=name, param_axis=channels)


class GroupNorm(ScaledAndOffset):
    """LayerNorm within each of `groups` runs of channels, with a scale and offset for each channel.

    Raises ValueError if `groups` doesn't divide the channels, or the rank changes between calls.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     hk.GroupNorm(groups=2, eps=0)([[1.0, 3.0, 50.0, 10.0]]).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def __init__(
        self,
        groups: int,
        axis: AxisOrAxes = slice(1, None),
        create_scale: bool = True,
        create_offset: bool = True,
        eps: float = 1e-5,
        scale_init: Initializer | None = None,
        offset_init: Initializer | None = None,
        data_format: str = "channels_last",
        name: str | None = None,
    ) -> None:
        super().__init__(create_scale, create_offset, scale_init, offset_init, name)
        self.groups, self.axis, self.eps = groups, _tuple_or_slice("axis", axis), eps
        self.data_format, self.channel_index = data_format, get_channel_index(data_format)
        self.rank: int | None = None  # that of the first call

    def __call__(
        self, x: ArrayLike, scale: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """A `scale` or `offset` that the layer doesn't create may be passed, if it broadcasts."""
        x = jnp.asarray(x)
        self.rank = self.rank or x.ndim
        if x.ndim != self.rank:
            raise ValueError(
                f"This GroupNorm was first called on {self.rank} axes, and now on {x.type}. "
                "Build another for inputs of another rank."
            )
        (c,) = _axes_of(x, (self.channel_index,))
        before, channels, after = x.shape[:c], x.shape[c], x.shape[c + 1 :]
        if self.groups < 1 or channels % self.groups:
            raise ValueError(
                f"The {channels} channels of {x.type} don't split into {self.groups} equal groups. "
                "Choose `groups` to divide them, and check `data_format`."
            )
        shape = (channels, *[1] * len(after))
        scale, offset = self._scale_and_offset(shape, parameter_dtype(x), scale, offset)

        grouped = widened(x).reshape(*before, self.groups, channels // self.groups, *after)
        axes = [axis + 1 if axis >= c else axis for axis in _axes_of(x, self.axis)]
        standard = layer_normalize(grouped, axes, eps=self.eps).reshape(x.shape)
        return to_dtype(standard * scale + offset, jnp.result_type(x, scale, offset, 1.0))


class RMSNorm(ScaledAndOffset):
    """`x / sqrt(mean(x**2) + eps) * scale`, over `axis`: LayerNorm with no mean and no offset.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     hk.RMSNorm(axis=-1, eps=0)([4.0, 0.0, 0.0, 0.0]).tolist()
    [2.0, 0.0, 0.0, 0.0]
    """

    def __init__(
        self,
        axis: AxisOrAxes,
        eps: float = 1e-5,
        scale_init: Initializer | None = None,
        name: str | None = None,
        create_scale: bool = True,
        *,
        param_axis: AxisOrAxes | None = None,
    ) -> None:
        super().__init__(create_scale, False, scale_init, None, name)
        self.eps = eps
        self.axis = _tuple_or_slice("axis", axis)
        self.param_axis = _tuple_or_slice("param_axis", -1 if param_axis is None else param_axis)

    def __call__(self, inputs: ArrayLike) -> Array:
        x = jnp.asarray(inputs)
        axes, shape = _axes_of(x, self.axis), _parameter_shape(x, self.param_axis)
        scale, _ = self._scale_and_offset(shape, parameter_dtype(x), None, None)
        return rms_normalize(x, axes, scale, self.eps)


def _tuple_or_slice(name: str, axis: AxisOrAxes) -> Shape | slice:
    if isinstance(axis, slice):
        return axis
    try:
        return tuple(map(operator.index, axis if isinstance(axis, Iterable) else [axis]))
    except TypeError:
        raise ValueError(
            f"`{name}` must be an int, a sequence of ints or a slice, not {axis!r}."
        ) from None


def _axes_of(x: Array, axes: Shape | slice) -> Shape:
    """Return the axes counted from the front. A slice selects from all the axes of `x`."""
    if isinstance(axes, slice):
        return tuple(range(x.ndim)[axes])
    if not all(-x.ndim <= axis < x.ndim for axis in axes):
        raise ValueError(
            f"The layer works along the axes {axes}, but its input is {x.type}. Give the input "
            "those axes, or build the layer for others."
        )
    return as_axes(axes, x.ndim)


def _parameter_shape(x: Array, param_axis: Shape | slice) -> Shape:
    """A vector for the last axis alone. Otherwise the shape of `x`, with 1 along the other axes."""
    axes = _axes_of(x, param_axis)
    if axes == (x.ndim - 1,):
        return x.shape[-1:]
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
