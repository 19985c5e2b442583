"""A file is compared with what the caller has before anything is read, so all faults show at once.

Places, types and static data count. A list matches a tuple, a dict matches a named tuple, and a
saved 16-bit float matches float32, which holds it exactly.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from refnn.checkpoint.copies import Copies
from refnn.checkpoint.files import Contents
from refnn.checkpoint.layout import Tensor
from refnn.checkpoint.nodes import Place, label, places, static_data
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, accumulator, is_float
from refnn.core.typing import PyTree
from refnn.distribute.values import PerReplica
from refnn.transforms.abstract import ShapeDtypeStruct
from refnn.variables import Variable

Leaves = Mapping[Place, PyTree]


def saved_leaves(contents: Contents, wanted: Leaves) -> dict[Place, PyTree]:
    """Return a file's leaves by place. Where it has only names, each is at the place it spells."""
    if contents.static is not None:
        return dict(places(contents.tree))
    spelled = {joint.join(map(str, at)): at for joint in (".", "//", "/") for at in wanted}
    saved: dict[Place, PyTree] = {}
    for name, tensor in contents.tree.items():
        place = spelled.get(name, (name,))
        saved[(name, "(again)") if place in saved else place] = tensor
    return saved


def mismatches(wanted: Leaves, saved: Leaves) -> Iterator[str]:
    """Yield a line for each leaf of `wanted` that `saved` lacks, or has with another type."""
    for place, leaf in wanted.items():
        if place not in saved:
            yield f"{label(place)}: expected {_describe(leaf)}, but the file has nothing there"
        elif not _agree(leaf, saved[place]):
            found = _describe(saved[place])
            yield f"{label(place)}: expected {_describe(leaf)}, but the file has {found}"


def static_mismatches(wanted: PyTree, contents: Contents) -> Iterator[str]:
    """Yield a line for each node of `wanted` whose static data isn't what was saved."""
    for place, data in static_data(wanted):
        if (found := (contents.static or {}).get(place, data)) != data:
            yield f"{label(place)}: expected the static data {data}, but the file has {found}"


def leftovers(wanted: Leaves, saved: Leaves) -> Iterator[str]:
    """Yield a line for each leaf of `saved` that isn't wanted."""
    for place, leaf in saved.items():
        if place not in wanted:
            yield f"{label(place)}: the file has {_describe(leaf)}, which nothing asked for"


def listing(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join([heading, *lines])


def widened(value: object, wanted: object) -> PyTree:
    """Return a saved value in the dtype of the leaf that it has matched."""
    if isinstance(value, PerReplica):
        return PerReplica(widened(copy, wanted) for copy in value.values)
    needed = _array_type(wanted)
    if isinstance(value, Array) and needed and value.dtype != needed.dtype:
        return value.astype(needed.dtype)
    return value


def _array_type(leaf: object) -> ArrayType | None:
    if isinstance(leaf, Copies):
        return _array_type(leaf.copies[0])
    if isinstance(leaf, Tensor | Array):
        return leaf.type
    if isinstance(leaf, Variable):
        return ArrayType(leaf.shape, leaf.true_dtype)
    if isinstance(leaf, ShapeDtypeStruct):
        return ArrayType(leaf.shape, leaf.dtype, leaf.weak_type)
    if isinstance(leaf, np.ndarray | np.generic):
        return ArrayType(leaf.shape, np.dtype(leaf.dtype.type))
    return None


def _describe(leaf: object) -> str:
    if isinstance(leaf, Copies) and leaf.combined is None:
        return (
            f"{len(leaf.copies)} replicas' copies of {_array_type(leaf)}, which differ. Restore "
            "them to as many replicas, or `load` the file and choose among their `values`"
        )
    return "None" if leaf is None else str(_array_type(leaf) or f"a Python {type(leaf).__name__}")


def _agree(wanted: object, saved: object) -> bool:
    if isinstance(saved, Copies) and saved.combined is None and not saved.fit(wanted):
        return False
    first, second = _array_type(wanted), _array_type(saved)
    if first and second:
        holds = first.dtype in (second.dtype, accumulator(second.dtype))
        return holds and first.shape == second.shape
    array, value = (first, saved) if first else (second, wanted)
    if array:  # a Python number comes out of `jit` or `eval_shape` as a weak scalar
        kind = float if is_float(array.dtype) else int
        return array.weak and not array.shape and type(value) is kind
    return type(wanted) is type(saved)
