"""Two aids to training binary weights: keep them within reach of a flip, and count the flips."""

from dataclasses import dataclass
from typing import Any

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.quant.quantizers import check_size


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

    def __call__(self, x: Any) -> Array:
        return jnp.clip(jnp.asarray(x), -self.clip_value, self.clip_value)
