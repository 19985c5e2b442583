"""The one source of randomness: the Threefry-2x32 cipher, which encrypts counters with a key."""

from collections.abc import Sequence

import numpy as np

from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.operation import Primitive
from refnn.ops.rules import broadcast_shapes
from refnn.ops.shapes import with_row_rank


def _threefry_type(key: ArrayType, counter: ArrayType) -> ArrayType:
    if key.shape[-1:] != (2,) or not key.dtype == counter.dtype == np.uint32:
        raise TypeError(f"threefry takes uint32[...,2] and uint32[...], not {key} and {counter}.")
    return ArrayType((*broadcast_shapes("threefry", key.shape[:-1], counter.shape), 2), key.dtype)


def _threefry_rows(mapped: Sequence[bool], key: Array, counter: Array) -> Array:
    rank = max(key.ndim - 1 - mapped[0], counter.ndim - mapped[1])
    return threefry(
        with_row_rank(key, rank + 1) if mapped[0] else key,
        with_row_rank(counter, rank) if mapped[1] else counter,
    )


# Encrypts the block (0, counter). Keys and results have their two words along the last axis.
threefry: Primitive = Primitive("threefry", _threefry_type, batch=_threefry_rows)
