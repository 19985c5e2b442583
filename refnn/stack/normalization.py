"""The normalizations, most of them on the functions of `layers/standardize.py`."""

from collections.abc import Sequence

from refnn import lax
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import is_float
from refnn.core.typing import ArrayLike
from refnn.layers.standardize import batch_normalize, collapsed, layer_normalize, rms_normalize
from refnn.numpy.shapes import as_axes
from refnn.ops.elementwise import to_dtype, widened
from refnn.stack.base import Layer
from refnn.stack.shapes import ShapeDtype


class BatchNorm(Layer):
    """Standardize over `axis`, then scale and offset. The default axes suit `[N, H, W, C]`.

    Mode "train" uses the batch's statistics, and moves the running ones towards them by
    `1 - momentum`. Any other mode uses the running ones, which start at 0 and 1.

    The weights are `(offset, scale)`, with `()` for one that is turned off. The state is
    `(mean, variance, number of batches)`. 16-bit floats are computed and averaged in float32.
    """

    _state_is_fixed = True

    def __init__(
        self,
        axis: int | Sequence[int] = (0, 1, 2),
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        momentum: float = 0.999,
        mode: str = "train",
    ) -> None:
        super().__init__()
        self._axis, self._epsilon, self._momentum, self._mode = axis, epsilon, momentum, mode
        self._center, self._scale = center, scale

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        shape = input_signature.shape
        axes = as_axes(self._axis, len(shape))
        features = [size for axis, size in enumerate(shape) if axis not in axes]
        self.weights = (
            jnp.zeros(features, jnp.float32) if self._center else (),
            jnp.ones(features, jnp.float32) if self._scale else (),
        )
        zeros = jnp.zeros(collapsed(shape, axes), jnp.float32)
        self.state = zeros, zeros + 1, jnp.zeros((), jnp.int32)

    def forward(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        if not is_float(x.dtype):
            raise TypeError(f"BatchNorm takes floats, not {x.type}. Put `ToFloat()` before it.")
        (offset, scale), (mean, variance, count) = self.weights, self.state
        wide, mean, variance = (widened(jnp.asarray(v)) for v in (x, mean, variance))
        offset = jnp.asarray(offset, wide.dtype).reshape(mean.shape) if self._center else 0.0
        scale = jnp.asarray(scale, wide.dtype).reshape(mean.shape) if self._scale else 1.0
        if self._mode != "train":
            standard = (wide - mean) * lax.rsqrt(variance + self._epsilon)
            return to_dtype(standard * scale + offset, x.dtype)

        axes = as_axes(self._axis, x.ndim)
        y, new_mean, new_variance = batch_normalize(wide, axes, scale, offset, self._epsilon)
        self.state = self._moved(mean, new_mean), self._moved(variance, new_variance), count + 1
        return to_dtype(y, x.dtype)

    def _moved(self, old: Array, new: Array) -> Array:
        return to_dtype(self._momentum * old + (1 - self._momentum) * new, old.dtype)


class LayerNorm(Layer):
    """Standardize along the last axis, then scale and offset. Its weights are `(scale, offset)`.

    Without `center` it only divides by the root mean square and scales; the offset goes unused.
    """

    def __init__(self, center: bool = True, epsilon: float = 1e-6) -> None:
        super().__init__()
        self._center, self._epsilon = center, epsilon

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        width, dtype = input_signature.shape[-1], input_signature.dtype
        self.weights = jnp.ones(width, dtype), jnp.zeros(width, dtype)

    def forward(self, x: ArrayLike) -> Array:
        x, (scale, offset) = jnp.asarray(x), self.weights
        if self._center:
            return layer_normalize(x, [-1], scale, offset, self._epsilon)
        return rms_normalize(x, [-1], scale, self._epsilon)


class FilterResponseNorm(Layer):
    """Divide each channel of an image `[N, H, W, C]` by its root mean square; scale and offset it.

    The weights are `(scale, offset, (extra,))`. With `learn_epsilon`, `|extra|` is added to
    `init_epsilon`, and without it that tuple is empty. It is the same in every `mode`.
    """

    def __init__(
        self,
        mode: str | None = None,
        learn_epsilon: bool = False,
        init_epsilon: float = 1e-6,
        init_learnt_epsilon: float = 1e-4,
    ) -> None:
        super().__init__()
        self._epsilon = init_epsilon
        self._extra = (init_learnt_epsilon,) if learn_epsilon else ()

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        zeros = jnp.zeros(input_signature.shape[-1], jnp.float32)
        self.weights = zeros + 1, zeros, tuple(jnp.asarray(x, jnp.float32) for x in self._extra)

    def forward(self, x: ArrayLike) -> Array:
        (scale, offset, extra), x = self.weights, jnp.asarray(x)
        wide, epsilon = widened(x), self._epsilon + sum(map(abs, extra))
        power = jnp.mean(wide * wide, tuple(range(1, x.ndim - 1)), keepdims=True)
        return to_dtype(wide * lax.rsqrt(power + epsilon) * scale + offset, x.dtype)
