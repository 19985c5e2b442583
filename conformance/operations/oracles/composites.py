"""Composites by their textbook formulas, in float64. Finite differences check their gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from refnn.conformance.operations.makers import Data

Oracle = Callable[..., Any]


def _adam(
    g: Data, mu: Data, nu: Data, *corrections: Data, b1: float, b2: float, **small: float
) -> list[Data]:
    mu, nu = mu + (1 - b1) * (g - mu), nu + (1 - b2) * (g**2 - nu)
    spread = (nu / corrections[1] + small["eps_root"]) ** 0.5 + small["eps"]
    return [mu / corrections[0] / spread, mu, nu]


COMPOSITES: dict[str, Oracle] = {
    "adam_update": _adam,
    "batch_norm": lambda x, scale, offset, eps: [
        (x - x.mean(0)) / np.sqrt(x.var(0) + eps) * scale + offset,
        x.mean(0),
        x.var(0),
    ],
    "gelu": lambda x: [x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))],
    "relu": lambda x: [np.maximum(x, 0)],
    "softmax": lambda x: [special.softmax(x, axis=-1)],
    "softmax_cross_entropy": lambda x, labels: [
        [-row[label] for row, label in zip(special.log_softmax(x, axis=1), labels, strict=True)],
        special.softmax(x, axis=1),
    ],
}
