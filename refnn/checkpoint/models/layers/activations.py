"""Activations as layers, and Larq's quantizers as layers."""

from collections.abc import Sequence
from typing import ClassVar

from refnn import nn
from refnn import numpy as jnp
from refnn.checkpoint.importers.keras_weights import Config
from refnn.checkpoint.models.functions import QUANTIZERS, elastic
from refnn.checkpoint.models.layer import COMMON_KEYS, Layer, Run, Unary
from refnn.core.array import Array
from refnn.numpy.shapes import as_axes


class Elementwise(Layer):
    """It has no weights, so it may also be another layer's activation."""

    KEEPS_MASK = True

    def function(self, x: Array) -> Array:
        return x

    def call(self, run: Run, inputs: Array) -> Array:
        return self.function(inputs)


class Activation(Elementwise, kinds="Activation"):
    activation: Unary

    def function(self, x: Array) -> Array:
        return self.activation(x)


class ReLU(Elementwise, kinds="ReLU"):
    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: float = 0.0

    def function(self, x: Array) -> Array:
        y = jnp.where(x > self.threshold, x, 0) if self.threshold else nn.relu(x)
        if self.max_value is not None:
            y = jnp.where(y >= self.max_value, self.max_value, y)
        return y - self.negative_slope * nn.relu(self.threshold - x) if self.negative_slope else y


class LeakyReLU(Elementwise, kinds="LeakyReLU"):
    negative_slope: float = 0.3

    RENAMED: ClassVar = {"alpha": "negative_slope"}

    def function(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.negative_slope * x)  # at 0 it has the lesser slope


class ELU(Elementwise, kinds="ELU"):
    alpha: float = 1.0

    def function(self, x: Array) -> Array:
        return nn.elu(x, self.alpha)


class ThresholdedReLU(Elementwise, kinds="ThresholdedReLU"):
    theta: float = 1.0

    def function(self, x: Array) -> Array:
        return jnp.where(x > self.theta, x, 0)


class Softmax(Elementwise, kinds="Softmax"):
    axis: int | Sequence[int] = -1
    robust_masking: bool = False

    def function(self, x: Array) -> Array:
        return nn.softmax(x, as_axes(self.axis, x.ndim))

    def call(self, run: Run, inputs: Array) -> Array:
        is_strict = self.site.version >= (3, 10)
        return masked_softmax(inputs, run.mask, is_strict, self.robust_masking, self.axis)


def masked_softmax(
    logits: Array,
    visible: Array | None,
    is_strict: bool,
    is_robust: bool = False,
    axis: int | Sequence[int] = -1,
) -> Array:
    """Hidden logits are lowered, or if robust replaced. If strict, their weights are then 0 too."""
    axes = as_axes(axis, logits.ndim)
    if visible is None:
        return nn.softmax(logits, axes)
    floor = -3e4 if logits.dtype.name == "float16" else -1e9
    hidden = floor if is_strict or is_robust else logits + floor
    weights = nn.softmax(jnp.where(visible, logits, hidden), axes)
    return jnp.where(visible, weights, 0) if is_strict else weights


class PReLU(Layer, kinds="PReLU"):
    shared_axes: Sequence[int] | None = None

    KEEPS_MASK = True

    def weight_names(self) -> list[str]:
        return ["alpha"]

    def call(self, run: Run, inputs: Array) -> Array:
        shape = [1 if i in (self.shared_axes or ()) else n for i, n in enumerate(inputs.shape)]
        return nn.relu(inputs) - run.weight("alpha", shape[1:]) * nn.relu(-inputs)


class Quantizer(Elementwise, kinds="|".join(QUANTIZERS)):
    options: Config

    KEEPS_MASK = False

    @classmethod
    def respelled(cls, options: Config) -> Config:
        own = {key: x for key, x in options.items() if key not in COMMON_KEYS}
        return {"dtype": options.get("dtype"), "options": own}

    def __post_init__(self) -> None:
        self._quantizer = QUANTIZERS[self.site.kind](**self.options)

    def function(self, x: Array) -> Array:
        return self._quantizer(x)


class Identity(Layer, kinds="Identity"):
    CASTS_INPUTS = False

    def call(self, run: Run, inputs: Array) -> Array:
        run.output_masks = [] if self.is_keras_2 else run.masks
        return inputs


class ActivityRegularization(Elementwise, kinds="ActivityRegularization"):
    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        self.site.regularizers["activity"] = elastic(self.l1, self.l2)
