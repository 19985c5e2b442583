"""A signature is a layer's inputs without their data: the same nesting, with a ShapeDtype each."""

import dataclasses
import operator
from collections.abc import Sequence

from refnn import tree
from refnn.core.array import as_array
from refnn.core.dtypes import DType, Shape, as_dtype, narrow
from refnn.core.typing import DTypeLike, PyTree
from refnn.transforms.abstract import ShapeDtypeStruct


@dataclasses.dataclass(frozen=True, init=False)
class ShapeDtype:
    """The shape and the dtype of an array. TypeError unless `shape` is a tuple or a list."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Sequence[int], dtype: DTypeLike = "float32") -> None:
        if not isinstance(shape, tuple | list):
            raise TypeError(f"A shape is a tuple or a list, such as (3,), but this is {shape!r}.")
        vars(self).update(shape=tuple(map(operator.index, shape)), dtype=as_dtype(dtype))

    def as_tuple(self) -> tuple[Shape, DType]:
        """Return the shape and the dtype."""
        return self.shape, self.dtype

    def replace(self, **kwargs: PyTree) -> "ShapeDtype":
        """Return a copy with another `shape` or `dtype`."""
        return dataclasses.replace(self, **kwargs)

    def __len__(self) -> int:
        return 1  # a signature's length is its number of values

    def __repr__(self) -> str:
        return f"ShapeDtype{{shape:{self.shape}, dtype:{self.dtype}}}"


def signature(obj: PyTree) -> PyTree:
    """Return the tree `obj` with a ShapeDtype in place of each array or number."""
    arrays = tree.map(lambda leaf: leaf if hasattr(leaf, "shape") else as_array(leaf), obj)
    return tree.map(lambda x: ShapeDtype(x.shape, x.dtype), arrays)


def abstract(values: PyTree) -> PyTree:
    """Return a signature as the engine's `eval_shape` takes it."""
    return tree.map(lambda x: ShapeDtypeStruct(x.shape, narrow(x.dtype)), signature(values))


def as_stack(values: PyTree) -> tuple[PyTree, ...]:
    """Several values travel as a tuple or a list, top of the stack first. One travels bare."""
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def from_stack(stack: tuple[PyTree, ...]) -> PyTree:
    return stack[0] if len(stack) == 1 else stack
