"""Composites by their textbook formulas, in float64. Finite differences check their gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.oracles.structural import threefry_block

Oracle = Callable[..., Any]


def _adam(
    g: Data, mu: Data, nu: Data, *corrections: Data, b1: float, b2: float, **small: float
) -> list[Data]:
    mu, nu = mu + (1 - b1) * (g - mu), nu + (1 - b2) * (g**2 - nu)
    spread = (nu / corrections[1] + small["eps_root"]) ** 0.5 + small["eps"]
    return [mu / corrections[0] / spread, mu, nu]


def _attention(q: Data, k: Data, v: Data, mask: Data, scale: float) -> list[Data]:
    weights = np.zeros((*q.shape[:3], k.shape[2]))
    for b, h, t in np.ndindex(q.shape[:3]):
        seen = np.broadcast_to(mask, weights.shape)[b, h, t]
        if seen.any():
            weights[b, h, t, seen] = special.softmax(k[b, h, seen] @ q[b, h, t] * scale)
        else:
            weights[b, h, t] = 1 / len(seen)
    return [np.einsum("bhts,bhse->bhte", weights, v), weights]


def _dropout(x: Data, key: Data, rate: float) -> list[Data]:
    blocks = [threefry_block(key.tolist(), (0, i)) for i in range(x.size)]
    uniform = np.reshape([(left ^ right) // 2**9 / 2**23 for left, right in blocks], x.shape)
    kept = uniform < float(np.float32(1 - rate))
    return [np.where(kept, x / (1 - rate), 0), kept]


COMPOSITES: dict[str, Oracle] = {
    "adam_update": _adam,
    "attention": _attention,
    "batch_norm": lambda x, scale, offset, eps: [
        (x - x.mean(0)) / np.sqrt(x.var(0) + eps) * scale + offset,
        x.mean(0),
        x.var(0),
    ],
    "dropout": _dropout,
    "gelu": lambda x: [x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))],
    "layer_norm": lambda x, scale, offset, eps: [
        ((x.T - x.mean(1)) / np.sqrt(x.var(1) + eps)).T * scale + offset,
        x.mean(1),
        x.var(1),
    ],
    "relu": lambda x: [np.maximum(x, 0)],
    "softmax": lambda x: [special.softmax(x, axis=-1)],
    "softmax_cross_entropy": lambda x, labels: [
        [-row[label] for row, label in zip(special.log_softmax(x, axis=1), labels, strict=True)],
        special.softmax(x, axis=1),
    ],
}
