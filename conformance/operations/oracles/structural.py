"""Moves, reductions and contractions, with each element worked out from its index."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.oracles.elementwise import Oracle, larger, smaller
from refnn.core.dtypes import Shape


def _tabulate(shape: Shape, element: Callable[[Shape], Any]) -> Data:
    result = np.empty(shape, object)
    for index in _indices(shape):
        result[index] = element(index)
    return result


def _indices(shape: Iterable[int]) -> Iterable[Shape]:
    return itertools.product(*map(range, shape))


def _at(x: Data, index: Shape) -> Any:
    """Index an array as if it had been broadcast."""
    own = index[len(index) - x.ndim :]
    return x[tuple(i if size > 1 else 0 for i, size in zip(own, x.shape, strict=True))]


def _reduce(combine: Oracle) -> Oracle:
    def oracle(x: Data, axes: Shape, keepdims: bool) -> Data:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))

        def element(index: Shape) -> Any:
            spans = [range(x.shape[a]) if a in axes else [i] for a, i in enumerate(index)]
            terms = [x[i] for i in itertools.product(*spans)]
            return functools.reduce(combine, terms) if terms else 0

        result = _tabulate(kept, element)
        return result if keepdims else result.squeeze(axes)

    return oracle


def _line(x: Data, index: Shape, axis: int) -> list[Any]:
    return [x[(*index[:axis], i, *index[axis + 1 :])] for i in range(x.shape[axis])]


def _position(choose: Oracle) -> Oracle:
    def first(line: list[Any]) -> int:
        nans = [i for i, x in enumerate(line) if x != x]
        return nans[0] if nans else line.index(choose(line))

    return lambda x, axis, dtype: _tabulate(
        (*x.shape[:axis], 1, *x.shape[axis + 1 :]), lambda i: first(_line(x, i, axis))
    ).squeeze(axis)


def _order(line: list[Any]) -> list[int]:
    return sorted(range(len(line)), key=lambda i: (1, 0) if line[i] != line[i] else (0, line[i]))


def _addresses(x: Data, indices: tuple[Data, ...]) -> Data:
    """For each element of `x[indices]`, its index in `x`."""
    lead = np.broadcast_shapes(*(index.shape for index in indices))
    return _tabulate(
        lead + x.shape[len(indices) :],
        lambda i: (*(_at(index, i[: len(lead)]) for index in indices), *i[len(lead) :]),
    )


def _gather(x: Data, *indices: Data) -> Data:
    addresses = _addresses(x, indices)
    return _tabulate(addresses.shape, lambda i: x[addresses[i]])


def _scatter(combine: Oracle) -> Oracle:
    def oracle(x: Data, updates: Data, *indices: Data) -> Data:
        result = x.copy()
        for address, update in zip(_addresses(x, indices).flat, updates.flat, strict=True):
            result[address] = combine(result[address], update)
        return result

    return oracle


def _unslice(x: Data, shape: Shape, ranges: tuple[range, ...]) -> Data:
    placed = dict(zip(itertools.product(*ranges), x.flat, strict=True))
    return _tabulate(shape, lambda i: placed.get(i, 0))


def _concatenate(*parts: Data, axis: int) -> Data:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return _tabulate(
        tuple(shape), lambda i: [x for part in parts for x in _line(part, i, axis)][i[axis]]
    )


def _matmul(x: Data, y: Data) -> Data:
    def element(i: Shape) -> Any:
        return sum(_at(x, (*i[:-1], k)) * _at(y, (*i[:-2], k, i[-1])) for k in range(x.shape[-1]))

    stack = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return _tabulate((*stack, x.shape[-2], y.shape[-1]), element)


def _gram_schmidt(x: Data) -> Data:
    q = x.copy()
    for *stack, j in _indices((*x.shape[:-2], x.shape[-1])):
        columns = q[tuple(stack)].T
        for earlier in [*columns[:j]] * 2:  # a second pass removes what rounding left
            columns[j] -= earlier * math.fsum(earlier * columns[j])
        columns[j] /= math.hypot(*columns[j])
    return q


def threefry_block(key: Shape, block: Shape) -> Shape:
    """Encrypt two words with Threefry-2x32, in the 20 rounds of Salmon et al. (2011)."""
    schedule = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    left, right = block
    for done in range(21):
        if done % 4 == 0:
            left += schedule[done // 4 % 3]
            right = (right + schedule[(done // 4 + 1) % 3] + done // 4) % 2**32
        if done < 20:
            left += right
            high, low = divmod(right * 2 ** (13, 15, 26, 6, 17, 29, 16, 24)[done % 8], 2**32)
            right = ((high + low) ^ left) % 2**32
    return left % 2**32, right


def _threefry(key: Data, counter: Data) -> Data:
    def word(i: Shape) -> int:
        words = tuple(_at(key, (*i[:-1], half)) for half in (0, 1))
        return threefry_block(words, (0, _at(counter, i[:-1])))[i[-1]]

    return _tabulate((*np.broadcast_shapes(key.shape[:-1], counter.shape), 2), word)


def _pack_bits(x: Data) -> Data:
    def byte(i: Shape) -> int:
        return sum(bit * 2**place for place, bit in enumerate(x[i[:-1]][8 * i[-1] :][:8]))

    return _tabulate((*x.shape[:-1], math.ceil(x.shape[-1] / 8)), byte)


def _xnor_matmul(x: Data, w: Data, size: int, columns: int) -> Data:
    def sign(run: Data, place: int) -> int:
        return 1 if run[place // 8] >> place % 8 & 1 else -1

    def element(i: Shape) -> int:
        start = (i[0] * columns + i[2]) * size
        return sum(sign(x[i[:2]], k) * sign(w, start + k) for k in range(size))

    return _tabulate((*x.shape[:2], columns), element)


STRUCTURAL: dict[str, Oracle] = {
    "argmax": _position(max),
    "argmin": _position(min),
    "argsort": lambda x, dtype: _tabulate(
        x.shape, lambda i: _order(_line(x, i, x.ndim - 1))[i[-1]]
    ),
    "broadcast": lambda x, shape: _tabulate(shape, lambda i: _at(x, i)),
    "concatenate": _concatenate,
    "cumsum": lambda x, axis: _tabulate(x.shape, lambda i: sum(_line(x, i, axis)[: i[axis] + 1])),
    "gather": _gather,
    "iota": lambda size, dtype: [*range(size)],
    "matmul": _matmul,
    "max": _reduce(larger),
    "min": _reduce(smaller),
    "orthonormalize": _gram_schmidt,
    "pack_bits": _pack_bits,
    "reshape": lambda x, shape: _tabulate(
        shape, dict(zip(_indices(shape), x.flat, strict=True)).get
    ),
    "scatter_add": _scatter(operator.add),
    "scatter_max": _scatter(larger),
    "scatter_min": _scatter(smaller),
    "scatter_set": _scatter(lambda old, new: new),
    "slice": lambda x, ranges: _tabulate(
        tuple(map(len, ranges)), lambda i: x[tuple(map(operator.getitem, ranges, i))]
    ),
    "sum": _reduce(operator.add),
    "threefry": _threefry,
    "transpose": lambda x, axes: _tabulate(
        tuple(x.shape[a] for a in axes), lambda i: x[tuple(i[axes.index(a)] for a in range(x.ndim))]
    ),
    "unslice": _unslice,
    "xnor_matmul": _xnor_matmul,
}
