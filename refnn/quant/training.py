"""Two aids to training binary weights: keep them within reach of a flip, and count the flips."""

from collections.abc import Sequence
from dataclasses import dataclass

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import accumulator, as_dtype
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.distribute.replicas import current_replica
from refnn.quant.quantizers import check_size
from refnn.variables.variable import Variable


@dataclass(frozen=True)
class WeightClip:
    """A constraint that clips to [-clip_value, clip_value].

    A latent weight that drifts past its quantizer's `clip_value` gets no gradient to come back by.

    >>> WeightClip()(jnp.array([-3.0, 0.5]))
    Array([-1. ,  0.5], dtype=float32)
    """

    clip_value: float = 1

    def __post_init__(self) -> None:
        check_size("clip_value", self.clip_value)

    def __call__(self, x: ArrayLike) -> Array:
        return jnp.clip(jnp.asarray(x), -self.clip_value, self.clip_value)


class FlipRatio:
    """The mean fraction of an array's elements that change from one `update_state` to the next.

    Values are compared as `values_dtype`, so pass quantized ones: int8 makes 0 of all in (-1, 1).
    The state is kept in Variables, so it can be updated under `jit`. Replicas that share one
    FlipRatio take one step, with the first replica's values.

    >>> flips = FlipRatio()
    >>> [float(flips(values)) for values in ([1, 1], [-1, -1], [1, -1])]
    [0.0, 1.0, 0.75]
    """

    def __init__(
        self,
        values_dtype: DTypeLike = "int8",
        name: str = "flip_ratio",
        dtype: DTypeLike | None = None,
    ) -> None:
        self.values_dtype = as_dtype(values_dtype)
        self.name = name
        self.dtype = as_dtype("float32" if dtype is None else dtype)
        self.total = Variable(0, accumulator(self.dtype), f"{name}/total", trainable=False)
        self.count = Variable(0, "int32", f"{name}/count", trainable=False)
        self._previous: Variable | None = None

    def build(self, input_shape: Sequence[int]) -> None:
        """Make room for values of this shape now, rather than at the first update."""
        self._previous_for(tuple(input_shape))

    def _previous_for(self, shape: tuple[int, ...]) -> Variable:
        if self._previous is None:
            zeros = jnp.zeros(shape, self.values_dtype)
            self._previous = Variable(zeros, name=f"{self.name}/previous", trainable=False)
        if shape != self._previous.shape:
            raise ShapeError(
                f"This FlipRatio follows values of shape {self._previous.shape}, not {shape}. "
                "Make one for each array."
            )
        return self._previous

    def update_state(self, values: ArrayLike) -> None:
        """Compare `values` with the last ones. ValueError if the shape is not the same."""
        values = jnp.asarray(values).astype(self.values_dtype)
        previous = self._previous_for(values.shape)
        replica = current_replica()
        if replica and replica.index and len(self.count.cells) == 1:
            return
        changed = jnp.sum(values != previous) / max(values.size, 1)
        self.total.assign_add(jnp.where(self.count > 0, changed, 0).astype(self.total.dtype))
        self.count.assign_add(1)
        previous.assign(values)

    def result(self) -> Array:
        """Return the mean so far, which is 0 until there have been two updates."""
        return (self.total / jnp.maximum(self.count - 1, 1)).astype(self.dtype)

    def reset_state(self) -> None:
        """Forget every update."""
        self.total.assign(0)
        self.count.assign(0)

    def __call__(self, values: ArrayLike) -> Array:
        """Update, and return the result."""
        self.update_state(values)
        return self.result()
