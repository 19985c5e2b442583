"""`eval_shape` runs a function on shapes and dtypes alone."""

import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import SupportsIndex

from refnn import tree
from refnn.core.abstract import Abstract
from refnn.core.array import Array, Mutable, as_array
from refnn.core.dtypes import ArrayType, DType, Shape, as_dtype, exact_dtype
from refnn.core.interpreter import interpreter
from refnn.core.typing import ArrayLike, DTypeLike, Function, PyTree
from refnn.transforms.scalars import keep_whole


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
        vars(self).update(shape=sizes, dtype=exact_dtype(dtype), weak_type=weak_type)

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


def type_of(x: ArrayLike | ShapeDtypeStruct) -> ArrayType:
    if isinstance(x, ShapeDtypeStruct):
        return ArrayType(x.shape, as_dtype(x.dtype), x.weak_type)
    return (x if isinstance(x, Array) else as_array(keep_whole(x))).type


def eval_shape(fun: Function, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Return the shapes and dtypes of `fun(*args, **kwargs)`. Nothing is computed or written.

    >>> eval_shape(lambda x: x.sum(0), ShapeDtypeStruct((10**9, 3), "float32"))
    ShapeDtypeStruct(shape=(3,), dtype=float32)
    """

    def each(make: Function, values: PyTree) -> PyTree:  # a variable stays itself
        return tree.map(lambda x: x if isinstance(x, Mutable) else make(type_of(x)), values)

    abstract = Abstract()
    args, kwargs = each(lambda t: Array(t, abstract, None), (args, kwargs))
    with interpreter.set(abstract):
        return each(lambda t: ShapeDtypeStruct(*t[:2], weak_type=t.weak), fun(*args, **kwargs))
