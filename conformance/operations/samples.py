"""A sample is one call of an operation, as NumPy arrays: a recipe's call with data in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refnn.conformance.operations.bounds import truth
from refnn.conformance.operations.makers import Data, ordinary
from refnn.conformance.operations.recipes import FLOAT, INTEGER, RECIPES, Call
from refnn.core.dtypes import DType, as_dtype
from refnn.core.operation import Operation
from refnn.ops import catalog


class Sample(NamedTuple):
    op: Operation
    args: Sequence[Data]
    params: dict[str, Any]

    def __str__(self) -> str:
        arrays = [f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in self.args]
        params = [f"{name}={value}" for name, value in self.params.items()]
        return f"{self.op.name}({', '.join(arrays + params)})"


def dtypes(name: str) -> list[str]:
    """Name the dtypes in which an operation is tried, the most usual first."""
    forward = name.removesuffix("_grad")
    return [dtype for dtype in RECIPES[forward].dtypes if name == forward or dtype in FLOAT]


def groups(name: str, dtype: str) -> list[str]:
    """Name the groups of an operation's samples that are tried in a dtype."""
    # Layout and size have little to do with an integer's width, so the first stands for all.
    others = [each for each in dtypes(name) if each in INTEGER][1:]
    return ["ordinary", "edges", "shapes", *([] if dtype in others else ["strided", "large"])]


def draw(name: str, dtype: str, group: str, rng: np.random.Generator) -> list[Sample]:
    """Make one group of an operation's samples.

    >>> print(*draw("matmul", "int8", "ordinary", np.random.default_rng(0)))
    matmul(int8[5,7], int8[7,3]) matmul(int8[2,1,3,4], int8[3,4,2])
    """
    if group == "strided":
        return [laid for each in draw(name, dtype, "ordinary", rng) for laid in _layouts(each)]
    if name.endswith("_grad"):
        forward = draw(name.removesuffix("_grad"), dtype, group, rng)
        return [_backward(catalog()[name], sample, rng) for sample in forward]
    op, calls = catalog()[name], getattr(RECIPES[name], group)
    return [_filled(op, call, as_dtype(dtype), rng) for call in calls]


def _filled(op: Operation, call: Call, dtype: DType, rng: np.random.Generator) -> Sample:
    params = {name: x(dtype) if callable(x) else x for name, x in call.params.items()}
    return Sample(op, [np.asarray(make(rng, dtype)) for make in call.args], params)


def _backward(gradient: Operation, forward: Sample, rng: np.random.Generator) -> Sample:
    results = [result.value for result in truth(*forward)]
    g = ordinary(results[0].shape)(rng, results[0].dtype)
    return Sample(gradient, [g, *forward.args, *results], forward.params)


def _layouts(sample: Sample) -> list[Sample]:
    """The same call on views such as `transpose`, `slice` and `broadcast` leave behind."""
    args = sample.args
    transposed = [x.copy(order="F") for x in args]
    stepped = [np.flip(x).repeat(2)[::-2].reshape(x.shape) for x in args]
    # The gradient of a sum is a broadcast, so that is what a gradient kernel often gets first.
    stretched = [np.broadcast_to(x[:1], x.shape) for x in args[:1]]
    mixtures = [transposed, stepped, [*stretched, *args[1:]]]
    return [sample._replace(args=mixture) for mixture in mixtures]
