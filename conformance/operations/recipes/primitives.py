"""The recipes of the elementwise primitives, and of those on axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refnn.conformance.operations.makers import (
    Maker,
    cast_edges,
    edge_pairs,
    edges,
    exactly,
    faint,
    fixed,
    ordinary,
    pair_column,
    pair_positions,
    positions,
    scattered,
    tied,
)
from refnn.conformance.operations.recipes.calls import (
    ANY,
    BITS,
    FLOAT,
    INTEGER,
    LARGE,
    LONG,
    NUMBER,
    Call,
    Recipe,
    call,
    mask,
    unary,
)
from refnn.core.dtypes import DType, Shape, as_dtype
from refnn.ops.bits import bytes_for

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _binary(dtypes: Sequence[str], low: float = -4) -> Recipe:
    pairs = [((), ()), ((), (3,)), ((0, 3), (3,)), ((2, 1, 3), (4, 1))]
    return Recipe(
        dtypes,
        ordinary=[call(ordinary((5, 7), low), (5, 7))],
        edges=[call(edges(-1, 1), edges(-1)), call(scattered((101,)), scattered((101,)))],
        shapes=[call(ordinary(x, low), y) for x, y in pairs],
        large=[call(ordinary(LARGE, low), LARGE[1:])],
    )


def _conversion(dtypes: Sequence[str], targets: Sequence[Callable[[DType], DType]]) -> Recipe:
    def hard(rng: np.random.Generator, dtype: DType) -> Any:
        return np.concatenate([edges(-1)(rng, dtype), cast_edges(rng, dtype)])

    return Recipe(
        dtypes,
        ordinary=[call((5, 7), dtype=target) for target in targets],
        edges=[call(hard, dtype=target) for target in targets],
        shapes=[call(shape, dtype=target) for shape in [(), (0, 3)] for target in targets[::4]],
        large=[call(LARGE, dtype=target) for target in targets[::4]],
    )


def _named(name: str) -> Callable[[DType], DType]:
    return lambda _: as_dtype(name)


def _of_same_width(kind: str) -> Callable[[DType], DType]:
    return lambda dtype: np.dtype(f"{kind}{dtype.itemsize}") if dtype.itemsize > 1 else dtype


def _same(dtype: DType) -> DType:
    return dtype


def _reduction(dtypes: Sequence[str], *more_shapes: Call) -> Recipe:
    def over(x: Maker | Shape, *axes: int, keepdims: bool = False) -> Call:
        return call(x, axes=axes, keepdims=keepdims)

    return Recipe(
        dtypes,
        ordinary=[over((5, 7), 0), over((5, 7), 1, keepdims=True), over((3, 4, 2), 0, 2)],
        edges=[over(edge_pairs, 1), over(tied((5, 7)), 1), over(faint((5, 7)), 1)],
        shapes=[over(()), over((3,)), over((2, 3), 0, 1), over((0, 3), 1), *more_shapes],
        large=[
            *(over(ordinary(LARGE, 0), *axes) for axes in [(0,), (1,), (0, 1)]),
            over(ordinary((LONG, 2), 0), 0),
            over(ordinary((2, LONG), 0), 1),
        ],
    )


def _along_axis(dtypes: Sequence[str], *more_shapes: Call, **params: Any) -> Recipe:
    return Recipe(
        dtypes,
        ordinary=[call((5, 7), axis=0, **params), call((3, 4, 2), axis=1, **params)],
        edges=[call(edge_pairs, axis=1, **params), call(tied((5, 7)), axis=1, **params)],
        shapes=[call((1,), axis=0, **params), call((0, 3), axis=1, **params), *more_shapes],
        large=[call(ordinary(LARGE, 0), axis=axis, **params) for axis in (0, 1)],
    )


def _scatter(dtypes: Sequence[str]) -> Recipe:
    return Recipe(
        dtypes,
        ordinary=[
            call((5, 3), (9, 3), positions((9,), 5)),
            call((3, 4), (2, 5), positions((2, 1), 3), positions((5,), 4, "int8")),
        ],
        edges=[
            call(pair_column(0), pair_column(1), pair_positions),
            call(tied((3,)), tied((12,)), positions((12,), 3)),
        ],
        shapes=[
            call((4,), (), positions((), 4, "int64")),
            call((4, 2), (0, 2), positions((0,), 4)),
            call((4, 0), (3, 0), positions((3,), 4, "uint8")),
            call((4,), (6,), positions((6,), 4, "uint64")),
        ],
        large=[
            call(LARGE, LARGE, positions(LARGE[:1], LARGE[0])),
            call((3,), ordinary((LONG,), 0), positions((LONG,), 3)),
        ],
    )


_STEPS = (range(1, 5, 2), range(6, -1, -3))  # of a 5 x 7 array, 2 x 3
_INSIDE = (range(1, 272), range(263))


def _xnor(groups: int, rows: int, size: int, columns: int) -> Call:
    x, w = (groups, rows, bytes_for(size)), (bytes_for(groups * columns * size),)
    return call(x, w, size=size, columns=columns)


TABLE = {
    "abs negative sign": unary(NUMBER),
    "invert": unary(BITS),
    "cos erf exp expm1 floor round sigmoid sin tanh": unary(FLOAT),
    "log rsqrt sqrt": unary(FLOAT, low=0.1),
    "erfinv log1p": unary(FLOAT, -0.95, 0.95),
    "add floor_divide multiply remainder subtract": _binary(NUMBER),
    "arctan2 divide nextafter": _binary(FLOAT),
    "power": _binary(FLOAT, low=0.1),
    "equal less less_equal maximum minimum not_equal": _binary(ANY),
    "bitwise_and bitwise_or bitwise_xor": _binary(BITS),
    "left_shift right_shift": _binary(INTEGER),
    "cast": _conversion(ANY, [*map(_named, ANY)]),
    "bitcast": _conversion(NUMBER, [*map(_of_same_width, "ufi")]),
    "where": Recipe(
        ANY,
        ordinary=[call(mask(5, 7), (5, 7), (5, 7))],
        edges=[call(fixed(edges(2, 1, 1), "bool"), edges(-1, 1), edges(-1))],
        shapes=[call(mask(), (), ()), call(mask(0, 1), (3,), ()), call(mask(3), (), (2, 1))],
        large=[call(mask(*LARGE), LARGE, ())],
    ),
    "iota": Recipe(
        NUMBER,
        ordinary=[call(size=7, dtype=_same)],
        edges=[call(size=128, dtype=_same)],
        shapes=[call(size=0, dtype=_same), call(size=1, dtype=_same)],
        large=[call(size=LONG, dtype=_same)],
    ),
    "reshape": Recipe(
        ANY,
        ordinary=[call((4, 6), shape=(3, 2, 4))],
        edges=[call(edges(5, 7), shape=(35,))],
        shapes=[call((), shape=(1, 1)), call((1,), shape=()), call((0, 3), shape=(2, 0))],
        large=[call(LARGE, shape=LARGE[::-1])],
    ),
    "transpose": Recipe(
        ANY,
        ordinary=[call((2, 3, 4), axes=(1, 2, 0))],
        edges=[call(edge_pairs, axes=(1, 0))],
        shapes=[call((), axes=()), call((0, 3), axes=(1, 0)), call((3, 3), axes=(0, 1))],
        large=[call(LARGE, axes=(1, 0))],
    ),
    "broadcast": Recipe(
        ANY,
        ordinary=[call((3, 1), shape=(2, 3, 4))],
        edges=[call(edges(35, 1), shape=(35, 2))],
        shapes=[call((), shape=()), call((), shape=(3,)), call((1, 2), shape=(0, 2))],
        large=[call(LARGE[1:], shape=LARGE)],
    ),
    "slice": Recipe(
        ANY,
        ordinary=[call((5, 7), ranges=_STEPS)],
        edges=[call(edges(5, 7), ranges=(range(5), range(7)[::-1]))],
        shapes=[call((), ranges=()), call((3, 2), ranges=(range(-1, -1, -1), range(2)))],
        large=[call((273, 263), ranges=_INSIDE)],
    ),
    "unslice": Recipe(
        ANY,
        ordinary=[call((2, 3), shape=(5, 7), ranges=_STEPS)],
        edges=[call(edges(5, 7), shape=(5, 7), ranges=(range(5), range(7)[::-1]))],
        shapes=[call((), shape=(), ranges=()), call((0,), shape=(3,), ranges=(range(0),))],
        large=[call(LARGE, shape=(273, 263), ranges=_INSIDE)],
    ),
    "concatenate": Recipe(
        ANY,
        ordinary=[call((2, 3), (4, 3), axis=0), call((2, 1, 3), (2, 4, 3), (2, 2, 3), axis=1)],
        edges=[call(edges(-1), edges(-1), axis=0)],
        shapes=[call((3,), axis=0), call((2, 0), (2, 3), axis=1), call((0, 1), (0, 2), axis=1)],
        large=[call(LARGE, (LARGE[0], 2), axis=1)],
    ),
    "sum": _reduction(NUMBER, call((0, 3), axes=(0,), keepdims=True)),
    "max min": _reduction(ANY),
    "cumsum": _along_axis(NUMBER, call((0, 3), axis=0)),
    "argmax argmin": _along_axis(ANY, call((2, 3), axis=1, dtype=INT64), dtype=INT32),
    "argsort": Recipe(
        ANY,
        ordinary=[call((5, 7), dtype=INT32)],
        edges=[call(x, dtype=INT32) for x in (edges(-1), edge_pairs, tied((2, 40)))],
        shapes=[call(shape, dtype=INT64) for shape in [(1,), (0, 3), (3, 0), (2, 3, 4)]],
        large=[call(LARGE, dtype=INT32)],
    ),
    "gather": Recipe(
        ANY,
        ordinary=[
            call((5, 3), positions((9,), 5)),
            call((3, 4, 2), positions((2, 1), 3), positions((5,), 4, "int8")),
        ],
        edges=[call(pair_column(0), pair_positions), call((200,), positions((9,), 100, "int8"))],
        shapes=[
            call((4,), positions((), 4, "int64")),
            call((4, 2), positions((0,), 4)),
            call((4, 0), positions((3,), 4, "uint8")),
            call((4,), positions((6,), 4, "uint64")),
        ],
        large=[call(LARGE, positions(LARGE[:1], LARGE[0]))],
    ),
    "scatter_add": _scatter(NUMBER),
    "scatter_max scatter_min scatter_set": _scatter(ANY),
    "matmul": Recipe(
        NUMBER,
        ordinary=[call((5, 7), (7, 3)), call((2, 1, 3, 4), (3, 4, 2))],
        edges=[call(edges(-1, 1), edges(1, -1))],
        shapes=[
            *(call((m, k), (k, n)) for m, k, n in [(0, 3, 2), (2, 0, 3), (1, 5, 1), (3, 5, 1)]),
            call((0, 2, 3), (3, 4)),
            call((2, 3), (2, 3, 4)),
        ],
        large=[call((271, 9), (9, 263)), call(ordinary((3, 4099), 0), ordinary((4099, 2), 0))],
    ),
    "orthonormalize": Recipe(
        FLOAT,
        ordinary=[call((7, 3)), call((2, 6, 2))],
        edges=[call(exactly([[0, -2], [3, 0]])), call(exactly([[-1e4, 1], [1e4, 3], [0, 1e4]]))],
        shapes=[call((1, 1)), call((3, 0)), call((0, 3, 2))],
        large=[call((67, 31))],
    ),
    "threefry": Recipe(
        ["uint32"],
        ordinary=[call((2,), (3,)), call((2,), (5, 7))],
        edges=[call(edge_pairs, edges(-1, 1))],
        shapes=[call((2,), ()), call((2,), (0,)), call((1, 1, 2), (3,)), call((3, 1, 2), (4,))],
        large=[call((2,), LARGE), call((LONG, 2), ())],
    ),
    "pack_bits": Recipe(
        ["bool"],
        ordinary=[call((3, 16)), call((2, 3, 13))],
        edges=[call(exactly([[bit] * 9 for bit in (False, True)]))],
        shapes=[call((1,)), call((0, 9)), call((3, 0))],
        large=[call(LARGE)],
    ),
    "xnor_matmul": Recipe(
        ["uint8"],
        ordinary=[_xnor(1, 3, 64, 4), _xnor(2, 5, 13, 3), _xnor(1, 2, 131, 5)],
        edges=[call(exactly([[[0] * 38, [255] * 38]]), exactly([255] * 75), size=300, columns=2)],
        shapes=[
            _xnor(*n)
            for n in [(0, 2, 9, 3), (2, 0, 9, 3), (2, 3, 0, 3), (2, 3, 9, 0), (3, 1, 1, 1)]
        ],
        large=[
            _xnor(*n)
            for n in [(1, 3, 2048, 1061), (2, 1061, 2051, 3), (1, 263, 70, 271), (1, LONG, 9, 2)]
        ],
    ),
}
