"""A recipe lists the calls that an operation is tried on.

An argument is a maker, or just a shape, which stands for ordinary values. A parameter may be a
function of the dtype.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from refnn.backends.dtypes import DTYPES
from refnn.conformance.operations.makers import Maker, edges, fixed, ordinary, scattered, thresholds
from refnn.core.dtypes import DType, Shape, as_dtype


def _dtypes(kinds: str, then: Callable[[DType], object]) -> tuple[str, ...]:
    """Name the dtypes of these kinds: the usual ones, of 32 bits, and `then` the others."""
    found = [as_dtype(name) for name, row in DTYPES.items() if row.kind in kinds]
    return tuple(x.name for x in sorted(found, key=lambda x: (x.itemsize != 4, then(x))))


FLOAT = _dtypes("f", lambda dtype: -dtype.itemsize)
INTEGER = _dtypes("iu", lambda dtype: (dtype.itemsize, dtype.kind))
NUMBER, BITS, ANY = (*FLOAT, *INTEGER), (*INTEGER, "bool"), (*FLOAT, *INTEGER, "bool")


class Call(NamedTuple):
    args: Sequence[Maker]
    params: dict[str, object]


class Recipe(NamedTuple):
    """The dtypes that an operation takes, and its calls in four groups."""

    dtypes: Sequence[str]
    ordinary: Sequence[Call]  # small, and smooth enough for finite differences
    edges: Sequence[Call]  # hard values
    shapes: Sequence[Call]  # 0-d, empty, broadcast and the like
    large: Sequence[Call]  # many blocks, or more terms than 16 bits can add up


def call(*args: Maker | Shape, **params: object) -> Call:
    return Call([ordinary(x) if isinstance(x, tuple) else x for x in args], params)


LARGE = (271, 263)  # primes, so that no block size divides them
LONG = 33_001


def mask(*shape: int) -> Maker:
    return fixed(ordinary(shape), "bool")


def terms(*shape: int) -> Maker:
    """Positive terms of one size, whose sums show a bias in rounding."""
    return ordinary(shape, 0.5, 1.5)


SUMS, TERMS = 64, 1031
WIDE, TALL = terms(SUMS, TERMS), terms(TERMS, SUMS)


def unary(dtypes: Sequence[str], low: float = -4, high: float = 4) -> Recipe:
    return Recipe(
        dtypes,
        ordinary=[call(ordinary((5, 7), low, high))],
        edges=[call(edges(-1)), call(scattered((101,))), *[call(thresholds)] * (dtypes is FLOAT)],
        shapes=[call(ordinary(shape, low, high)) for shape in [(), (0, 3), (2, 1, 3)]],
        large=[call(ordinary(LARGE, low, high))],
    )


def binary(dtypes: Sequence[str], low: float = -4) -> Recipe:
    pairs = [((), ()), ((), (3,)), ((0, 3), (3,)), ((2, 1, 3), (4, 1))]
    return Recipe(
        dtypes,
        ordinary=[call(ordinary((5, 7), low), (5, 7))],
        edges=[call(edges(-1, 1), edges(-1)), call(scattered((101,)), scattered((101,)))],
        shapes=[call(ordinary(x, low), y) for x, y in pairs],
        large=[call(ordinary(LARGE, low), LARGE[1:])],
    )
