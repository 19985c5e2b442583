"""The primitives that read and write at positions held in arrays."""

import operator
from collections.abc import Sequence

import numpy as np

from refnn.conformance.operations.entry import Entry, Function
from refnn.conformance.operations.errors import LARGEST, LEAST, MOVE, SUM
from refnn.conformance.operations.loops import at, larger, smaller, tabulate
from refnn.conformance.operations.makers import (
    Data,
    ordinary,
    pair_column,
    pair_positions,
    positions,
    tied,
)
from refnn.conformance.operations.recipes import (
    ANY,
    LARGE,
    LONG,
    NUMBER,
    SUMS,
    TERMS,
    Recipe,
    call,
    terms,
)
from refnn.core.dtypes import DType


def _scatter_recipe(dtypes: Sequence[str]) -> Recipe:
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


def _each_place(rng: np.random.Generator, _: DType) -> Data:
    return rng.permutation(np.arange(SUMS, dtype=np.int32).repeat(TERMS))


def _addresses(x: Data, indices: tuple[Data, ...]) -> Data:
    """For each element of `x[indices]`, its index in `x`."""
    lead = np.broadcast_shapes(*(index.shape for index in indices))
    return tabulate(
        lead + x.shape[len(indices) :],
        lambda i: (*(at(index, i[: len(lead)]) for index in indices), *i[len(lead) :]),
    )


def _gather(x: Data, *indices: Data) -> Data:
    addresses = _addresses(x, indices)
    return tabulate(addresses.shape, lambda i: x[addresses[i]])


def _scatter(combine: Function) -> Function:
    def oracle(x: Data, updates: Data, *indices: Data) -> Data:
        result = x.copy()
        for address, update in zip(_addresses(x, indices).flat, updates.flat, strict=True):
            result[address] = combine(result[address], update)
        return result

    return oracle


def _scatter_in_jax(method: str) -> Function:
    return lambda x, updates, *indices: getattr(x.at[indices], method)(updates)


ENTRIES = {
    "gather": Entry(
        Recipe(
            ANY,
            ordinary=[
                call((5, 3), positions((9,), 5)),
                call((3, 4, 2), positions((2, 1), 3), positions((5,), 4, "int8")),
            ],
            edges=[
                call(pair_column(0), pair_positions),
                call((200,), positions((9,), 100, "int8")),
            ],
            shapes=[
                call((4,), positions((), 4, "int64")),
                call((4, 2), positions((0,), 4)),
                call((4, 0), positions((3,), 4, "uint8")),
                call((4,), positions((6,), 4, "uint64")),
            ],
            large=[call(LARGE, positions(LARGE[:1], LARGE[0]))],
        ),
        _gather,
        MOVE,
        lambda x, *indices: x[tuple(i.astype(int) for i in indices)],
        signed_zeros=True,
    ),
    "scatter_add": Entry(
        _scatter_recipe(NUMBER),
        _scatter(operator.add),
        SUM,
        _scatter_in_jax("add"),
        long_sums=[call(terms(SUMS), terms(SUMS * TERMS), _each_place)],
    ),
    "scatter_max": Entry(
        _scatter_recipe(ANY),
        _scatter(larger),
        LARGEST,
        _scatter_in_jax("max"),
        gradient_at_edges=True,
    ),
    "scatter_min": Entry(
        _scatter_recipe(ANY),
        _scatter(smaller),
        LEAST,
        _scatter_in_jax("min"),
        gradient_at_edges=True,
    ),
    "scatter_set": Entry(
        _scatter_recipe(ANY),
        _scatter(lambda old, new: new),
        MOVE,
        _scatter_in_jax("set"),
        signed_zeros=True,
        gradient_at_edges=True,
    ),
}
