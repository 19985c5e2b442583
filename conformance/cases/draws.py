"""The draws that `recording/draws.py` records from JAX. Each is a function of (random, key)."""

from typing import Any

import ml_dtypes
import numpy as np

SEED = 42
LOGITS = np.sin(np.arange(24, dtype=np.float64)).round(2).astype(np.float32).reshape(2, 3, 4)
GRID = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
# Enough weights, and inexact enough, that the order in which they are added up shows.
WEIGHTS = (np.arange(50_000) % 7 / 10).astype(np.float32)

EXACT = {
    "RND-2": {
        "split": lambda r, k: r.split(k, (2, 3)),
        "fold_in": lambda r, k: r.fold_in(k, 2**32 - 1),
    },
    "RND-3": {"bits": lambda r, k: r.bits(k, (3, 5))},
    "RND-4": {
        "uniform": lambda r, k: r.uniform(k, (4, 8)),
        "uniform_float16": lambda r, k: r.uniform(k, (64,), np.float16, -1.3, 2.11),
        "uniform_bfloat16": lambda r, k: r.uniform(k, (64,), ml_dtypes.bfloat16, -1.3, 2.11),
        "uniform_float32": lambda r, k: r.uniform(k, (64,), np.float32, -1.3, 2.11),
        "uniform_x64": lambda r, k: r.uniform(k, (64,), None, -1.3, 2.11),
        "uniform_arrays": lambda r, k: r.uniform(k, (2, 3, 4), None, LOGITS, GRID[0, 0] + 1),
    },
    "RND-7": {
        "bernoulli": lambda r, k: r.bernoulli(k, 0.3, (64,)),
        "bernoulli_float16": lambda r, k: r.bernoulli(k, np.abs(LOGITS).astype(np.float16)),
        "bernoulli_high": lambda r, k: r.bernoulli(k, 0.3, (64,), "high"),
    },
    "RND-8": {
        "randint": lambda r, k: r.randint(k, (32,), -5, 1000),
        "randint_wide": lambda r, k: r.randint(k, (32,), -(2**31), 2**31 - 1),
        "randint_whole": lambda r, k: r.randint(k, (32,), -(2**31), np.uint32(2**31)),
        "randint_int8": lambda r, k: r.randint(k, (32,), -300, 300, np.int8),
        "randint_arrays": lambda r, k: r.randint(k, (2, 3, 4), GRID, 15),
        "randint_x64": lambda r, k: r.randint(k, (32,), -7, 10**9),
    },
    "RND-9": {
        "categorical": lambda r, k: r.categorical(k, LOGITS),
        "categorical_axis": lambda r, k: r.categorical(k, LOGITS, 1, (5, 2, 4)),
        "categorical_high": lambda r, k: r.categorical(k, LOGITS, mode="high"),
        "categorical_distinct": lambda r, k: r.categorical(k, LOGITS, 1, (2, 2, 4), False),
    },
    "RND-10": {
        "permutation_one_round": lambda r, k: r.permutation(k, 1625)[:32],
        "permutation_two_rounds": lambda r, k: r.permutation(k, 1626)[:32],
        "permutation_axis": lambda r, k: r.permutation(k, GRID, -1),
        "permutation_independent": lambda r, k: r.permutation(k, GRID, 1, True),
    },
    "RND-11": {
        "choice": lambda r, k: r.choice(k, GRID, (2, 2), axis=1),
        "choice_distinct": lambda r, k: r.choice(k, 50, (4, 4), False),
        "choice_weights": lambda r, k: r.choice(k, len(WEIGHTS), (128,), p=WEIGHTS),
        "choice_distinct_weights": lambda r, k: r.choice(k, 20, (8,), False, WEIGHTS[:20]),
    },
}

# JAX's own 16-bit fractions are too coarse, so this is recorded from its float32 draws.
FROM_FLOAT32 = {
    "bernoulli_float16": lambda r, k: r.bernoulli(k, np.float32(np.abs(LOGITS).astype(np.float16))),
}

# These pass through erfinv or log, whose last bits differ from one library to another.
CLOSE = {
    "RND-5": {
        "normal": lambda r, k: r.normal(k, (64,)),
        "truncated_normal": lambda r, k: r.truncated_normal(k, -2, 2, (64,)),
        "truncated_normal_arrays": lambda r, k: r.truncated_normal(k, LOGITS - 1, 1.5),
    },
    "RND-6": {
        "gumbel": lambda r, k: r.gumbel(k, (64,)),
        "gumbel_high": lambda r, k: r.gumbel(k, (64,), mode="high"),
    },
}


def run(jax: Any, name: str, draw: Any, transform: Any = lambda f: f) -> Any:
    """Make the draw as a NumPy array, with x64 enabled if its name says so."""
    with jax.enable_x64(name.endswith("x64")):
        return np.asarray(transform(lambda key: draw(jax.random, key))(jax.random.PRNGKey(SEED)))
