"""What nearly every network has. A layer with weights is a class; one without is a function."""

import math
from collections.abc import Sequence

from refnn import lax, nn, random, tree
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PyTree
from refnn.distribute.replicas import collective, peers
from refnn.layers.basic import dropout
from refnn.nn.probabilities import Axis
from refnn.stack.assertions import assert_shape, seeded_as_checked
from refnn.stack.base import Layer
from refnn.stack.bindings import Part
from refnn.stack.initializers import GLOROT_UNIFORM, NEARLY_ZERO, Initializer, ScaledInitializer
from refnn.stack.routing import unary
from refnn.stack.shapes import ShapeDtype

__all__ = [
    "Dense", "Embedding", "Dropout", "Weights", "RandomUniform", "Flatten", "ToFloat", "Negate",
    "StopGradient", "Softmax", "LogSoftmax", "LogSumExp", "Mean", "Min", "Max", "Sum", "ArgMax",
    "ThresholdToBinary", "one_hot", "log_softmax",
]  # fmt: skip

_UNIT_LENGTH_ROWS = ScaledInitializer(-1, -2, 1.0, "fan_out", "uniform")


@seeded_as_checked
class Dense(Layer):
    """`x @ w + b`, from `[..., d]` to `[..., n_units]`. Its weights are `(w, b)`, or `w` alone.

    >>> from refnn import stack as tl
    >>> layer = tl.Dense(3)
    >>> w, b = layer.init(tl.ShapeDtype((8, 5)))[0]
    >>> w.shape, b.shape, layer(jnp.ones([8, 5])).shape
    ((5, 3), (3,), (8, 3))
    """

    def __init__(
        self,
        n_units: int,
        kernel_initializer: Initializer = GLOROT_UNIFORM,
        bias_initializer: Initializer = NEARLY_ZERO,
        use_bias: bool = True,
        use_bfloat16: bool = False,
    ) -> None:
        super().__init__(name=f"Dense_{n_units}")
        self._n_units, self._use_bias, self._use_bfloat16 = n_units, use_bias, use_bfloat16
        self._kernel_initializer, self._bias_initializer = kernel_initializer, bias_initializer

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        if not input_signature.shape:
            raise ShapeError("Dense maps the last axis, and a 0-d input has none. Add one.")
        w_key, b_key = random.split(self.rng)
        w = self._kernel_initializer((input_signature.shape[-1], self._n_units), w_key)
        self.weights = stored(w, self._use_bfloat16)
        if self._use_bias:
            b = self._bias_initializer((self._n_units,), b_key)
            self.weights = self.weights, stored(b, self._use_bfloat16)

    def forward(self, x: ArrayLike) -> Array:
        if not self._use_bias:
            return jnp.dot(x, self.weights)
        w, b = self.weights
        return jnp.add(jnp.dot(x, w), b)

    def _signature_for(self, weights: PyTree) -> ShapeDtype | None:
        arrays = tree.leaves(weights)
        return ShapeDtype(getattr(arrays[0], "shape", ())[:1] or (1,)) if arrays else None


@seeded_as_checked
class Embedding(Layer):
    """Look up ids `[...]` in a table, giving `[..., d_feature]`. Its weights are the table.

    An id outside the table reads the nearest row. With `use_bfloat16` the output is still float32.
    """

    def __init__(
        self,
        vocab_size: int,
        d_feature: int,
        use_bfloat16: bool = False,
        kernel_initializer: Initializer = _UNIT_LENGTH_ROWS,
    ) -> None:
        super().__init__(name=f"Embedding_{vocab_size}_{d_feature}")
        self._shape, self._use_bfloat16 = (vocab_size, d_feature), use_bfloat16
        self._kernel_initializer = kernel_initializer

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.weights = stored(self._kernel_initializer(self._shape, self.rng), self._use_bfloat16)

    def forward(self, x: ArrayLike) -> Array:
        rows = jnp.take(self.weights, x, axis=0, mode="clip")
        return rows.astype(jnp.float32) if self._use_bfloat16 else rows

    def _signature_for(self, weights: PyTree) -> ShapeDtype:
        return ShapeDtype((), "int32")


@seeded_as_checked
class Dropout(Layer):
    """In mode "train", zero each element with probability `rate` and scale up the rest.

    Along `shared_axes` elements are kept or dropped together. The mask depends on the layer's key
    alone, so pass a new `rng` at each step. The state only records the rate.
    """

    def __init__(
        self, rate: float = 0.0, shared_axes: Sequence[int] | None = None, mode: str = "train"
    ) -> None:
        super().__init__()
        self._rate, self._shared_axes, self._mode = rate, shared_axes or (), mode

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.state = jnp.asarray(self._rate)

    def forward(self, x: ArrayLike) -> ArrayLike:
        if self._mode != "train" or self._rate == 0:
            return x
        return dropout(self.rng, self._rate, x, self._shared_axes)

    def _as_made(self, part: Part, value: PyTree) -> PyTree:
        return self._rate if part == "state" and not tree.leaves(value) else value  # it is unused


class Weights(Layer):
    """Take nothing, and push a trainable array that starts as `initializer(shape, key)`."""

    def __init__(
        self, initializer: Initializer, shape: Sequence[int] = (), use_bfloat16: bool = False
    ) -> None:
        super().__init__(name=f"Weights_{shape}", n_in=0)
        self._initializer, self._shape, self._use_bfloat16 = initializer, shape, use_bfloat16

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.weights = stored(self._initializer(self._shape, self.rng), self._use_bfloat16)

    def forward(self, x: ArrayLike) -> Array:
        return jnp.asarray(self.weights)


class RandomUniform(Layer):
    """Take nothing, and push an array that the layer's key draws from `[min_val, max_val)`.

    With `sync`, every replica gets the first one's draw.
    """

    def __init__(
        self,
        min_val: float = 0.0,
        max_val: float = 1.0,
        shape: Sequence[int] = (),
        dtype: DTypeLike = jnp.float32,
        sync: bool = False,
    ) -> None:
        super().__init__(n_in=0)
        self._bounds, self._shape, self._dtype, self._sync = (min_val, max_val), shape, dtype, sync

    def forward(self, xs: PyTree) -> Array:
        draw = random.uniform(self.rng, self._shape, self._dtype, *self._bounds)
        return collective(_first_draw, draw) if self._sync else draw


def _first_draw(draws: list[Array]) -> Array:
    first: Array = peers().combine("only_first_replica", draws[0], "shares a random draw")
    return first


def stored(weight: ArrayLike, use_bfloat16: bool) -> ArrayLike:
    """Return a new weight as a layer keeps it."""
    return jnp.asarray(weight, jnp.bfloat16) if use_bfloat16 else weight


def Flatten(n_axes_to_keep: int = 1) -> Layer:
    """Merge the axes after the first `n_axes_to_keep`, of which there must be at least one."""
    return unary(f"Flatten_keep{n_axes_to_keep}", _flatten, kept=n_axes_to_keep)


def _flatten(x: ArrayLike, kept: int) -> Array:
    shape = jnp.shape(x)
    if len(shape) <= kept:
        raise ShapeError(
            f"An input of shape {shape} has no axis to flatten after the first {kept}. Lower "
            "`n_axes_to_keep`."
        )
    return jnp.reshape(x, (*shape[:kept], math.prod(shape[kept:])))


def ToFloat() -> Layer:
    """Convert to float32."""
    return unary("ToFloat", jnp.asarray, dtype="float32")


@assert_shape("...->...")
def Negate() -> Layer:
    """`-x`."""
    return unary("Negate", jnp.negative)


@assert_shape("...->...")
def StopGradient() -> Layer:
    """Pass the value on, and no gradient back."""
    return unary("StopGradient", lax.stop_gradient)


def Softmax(axis: Axis = -1) -> Layer:
    """`exp(x)`, scaled to sum to 1 over `axis`."""
    return unary("Softmax", nn.softmax, axis=axis)


def LogSoftmax(axis: Axis = -1) -> Layer:
    """The logarithm of `Softmax`."""
    return unary("LogSoftmax", nn.log_softmax, axis=axis)


def LogSumExp(axis: Axis = -1) -> Layer:
    """`log(sum(exp(x)))` over `axis`, which stays with size 1."""
    return unary("LogSumExp", nn.logsumexp, axis=axis, keepdims=True)


def Mean(axis: Axis = -1, keepdims: bool = False) -> Layer:
    """The mean over `axis`."""
    return unary("Mean", jnp.mean, axis=axis, keepdims=keepdims)


def Min(axis: Axis = -1, keepdims: bool = False) -> Layer:
    """The smallest element over `axis`."""
    return unary("Min", jnp.min, axis=axis, keepdims=keepdims)


def Max(axis: Axis = -1, keepdims: bool = False) -> Layer:
    """The largest element over `axis`."""
    return unary("Max", jnp.max, axis=axis, keepdims=keepdims)


def Sum(axis: Axis = None, keepdims: bool = False) -> Layer:
    """The sum over `axis`. Unlike the other reductions it takes every axis by default."""
    return unary("Sum", jnp.sum, axis=axis, keepdims=keepdims)


def ArgMax(axis: int | None = -1) -> Layer:
    """The index of the first largest element along `axis`."""
    return unary("ArgMax", jnp.argmax, axis=axis)


def ThresholdToBinary(threshold: float = 0.5) -> Layer:
    """1 above `threshold` and 0 elsewhere, as int32."""
    return unary("ThresholdToBinary", _above, threshold=threshold)


def _above(x: ArrayLike, threshold: float) -> Array:
    return jnp.greater(x, threshold).astype(jnp.int32)


def one_hot(x: ArrayLike, n_categories: int, dtype: DTypeLike = jnp.float32) -> Array:
    """From labels `[...]` to `[..., n_categories]`: 1 at the label, if it is in range, else 0."""
    return nn.one_hot(x, n_categories, dtype=dtype)


def log_softmax(x: ArrayLike, axis: Axis = -1) -> Array:
    """`LogSoftmax` as a function of an array."""
    return nn.log_softmax(x, axis)
