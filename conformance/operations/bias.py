"""Roundings to nearest mostly cancel. Those of a biased sum add up, yet may stay in its bound.

So the bound on one long sum is loose, but that on the mean error of many is sharp.
"""

import math

import numpy as np

from refnn.backends import Backend
from refnn.conformance.compare import assert_within
from refnn.conformance.operations.bounds import truth
from refnn.conformance.operations.checks import both_ways, download, upload
from refnn.conformance.operations.makers import Maker, ordinary
from refnn.conformance.operations.recipes.calls import Call, call
from refnn.conformance.operations.samples import filled
from refnn.core.dtypes import is_float
from refnn.ops import catalog

SUMS, TERMS = 64, 1031

# A rounding moves a sum of positive terms by at most eps / 2 of the whole. By Azuma's inequality
# the mean of such errors, if they favour neither side, exceeds this once in 10**10 times.
BOUND = 7 / 2 * math.sqrt((TERMS + 1) / SUMS)


def _terms(*shape: int) -> Maker:
    return ordinary(shape, 0.5, 1.5)


def _each_place(rng: np.random.Generator, _: object) -> np.typing.NDArray[np.int32]:
    return rng.permutation(np.arange(SUMS, dtype=np.int32).repeat(TERMS))


_WIDE, _TALL, _ONE = _terms(SUMS, TERMS), _terms(TERMS, SUMS), _terms(1, TERMS)
_POINTWISE = {"strides": (1,), "dilation": (1,), "groups": 1}
_ROWS = {"window": (1, TERMS), "strides": (1, 1)}

# Each call makes at least SUMS sums of different terms, with at most TERMS in each.
LONG_SUMS: dict[str, list[Call]] = {
    "sum": [call(_WIDE, axes=(1,), keepdims=False), call(_TALL, axes=(0,), keepdims=False)],
    "cumsum": [call(_WIDE, axis=1), call(_TALL, axis=0)],
    "matmul": [call(_ONE, _TALL), call(_WIDE, _terms(TERMS, 1)), call(_WIDE, _TALL)],
    "scatter_add": [call(_terms(SUMS), _terms(SUMS * TERMS), _each_place)],
    "sum_pool": [call(_WIDE, **_ROWS)],
    "sum_pool_grad": [call(_WIDE, shape=(SUMS, 2 * TERMS - 1), **_ROWS)],
    "conv": [call(_terms(8, 8, TERMS), _terms(1, TERMS, 8), **_POINTWISE)],
    "conv_input_grad": [
        call(_terms(8, 8, TERMS), _terms(1, 8, TERMS), shape=(8, 8, 8), **_POINTWISE)
    ],
    "conv_weight_grad": [
        call(_terms(1, TERMS, 8), _terms(1, TERMS, 8), shape=(1, 8, 8), **_POINTWISE)
    ],
}


def check_bias(name: str, backend: Backend, rng: np.random.Generator) -> None:
    """Check the mean relative error of an operation's long float32 sums."""
    for long_sums in LONG_SUMS[name]:
        sample = filled(catalog()[name], long_sums, np.dtype(np.float32), rng)
        wide = [x.astype(np.float64) if is_float(x.dtype) else x for x in sample.args]
        exact = truth(sample.op, wide, sample.params)[0].value
        for what, function in both_ways(sample):
            (actual,) = download(function(*upload(sample.args, backend)), backend)
            bias = np.mean((actual - exact) / exact) / np.finfo(np.float32).eps
            assert_within(bias, 0.0, BOUND, f"The mean relative error, in epsilons, of {what}")
