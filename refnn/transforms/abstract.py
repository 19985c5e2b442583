"""Abstract evaluation runs a function on shapes and dtypes alone."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import SupportsIndex

from refnn import tree
from refnn.backends.program import Program
from refnn.core.array import as_array
from refnn.core.dtypes import ArrayType, DType, Shape, as_dtype
from refnn.core.typing import DTypeLike, Function, PyTree
from refnn.transforms.scalars import keep_whole
from refnn.transforms.signature import Signature, leave_unread
from refnn.transforms.static import as_positions, bind_static
from refnn.transforms.trace import Closure, trace


@dataclasses.dataclass(frozen=True, init=False)
class ShapeDtypeStruct:
    """A shape and a dtype. `eval_shape` returns these, and takes them in place of arrays."""

    shape: Shape
    dtype: DType
    weak_type: bool

    def __init__(
        self, shape: Iterable[SupportsIndex], dtype: DTypeLike, *, weak_type: bool = False
    ) -> None:
        sizes = tuple(map(operator.index, shape))
        vars(self).update(shape=sizes, dtype=as_dtype(dtype), weak_type=weak_type)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        weak = ", weak_type=True" * self.weak_type
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype}{weak})"


def trace_abstract(
    function: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> Closure:
    """Trace a call whose arguments may be ShapeDtypeStructs as well as arrays."""
    leaves, structure = leave_unread(*tree.flatten((args, kwargs)))
    types = [
        ArrayType(x.shape, x.dtype, x.weak_type)
        if type(x) is ShapeDtypeStruct
        else as_array(keep_whole(x)).type
        for x in leaves
    ]
    return trace(lambda args, kwargs: function(*args, **kwargs), Signature(structure, tuple(types)))


def eval_shape(fun: Function, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Return the shapes and dtypes of `fun(*args, **kwargs)`. Nothing is computed or written.

    >>> eval_shape(lambda x: x.sum(0), ShapeDtypeStruct((10**9, 3), "float32"))
    ShapeDtypeStruct(shape=(3,), dtype=float32)
    """
    structure, types = trace_abstract(fun, args, kwargs).result
    return structure.unflatten(ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak) for t in types)


def make_program(fun: Function, static_argnums: int | Iterable[int] = ()) -> Callable[..., Program]:
    """Return a function that takes `fun`'s arguments and returns its program, for printing.

    Constants, such as the 2 here, are inputs that follow the arguments.

    >>> make_program(lambda x: (2 * x).sum())(ShapeDtypeStruct((3,), "float32"))
    program(v0: float32[3], v1: float32[]):
      v2: float32[3] = multiply(v1, v0)
      v3: float32[] = sum(v2, axes=(0,), keepdims=False)
      return v3
    """

    @functools.wraps(fun, updated=())
    def traced(*args: PyTree, **kwargs: PyTree) -> Program:
        of_dynamic, dynamic, _ = bind_static(fun, args, as_positions(static_argnums))
        return trace_abstract(of_dynamic, dynamic, kwargs).program

    return traced
