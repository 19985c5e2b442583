"""The primitives that move elements without changing them."""

import itertools
import operator

import numpy as np

from refnn.conformance.operations.entry import Entry, jnp, lax
from refnn.conformance.operations.errors import EXACT, MOVE
from refnn.conformance.operations.loops import at, indices_of, line, tabulate
from refnn.conformance.operations.makers import Data, edge_pairs, edges
from refnn.conformance.operations.recipes import ANY, LARGE, LONG, NUMBER, Recipe, call
from refnn.core.dtypes import DType, Shape


def _same(dtype: DType) -> DType:
    return dtype


_STEPS = (range(1, 5, 2), range(6, -1, -3))  # of a 5 x 7 array, 2 x 3
_INSIDE = (range(1, 272), range(263))


def _unslice(x: Data, shape: Shape, ranges: tuple[range, ...]) -> Data:
    placed = dict(zip(itertools.product(*ranges), x.flat, strict=True))
    return tabulate(shape, lambda i: placed.get(i, 0))


def _concatenate(*parts: Data, axis: int) -> Data:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return tabulate(
        tuple(shape), lambda i: [x for part in parts for x in line(part, i, axis)][i[axis]]
    )


ENTRIES = {
    "iota": Entry(
        Recipe(
            NUMBER,
            ordinary=[call(size=7, dtype=_same)],
            edges=[call(size=128, dtype=_same)],
            shapes=[call(size=0, dtype=_same), call(size=1, dtype=_same)],
            large=[call(size=LONG, dtype=_same)],
        ),
        lambda size, dtype: [*range(size)],
        EXACT,
        lambda size, dtype: lax.iota(dtype, size),
        has_slope=False,
    ),
    "reshape": Entry(
        Recipe(
            ANY,
            ordinary=[call((4, 6), shape=(3, 2, 4))],
            edges=[call(edges(5, 7), shape=(35,))],
            shapes=[call((), shape=(1, 1)), call((1,), shape=()), call((0, 3), shape=(2, 0))],
            large=[call(LARGE, shape=LARGE[::-1])],
        ),
        lambda x, shape: tabulate(shape, dict(zip(indices_of(shape), x.flat, strict=True)).get),
        MOVE,
        jnp.reshape,
        signed_zeros=True,
    ),
    "transpose": Entry(
        Recipe(
            ANY,
            ordinary=[call((2, 3, 4), axes=(1, 2, 0))],
            edges=[call(edge_pairs, axes=(1, 0))],
            shapes=[call((), axes=()), call((0, 3), axes=(1, 0)), call((3, 3), axes=(0, 1))],
            large=[call(LARGE, axes=(1, 0))],
        ),
        lambda x, axes: tabulate(
            tuple(x.shape[a] for a in axes),
            lambda i: x[tuple(i[axes.index(a)] for a in range(x.ndim))],
        ),
        MOVE,
        jnp.transpose,
        signed_zeros=True,
    ),
    "broadcast": Entry(
        Recipe(
            ANY,
            ordinary=[call((3, 1), shape=(2, 3, 4))],
            edges=[call(edges(35, 1), shape=(35, 2))],
            shapes=[call((), shape=()), call((), shape=(3,)), call((1, 2), shape=(0, 2))],
            large=[call(LARGE[1:], shape=LARGE)],
        ),
        lambda x, shape: tabulate(shape, lambda i: at(x, i)),
        MOVE,
        jnp.broadcast_to,
        signed_zeros=True,
    ),
    "slice": Entry(
        Recipe(
            ANY,
            ordinary=[call((5, 7), ranges=_STEPS)],
            edges=[call(edges(5, 7), ranges=(range(5), range(7)[::-1]))],
            shapes=[call((), ranges=()), call((3, 2), ranges=(range(-1, -1, -1), range(2)))],
            large=[call((273, 263), ranges=_INSIDE)],
        ),
        lambda x, ranges: tabulate(
            tuple(map(len, ranges)), lambda i: x[tuple(map(operator.getitem, ranges, i))]
        ),
        MOVE,
        lambda x, ranges: x[np.ix_(*ranges)],
        signed_zeros=True,
    ),
    "unslice": Entry(
        Recipe(
            ANY,
            ordinary=[call((2, 3), shape=(5, 7), ranges=_STEPS)],
            edges=[call(edges(5, 7), shape=(5, 7), ranges=(range(5), range(7)[::-1]))],
            shapes=[call((), shape=(), ranges=()), call((0,), shape=(3,), ranges=(range(0),))],
            large=[call(LARGE, shape=(273, 263), ranges=_INSIDE)],
        ),
        _unslice,
        MOVE,
        lambda x, shape, ranges: jnp.zeros(shape, x.dtype).at[np.ix_(*ranges)].set(x),
        signed_zeros=True,
    ),
    "concatenate": Entry(
        Recipe(
            ANY,
            ordinary=[call((2, 3), (4, 3), axis=0), call((2, 1, 3), (2, 4, 3), (2, 2, 3), axis=1)],
            edges=[call(edges(-1), edges(-1), axis=0)],
            shapes=[call((3,), axis=0), call((2, 0), (2, 3), axis=1), call((0, 1), (0, 2), axis=1)],
            large=[call(LARGE, (LARGE[0], 2), axis=1)],
        ),
        _concatenate,
        MOVE,
        lambda *parts, axis: jnp.concatenate(parts, axis),
        signed_zeros=True,
    ),
}
