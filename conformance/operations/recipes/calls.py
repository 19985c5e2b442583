"""What recipes are written in.

An argument is a maker, or just a shape, which stands for ordinary values. A parameter may be a
function of the dtype.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refnn.conformance.operations.makers import (
    Maker,
    edges,
    fixed,
    ordinary,
    scattered,
    thresholds,
)
from refnn.core.dtypes import Shape

FLOAT = ("float32", "float64", "float16", "bfloat16")
INTEGER = ("int32", "uint32", "int8", "uint8", "int16", "uint16", "int64", "uint64")
NUMBER, BITS, ANY = (*FLOAT, *INTEGER), (*INTEGER, "bool"), (*FLOAT, *INTEGER, "bool")


class Call(NamedTuple):
    args: Sequence[Maker]
    params: dict[str, Any]


class Recipe(NamedTuple):
    """The dtypes that an operation takes, and its calls in four groups."""

    dtypes: Sequence[str]
    ordinary: Sequence[Call]  # small, and smooth enough for finite differences
    edges: Sequence[Call]  # hard values
    shapes: Sequence[Call]  # 0-d, empty, broadcast and the like
    large: Sequence[Call]  # many blocks, or more terms than 16 bits can add up


def call(*args: Maker | Shape, **params: Any) -> Call:
    return Call([ordinary(x) if isinstance(x, tuple) else x for x in args], params)


LARGE = (271, 263)  # primes, so that no block size divides them
LONG = 33_001


def mask(*shape: int) -> Maker:
    return fixed(ordinary(shape), "bool")


def unary(dtypes: Sequence[str], low: float = -4, high: float = 4) -> Recipe:
    return Recipe(
        dtypes,
        ordinary=[call(ordinary((5, 7), low, high))],
        edges=[call(edges(-1)), call(scattered((101,))), *[call(thresholds)] * (dtypes is FLOAT)],
        shapes=[call(ordinary(shape, low, high)) for shape in [(), (0, 3), (2, 1, 3)]],
        large=[call(ordinary(LARGE, low, high))],
    )
