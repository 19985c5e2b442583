"""An Array is an immutable value: a type, and a buffer on some backend.

While a function is being traced there is no data. Its arrays then belong to the trace, and stand
for values of the program that is being written.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from refnn import tree
from refnn.backends.interface import Backend, Buffer, storage
from refnn.core.cell import Cell
from refnn.core.conversions import Conversions
from refnn.core.dtypes import ArrayType, DType, Shape, exact_dtype, is_float, narrow
from refnn.core.errors import no_data
from refnn.core.interpreter import Interpreter, current
from refnn.core.operators import Operators
from refnn.core.placement import current_backend
from refnn.core.typing import ArrayLike, DTypeLike, PyTree

_quietly_as = np.errstate(all="ignore")(np.ndarray.astype)


class Array(Operators, Conversions):
    """An immutable array with NumPy's operators, methods and indexing.

    Make one with `refnn.numpy.array`, and get its data back with `.numpy()` or `.item()`. It has
    `shape`, `dtype`, `ndim`, `size`, `itemsize` and `nbytes`, and `weak_type` as in JAX.
    """

    __slots__ = ("__weakref__", "_moved", "buffer", "home", "type")

    def __init__(self, type: ArrayType, home: Backend | Interpreter, buffer: Buffer) -> None:
        self.type = type  # the shape, the dtype, and whether it is weak: see `promotion`
        self.home = home  # the backend that holds the buffer, or else the trace
        self.buffer = buffer  # in a trace: the value's number in the program
        self._moved: tuple[Backend, Buffer] | None = None  # its latest copy on another backend

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def weak_type(self) -> bool:
        return self.type.weak

    @property
    def traced(self) -> bool:
        return isinstance(self.home, Interpreter)

    def buffer_on(self, backend: Backend) -> Buffer:
        """Return the data as one of `backend`'s buffers, moving it there the first time."""
        if self.home is backend:
            return self.buffer
        moved = self._moved
        if moved is None or moved[0] is not backend:
            moved = self._moved = backend, backend.receive(self.buffer, self._backend())
        return moved[1]

    def numpy(self) -> NDArray[Any]:
        """Return the data as a read-only NumPy array. No gradient flows through it."""
        view: NDArray[Any] = self._backend().to_host(self.buffer).view()
        view.flags.writeable = False
        return view

    def _backend(self) -> Backend:
        if isinstance(self.home, Backend):
            return self.home
        raise no_data(self.type, leaked=not current().tracing(self.home))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length, and can't be iterated over.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("Arrays are immutable. For `x[i] = y`, write `x = x.at[i].set(y)`.")

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_to_drop_gradient("a pickle")
        return from_host, (self.numpy(), self.dtype, self.type.weak)


class Mutable(Operators):
    """All that the engine knows of a variable: it reads as an array, from cells that can change.

    It stays itself on its way through a transformation, and is read where it is used.
    """

    __slots__ = ()

    def value(self) -> Array:
        """Read it, under the scopes in force."""
        raise NotImplementedError

    @property
    def cells(self) -> Sequence[Cell]:
        """Where its stored value is kept: one cell for each copy of it."""
        raise NotImplementedError


def from_host(
    value: np.typing.ArrayLike, dtype: DTypeLike | None = None, weak: bool = False
) -> Array:
    """Copy host data to the backend in force. Without a `dtype`, 64 bits narrow to 32.

    An integer that doesn't survive the narrowing raises OverflowError.
    """
    data = np.asarray(value)
    if data.dtype.hasobject and all(type(x) is int for x in data.flat):
        data = np.array(value, np.int64 if dtype is None else exact_dtype(dtype))  # or overflows
    source = exact_dtype(data.dtype)
    target = narrow(source) if dtype is None else exact_dtype(dtype)
    copy = (np.ndarray.astype if data.dtype == target else _quietly_as)(data, storage(target), "C")
    if dtype is None and target != source and not is_float(target) and (copy != data).any():
        raise OverflowError(
            f"{data[copy != data].flat[0]} doesn't fit in {target}. Ask for dtype={source} by "
            "name, or use `with refnn.enable_x64():`."
        )
    backend = current_backend()
    return Array(ArrayType(copy.shape, target, weak), backend, backend.from_host(copy))


def as_array(leaf: ArrayLike) -> Array:
    """Return a leaf of a tree as an Array. Python's ints and floats become weak ones."""
    if isinstance(leaf, Array):
        return leaf
    if isinstance(leaf, Mutable):
        return leaf.value()
    if not isinstance(leaf, np.ndarray | np.generic | int | float):
        raise TypeError(f"Expected an array or a number, but got {type(leaf).__name__}: {leaf!r}.")
    return from_host(leaf, weak=not isinstance(leaf, np.ndarray | np.generic | bool))


def read_variables(values: PyTree) -> PyTree:
    """Return a tree with each variable in it read, under the scopes in force."""
    if type(values) is Array or not any(isinstance(x, Mutable) for x in tree.leaves(values)):
        return values
    return tree.map(lambda x: x.value() if isinstance(x, Mutable) else x, values)


def flatten_arrays(values: PyTree) -> tuple[list[Array], tree.Structure]:
    """Flatten a tree whose leaves must all be arrays or numbers."""
    leaves, structure = tree.flatten(values)
    return [x if type(x) is Array else as_array(x) for x in leaves], structure
