"""Random numbers with no hidden state: every draw is a pure function of a key.

The same key gives the same numbers as in JAX, wherever those follow the distribution. Read `keys`,
then `floats` and its `tails`, then `discrete`. The other distributions are made of those.
"""

from typing import TYPE_CHECKING

from refnn.backends.dtypes import prng_key
from refnn.lazy import on_demand
from refnn.random.discrete import bernoulli, categorical, choice, permutation, randint
from refnn.random.floats import gumbel, normal, truncated_normal, uniform
from refnn.random.keys import PRNGKey, bits, fold_in, key, split
from refnn.random.original import threefry_partitionable
from refnn.random.typed import clone, key_data, key_dtype, key_impl, wrap_key_data

__all__ = [
    "PRNGKey", "bernoulli", "bits", "categorical", "choice", "fold_in", "gumbel", "normal",
    "permutation", "randint", "split", "truncated_normal", "uniform", "clone", "key", "key_data",
    "key_dtype", "key_impl", "prng_key", "wrap_key_data", "threefry_partitionable",
]  # fmt: skip

if TYPE_CHECKING:
    from refnn.random.continuous import *
    from refnn.random.counts import *
    from refnn.random.gammas import *
else:
    on_demand(globals(), "continuous", "counts", "gammas")
