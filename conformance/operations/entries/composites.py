"""The composites. Their gradients need no entries, and are tried on the same calls.

An oracle is the textbook's formula in float64. Finite differences check the gradients.
"""

import math

import numpy as np
from numpy import inf, nan
from scipy import special

from refnn.conformance.operations.entries import attending, rows
from refnn.conformance.operations.entries.bits import threefry_block
from refnn.conformance.operations.entry import Entry, JaxArray, jax, jnp, optax
from refnn.conformance.operations.errors import FROM_DEFINITION
from refnn.conformance.operations.makers import (
    Data,
    Maker,
    exactly,
    far_from_zero,
    fixed,
    ordinary,
    positions,
    sprinkled,
    widened,
)
from refnn.conformance.operations.recipes import (
    FLOAT,
    LARGE,
    LONG,
    NUMBER,
    Call,
    Recipe,
    call,
    elementwise_space,
    mask,
    unary,
)
from refnn.conformance.operations.spaces import Space
from refnn.conformance.operations.values import Values
from refnn.core.dtypes import DType, Shape

_LOGITS = exactly(
    [[1e4, 9992, -1e4], [-1e4, -1e4, -1e4], [0, -inf, 1], [90, 0, -30], [0, nan, 1], [inf, 0, 1]]
)


def _cross_entropy(count: int, classes: int, dtype: str = "int32") -> Call:
    return call((count, classes), positions((count,), classes, dtype))


def _norm(x: Maker | Shape, columns: int, eps: float = 1e-5) -> Call:
    return call(x, (columns,), (columns,), eps=eps)


def _adam(shape: Shape, *moments: Maker, step: int = 3, eps_root: float = 0.0) -> Call:
    moments = moments or (ordinary(shape), ordinary(shape), ordinary(shape, 0.1))
    corrections = [widened(exactly(1 - decay**step)) for decay in (0.9, 0.999)]
    return call(*moments, *corrections, b1=0.9, b2=0.999, eps=1e-8, eps_root=eps_root)


def _attention(
    batch: Shape, queries: int, keys: int, visible: Maker, depth: int = 3, width: int = 2
) -> Call:
    q, k, v = (*batch, queries, depth), (*batch, keys, depth), (*batch, keys, width)
    return call(q, k, v, visible, scale=0.25)


def _visible(values: list[list[int]]) -> Maker:
    return fixed(exactly([[values]]), "bool")


def _dropout(x: Maker | Shape, rate: float) -> Call:
    return call(x, fixed(ordinary((2,)), "uint32"), rate=rate)


def _dropout_near_the_first_draw(margin: float) -> Call:
    draw = 4_099_593 / 2**23  # the first uniform number of the key [0, 42]
    return call((3,), fixed(exactly([0, 42]), "uint32"), rate=1 - draw - margin)


def _adam_step(values: Values, rows: int, columns: int, step: int, eps_root: float) -> Call:
    g, mu, root = (values(rows, columns) for _ in range(3))
    return _adam((), g, mu, lambda rng, dtype: abs(root(rng, dtype)), step=step, eps_root=eps_root)


_MATRIX = {"rows": 1, "columns": 1}
_ADAM_STEPS = Space(
    _adam_step, _MATRIX, options={"step": [1, 1000], "eps_root": [0.0, 1e-4]}, budget=60_000
)
_DROPOUTS = Space(
    lambda values, rows, columns, rate: _dropout(values(rows, columns), rate),
    _MATRIX,
    options={"rate": [0.1, 0.5]},
    budget=20_000,
)


def _adam_oracle(
    g: Data, mu: Data, nu: Data, *corrections: Data, b1: float, b2: float, **small: float
) -> list[Data]:
    mu, nu = mu + (1 - b1) * (g - mu), nu + (1 - b2) * (g**2 - nu)
    spread = (nu / corrections[1] + small["eps_root"]) ** 0.5 + small["eps"]
    return [mu / corrections[0] / spread, mu, nu]


def _attention_oracle(q: Data, k: Data, v: Data, mask: Data, scale: float) -> list[Data]:
    weights = np.zeros((*q.shape[:3], k.shape[2]))
    for b, h, t in np.ndindex(q.shape[:3]):
        seen = np.broadcast_to(mask, weights.shape)[b, h, t]
        if seen.any():
            weights[b, h, t, seen] = special.softmax(k[b, h, seen] @ q[b, h, t] * scale)
        else:
            weights[b, h, t] = 1 / len(seen)
    return [np.einsum("bhts,bhse->bhte", weights, v), weights]


def _dropout_oracle(x: Data, key: Data, rate: float) -> list[Data]:
    blocks = [threefry_block(key.tolist(), (0, i)) for i in range(x.size)]
    uniform = np.reshape([(left ^ right) // 2**9 / 2**23 for left, right in blocks], x.shape)
    kept = uniform < float(np.float32(1 - rate))
    return [np.where(kept, x / (1 - rate), 0), kept]


def _cross_entropy_in_jax(logits: JaxArray, labels: JaxArray) -> JaxArray:
    picked = jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels]
    return -picked, jax.nn.softmax(logits)


def _batch_norm_in_jax(x: JaxArray, scale: JaxArray, offset: JaxArray, eps: float) -> JaxArray:
    mean, variance = x.mean(0), x.var(0)
    return jax.nn.standardize(x, 0, mean, variance, eps) * scale + offset, mean, variance


def _layer_norm_in_jax(x: JaxArray, scale: JaxArray, offset: JaxArray, eps: float) -> JaxArray:
    standard, mean, variance = _batch_norm_in_jax(x.T, 1, 0, eps)
    return standard.T * scale + offset, mean, variance


def _attention_in_jax(
    q: JaxArray, k: JaxArray, v: JaxArray, mask: JaxArray, scale: float
) -> JaxArray:
    # `jax.nn.dot_product_attention` would take the softmax in float32, and keep the weights.
    weights = jax.nn.softmax(jnp.where(mask, q @ k.mT * scale, -1e30))
    return weights @ v, weights


def _dropout_in_jax(x: JaxArray, key: JaxArray, rate: float) -> JaxArray:
    keep_rate = np.float32(1 - rate)  # as JAX rounds it when it computes in float32
    kept = jax.random.bernoulli(key, keep_rate, x.shape)
    return jnp.where(kept, x / keep_rate, 0), kept


def _adam_in_jax(
    g: JaxArray, mu: JaxArray, nu: JaxArray, *corrections: JaxArray, **params: float
) -> JaxArray:
    mu = optax.tree.update_moment(g, mu, params["b1"], 1)
    nu = optax.tree.update_moment(g, nu, params["b2"], 2)
    spread = jnp.sqrt(nu / corrections[1] + params["eps_root"]) + params["eps"]
    return mu / corrections[0] / spread, mu, nu


def _exact_gelu_oracle(x: Data) -> list[Data]:
    below = special.erfc(-x / math.sqrt(2)) / 2
    return [x * below, below + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)]


def _shrink_oracle(x: Data, source: DType) -> list[Data]:
    most = 1022 if source == np.float64 else 126
    peaks = np.abs(x).max(1)
    factors = 2.0 ** (
        32 - np.where(np.isfinite(peaks), np.frexp(peaks)[1] - 1, most).clip(32, most)
    )
    return [x * factors[:, None], factors]


_GELU = unary(FLOAT)._replace(
    edges=[call(exactly([0, -0.0, 1e-30, -6, 6, -12, 12, -100, 100, -1e4, 1e4, nan]))],
    space=elementwise_space(None)._replace(hardest="hard"),
)

ENTRIES = {
    "relu": Entry(
        unary(NUMBER),
        lambda x: [np.maximum(x, 0)],
        FROM_DEFINITION,
        lambda x: jnp.where(jnp.isnan(x), x, jax.nn.relu(x)),
        gradient_at_edges=True,
    ),
    "gelu": Entry(
        _GELU,
        lambda x: [x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))],
        FROM_DEFINITION,
        jax.nn.gelu,
        gradient_at_edges=True,
    ),
    "exact_gelu": Entry(
        _GELU,
        _exact_gelu_oracle,
        FROM_DEFINITION,
    ),
    "softmax": Entry(
        Recipe(
            FLOAT,
            ordinary=[call((5, 7))],
            edges=[call(_LOGITS)],
            shapes=[call((1,)), call((0, 3)), call((2, 1, 3))],
            large=[call(LARGE), call((2, LONG))],
            space=rows.SOFTMAX,
        ),
        lambda x: [special.softmax(x, axis=-1)],
        FROM_DEFINITION,
        jax.nn.softmax,
        gradient_at_edges=True,
    ),
    "softmax_cross_entropy": Entry(
        Recipe(
            FLOAT,
            ordinary=[_cross_entropy(5, 7)],
            edges=[call(_LOGITS, fixed(exactly([label] * 6), "int32")) for label in (0, 1, -1)],
            shapes=[
                _cross_entropy(0, 3),
                _cross_entropy(1, 1, "uint8"),
                _cross_entropy(3, 2, "int64"),
            ],
            large=[_cross_entropy(*LARGE), _cross_entropy(2, LONG)],
            space=rows.CROSS_ENTROPY,
        ),
        lambda x, labels: [
            [
                -row[label]
                for row, label in zip(special.log_softmax(x, axis=1), labels, strict=True)
            ],
            special.softmax(x, axis=1),
        ],
        FROM_DEFINITION,
        _cross_entropy_in_jax,
        gradient_at_edges=True,
    ),
    "batch_norm": Entry(
        Recipe(
            FLOAT,
            ordinary=[
                _norm((7, 3), 3),
                call((5, 2), widened(ordinary((2,))), widened(ordinary((2,))), eps=0.5),
            ],
            edges=[
                _norm(far_from_zero((8, 5)), 5),
                _norm(exactly([[3, 0, 1, 1], [3, 0, nan, 2], [3, -0.0, 2, inf]]), 4),
            ],
            shapes=[_norm((1, 3), 3), _norm((4, 1), 1), _norm((3, 0), 0)],
            large=[_norm(LARGE, LARGE[1]), _norm(ordinary((LONG, 2), 0), 2)],
            space=rows.normalization(2, along=0),
        ),
        lambda x, scale, offset, eps: [
            (x - x.mean(0)) / np.sqrt(x.var(0) + eps) * scale + offset,
            x.mean(0),
            x.var(0),
        ],
        FROM_DEFINITION,
        _batch_norm_in_jax,
        gradient_at_edges=True,
    ),
    "shrink_rows": Entry(
        Recipe(
            FLOAT,
            ordinary=[call((3, 7))],
            edges=[
                call(
                    exactly([[0, -0.0], [1, 2.0**32], [3, -(2.0**33)], [1e20, 1e19], [-3e38, 1e30]])
                ),
                call(exactly([[1, 2, 4], [1, nan, 2], [1, 2, inf]])),
            ],
            shapes=[call((4, 1)), call((0, 3))],
            large=[call((131, 263))],
            space=rows.SOFTMAX,
        ),
        _shrink_oracle,
        FROM_DEFINITION,
        needs_format=True,
    ),
    "layer_norm": Entry(
        Recipe(
            FLOAT,
            ordinary=[
                _norm((3, 7), 7),
                call((2, 5), widened(ordinary((5,))), widened(ordinary((5,))), eps=0.5),
            ],
            edges=[
                _norm(far_from_zero((5, 8)), 8),
                _norm(exactly([[3, 3, 3], [0, 0, -0.0]]), 3),
                _norm(exactly([[1, 2, 4], [1, nan, 2], [1, 2, inf]]), 3),
            ],
            shapes=[_norm((1, 3), 3), _norm((4, 1), 1), _norm((0, 3), 3)],
            large=[_norm((131, 263), 263), _norm(ordinary((1, LONG), 0), LONG)],
            space=rows.normalization(2),
        ),
        lambda x, scale, offset, eps: [
            ((x.T - x.mean(1)) / np.sqrt(x.var(1) + eps)).T * scale + offset,
            x.mean(1),
            x.var(1),
        ],
        FROM_DEFINITION,
        _layer_norm_in_jax,
        gradient_at_edges=True,
    ),
    "attention": Entry(
        Recipe(
            FLOAT,
            ordinary=[_attention((2, 3), 4, 5, mask(2, 1, 4, 5))],
            edges=[
                # The first query sees no key, the second one key, and the third all.
                _attention((1, 2), 3, 3, _visible([[0, 0, 0], [0, 1, 0], [1, 1, 1]])),
                # Logits that would overflow, of which the largest is hidden from the second query.
                call(
                    exactly([[[[100], [100], [-100]]]]),
                    exactly([[[[100], [90], [-100]]]]),
                    (1, 1, 3, 2),
                    _visible([[1, 1, 1], [0, 1, 1], [1, 1, 0]]),
                    scale=1.0,
                ),
                # A NaN key spoils only the query that sees it.
                call(
                    (1, 1, 2, 1),
                    exactly([[[[1], [nan], [2]]]]),
                    (1, 1, 3, 2),
                    _visible([[1, 0, 1], [1, 1, 1]]),
                    scale=1.0,
                ),
            ],
            shapes=[
                _attention((2, 2), 2, 3, _visible([[1]])),
                _attention((2, 2), 2, 3, mask(1, 2, 1, 3)),
                _attention((2, 1), 3, 1, mask(2, 1, 3, 1)),
                _attention((0, 2), 2, 3, mask(1, 1, 2, 3)),
                _attention((1, 2), 0, 3, mask(1, 1, 1, 3)),
                _attention((1, 2), 2, 3, mask(1, 2, 2, 3), depth=0, width=0),
            ],
            large=[
                _attention((5, 3), 47, 53, mask(5, 1, 47, 53)),
                _attention((2, 1), 9, 2003, mask(1, 1, 1, 2003)),
            ],
            space=attending.MASKED,
        ),
        _attention_oracle,
        FROM_DEFINITION,
        _attention_in_jax,
        gradient_at_edges=True,
    ),
    "dropout": Entry(
        Recipe(
            FLOAT,
            ordinary=[_dropout((5, 7), 0.3)],
            edges=[
                _dropout(sprinkled((40,)), 0.5),
                _dropout((9,), 0.0),
                *map(_dropout_near_the_first_draw, [0, 2**-24]),
            ],
            shapes=[_dropout((), 0.1), _dropout((0, 3), 0.5), _dropout((2, 1, 9), 0.9)],
            large=[_dropout(LARGE, 0.1)],
            space=_DROPOUTS,
        ),
        _dropout_oracle,
        FROM_DEFINITION,
        _dropout_in_jax,
        gradient_at_edges=True,
    ),
    "adam_update": Entry(
        Recipe(
            FLOAT,
            ordinary=[_adam((5, 7)), _adam((3,), step=1000, eps_root=0.25)],
            edges=[
                _adam(
                    (7,), exactly([0, 1e-30, 1e-8, -1e-4, 200, inf, nan]), *[exactly([0] * 7)] * 2
                )
            ],
            shapes=[_adam(()), _adam((0, 3)), _adam((2, 1, 3), step=1)],
            large=[_adam(LARGE)],
            space=_ADAM_STEPS,
        ),
        _adam_oracle,
        FROM_DEFINITION,
        _adam_in_jax,
    ),
}
