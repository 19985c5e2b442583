"""A file is compared with what the caller has before anything is read, so all faults show at once.

Only places and types count. A list matches a tuple, a dict matches a named tuple, and a saved
16-bit float matches float32, which holds it exactly.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from refnn.checkpoint.layout import Tensor
from refnn.checkpoint.nodes import Place, label
from refnn.core.array import Array, ShapeDtypeStruct
from refnn.core.dtypes import ArrayType, accumulator, is_float
from refnn.variables import Variable

Leaves = Mapping[Place, Any]


def mismatches(wanted: Leaves, saved: Leaves) -> Iterator[str]:
    """Yield a line for each leaf of `wanted` that `saved` lacks, or has with another type."""
    for place, leaf in wanted.items():
        if place not in saved:
            yield f"{label(place)}: expected {_describe(leaf)}, but the file has nothing there"
        elif not _agree(leaf, saved[place]):
            found = _describe(saved[place])
            yield f"{label(place)}: expected {_describe(leaf)}, but the file has {found}"


def leftovers(wanted: Leaves, saved: Leaves) -> Iterator[str]:
    """Yield a line for each leaf of `saved` that isn't wanted."""
    for place, leaf in saved.items():
        if place not in wanted:
            yield f"{label(place)}: the file has {_describe(leaf)}, which nothing asked for"


def listing(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join([heading, *lines])


def widened(value: Any, wanted: Any) -> Any:
    """Return a saved value in the dtype of the leaf that it has matched."""
    needed = _array_type(wanted)
    if isinstance(value, Array) and needed and value.dtype != needed.dtype:
        return value.astype(needed.dtype)
    return value


def _array_type(leaf: Any) -> ArrayType | None:
    if isinstance(leaf, Tensor | Array):
        return leaf.type
    if isinstance(leaf, Variable):
        return ArrayType(leaf.shape, leaf.true_dtype)
    if isinstance(leaf, ShapeDtypeStruct):
        return ArrayType(leaf.shape, leaf.dtype, leaf.weak_type)
    if isinstance(leaf, np.ndarray | np.generic):
        return ArrayType(leaf.shape, np.dtype(leaf.dtype.type))
    return None


def _describe(leaf: Any) -> str:
    return "None" if leaf is None else str(_array_type(leaf) or f"a Python {type(leaf).__name__}")


def _agree(wanted: Any, saved: Any) -> bool:
    first, second = _array_type(wanted), _array_type(saved)
    if first and second:
        return first.shape == second.shape and first.dtype in (
            second.dtype,
            accumulator(second.dtype),
        )
    array, value = (first, saved) if first else (second, wanted)
    if array:  # a Python number comes out of `jit` or `eval_shape` as a weak scalar
        kind = float if is_float(array.dtype) else int
        return array.weak and not array.shape and type(value) is kind
    return type(wanted) is type(saved)
