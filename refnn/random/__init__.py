"""Random numbers with no hidden state: every draw is a pure function of a key.

The same key gives the same numbers as in JAX, wherever those follow the distribution. Read `keys`,
then `floats` and its `tails`, then `discrete`.
"""

from refnn.random.discrete import bernoulli, categorical, choice, permutation, randint
from refnn.random.floats import gumbel, normal, truncated_normal, uniform
from refnn.random.keys import PRNGKey, bits, fold_in, split

__all__ = [
    "PRNGKey",
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "fold_in",
    "gumbel",
    "normal",
    "permutation",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]
