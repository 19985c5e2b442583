"""A signature is a layer's inputs without their data: the same nesting, with a ShapeDtype each.

Several values travel as a tuple or a list, top of the stack first. One value travels bare.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refnn import tree
from refnn.core.array import as_array
from refnn.core.dtypes import DType, Shape, as_dtype, narrow
from refnn.transforms.abstract import ShapeDtypeStruct, eval_shape

Stack = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, init=False)
class ShapeDtype:
    """The shape and the dtype of an array. TypeError unless `shape` is a tuple or a list.

    >>> ShapeDtype((2, 3))
    ShapeDtype{shape:(2, 3), dtype:float32}
    """

    shape: Shape
    dtype: DType

    def __init__(self, shape: Sequence[int], dtype: Any = np.float32) -> None:
        if not isinstance(shape, tuple | list):
            raise TypeError(f"A shape is a tuple or a list, such as (3,), but this is {shape!r}.")
        vars(self).update(shape=tuple(map(operator.index, shape)), dtype=as_dtype(dtype))

    def as_tuple(self) -> tuple[Shape, DType]:
        """Return the shape and the dtype."""
        return self.shape, self.dtype

    def replace(self, **kwargs: Any) -> "ShapeDtype":
        """Return a copy with another `shape` or `dtype`."""
        return dataclasses.replace(self, **kwargs)

    def __len__(self) -> int:
        return 1  # a signature's length is its number of values

    def __repr__(self) -> str:
        return f"ShapeDtype{{shape:{self.shape}, dtype:{self.dtype}}}"


def signature(obj: Any) -> Any:
    """Return the tree `obj` with a ShapeDtype in place of each array or number.

    >>> signature([np.zeros(3, "int32"), 1.0])
    [ShapeDtype{shape:(3,), dtype:int32}, ShapeDtype{shape:(), dtype:float32}]
    """

    def of_leaf(leaf: Any) -> ShapeDtype:
        array = leaf if hasattr(leaf, "shape") else as_array(leaf)
        return ShapeDtype(array.shape, array.dtype)

    return tree.map(of_leaf, obj)


def to_list(outputs: Any) -> Any:
    """Return a layer's outputs as nested lists of Python numbers, for comparing in tests.

    >>> to_list((np.arange(2), np.ones(1)))
    [[0, 1], [1.0]]
    """
    if isinstance(outputs, tuple | list):
        return [to_list(output) for output in outputs]
    return outputs.tolist()


def result_signature(function: Callable[..., Any], *signatures: Any) -> Any:
    """Return the signature of what `function` returns, without computing or writing anything."""
    placeholders = tree.map(
        lambda x: ShapeDtypeStruct(x.shape, narrow(x.dtype)), signature(signatures)
    )
    return signature(eval_shape(function, *placeholders))


def as_stack(values: Any) -> Stack:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def from_stack(stack: Stack) -> Any:
    return stack[0] if len(stack) == 1 else stack
