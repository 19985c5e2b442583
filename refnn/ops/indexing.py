"""Primitives that read and write at positions held in arrays.

`gather(x, i, j)` is NumPy's `x[i, j]`: each index array addresses one leading axis, and they
broadcast together. A scatter is the matching write, `scatter_add(x, updates, i, j)`. A negative
index counts from the end, and one out of range raises IndexError.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.core.operation import Cotangents, Primitive, each
from refnn.ops.elementwise import only_where, scalar, to_dtype
from refnn.ops.rules import ANY, INTEGER, NUMBER, broadcast_shapes, common_type
from refnn.ops.shapes import align_rows, all_with_rows, broadcast, iota, reshape, with_row_rank

INT32 = np.dtype(np.int32)


def filled(value: float, like: Array) -> Array:
    """Return an array of one value, with the shape and dtype of `like`."""
    return broadcast(scalar(value, like), shape=like.shape)


def _gathered_shape(x: ArrayType, indices: Sequence[ArrayType]) -> Shape:
    if not 0 < len(indices) <= len(x.shape):
        raise IndexError(f"{x} can't be indexed along {len(indices)} axes.")
    for index in indices:
        common_type("An index", INTEGER, index)
    return broadcast_shapes("Indexing", *(i.shape for i in indices)) + x.shape[len(indices) :]


def _with_row_index(rows: int, indices: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """Put an index for the axis of rows before the others."""
    rank = max(index.ndim - has_rows for index, has_rows in zip(indices, mapped, strict=True))
    return [with_row_rank(iota(size=rows, dtype=INT32), rank), *align_rows(indices, mapped)]


def _gather_rows(mapped: Sequence[bool], x: Array, *indices: Array) -> Array:
    if mapped[0]:
        return gather(x, *_with_row_index(len(x), indices, mapped[1:]))
    return gather(x, *align_rows(indices, mapped[1:]))


gather: Primitive = Primitive(
    "gather",
    lambda x, *indices: x.with_shape(_gathered_shape(x, indices)),
    each(lambda g, y, x, *indices: scatter_add(filled(0, x), g, *indices)),
    _gather_rows,
)


def _scatter(name: str, kinds: str, vjp: Callable[..., Cotangents]) -> Primitive:
    def infer(x: ArrayType, updates: ArrayType, *indices: ArrayType) -> ArrayType:
        if updates.shape != (shape := _gathered_shape(x, indices)):
            raise ShapeError(f"{name} needs updates of shape {shape}, not {updates.shape}.")
        return common_type(name, kinds, x, updates)

    def batch(mapped: Sequence[bool], *args: Array) -> Array:
        x, updates, *_ = all_with_rows(args, mapped)
        return primitive(x, updates, *_with_row_index(len(x), args[2:], mapped[2:]))

    primitive = Primitive(name, infer, vjp, batch)
    return primitive


def _to_last_writer(g: Array, y: Array, x: Array, updates: Array, *indices: Array) -> Array:
    """Of several updates to one position only the last had any effect. Replay to see which."""
    count = len(indices)
    shape = updates.shape[: updates.ndim - (x.ndim - count)]
    tickets = reshape(iota(size=math.prod(shape), dtype=INT32), shape=shape)
    winners = scatter_set(broadcast(scalar(0, tickets), shape=x.shape[:count]), tickets, *indices)
    won = reshape(gather(winners, *indices) == tickets, shape=shape + (1,) * (x.ndim - count))
    return only_where(won, gather(g, *indices))


def _share_among_ties(
    cotangents: Sequence[Array], results: Sequence[Array], args: Sequence[Array], _: object
) -> Cotangents:
    (g,), (y,), (x, updates, *indices) = cotangents, results, args
    kept, chosen = x == y, updates == gather(y, *indices)
    share = g / scatter_add(to_dtype(kept, g.dtype), to_dtype(chosen, g.dtype), *indices)
    return only_where(kept, share), only_where(chosen, gather(share, *indices))


scatter_add: Primitive = _scatter(
    "scatter_add",
    NUMBER,
    each(lambda g, *_: g, lambda g, y, x, updates, *indices: gather(g, *indices)),
)
scatter_set: Primitive = _scatter(
    "scatter_set",
    ANY,
    each(
        lambda g, y, x, updates, *indices: scatter_set(g, filled(0, updates), *indices),
        _to_last_writer,
    ),
)
scatter_max = _scatter("scatter_max", ANY, _share_among_ties)
scatter_min = _scatter("scatter_min", ANY, _share_among_ties)
