"""What oracles are written in: each element is worked out from its index, in Python's numbers."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from refnn.conformance.operations.makers import Data
from refnn.core.dtypes import Shape

Number: TypeAlias = Any  # a bool, an int that never wraps, or a float, as the dtype has it


def tabulate(shape: Shape, element: Callable[[Shape], Number]) -> Data:
    result = np.empty(shape, object)
    for index in indices_of(shape):
        result[index] = element(index)
    return result


def indices_of(shape: Iterable[int]) -> Iterable[Shape]:
    return itertools.product(*map(range, shape))


def at(x: Data, index: Shape) -> Number:
    """Index an array as if it had been broadcast."""
    own = index[len(index) - x.ndim :]
    return x[tuple(i if size > 1 else 0 for i, size in zip(own, x.shape, strict=True))]


def line(x: Data, index: Shape, axis: int) -> list[Number]:
    return [x[(*index[:axis], i, *index[axis + 1 :])] for i in range(x.shape[axis])]


def larger(x: Number, y: Number) -> Number:
    return x if x != x or x > y else y


def smaller(x: Number, y: Number) -> Number:
    return x if x != x or x < y else y
