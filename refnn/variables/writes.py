"""Every way to write a variable is a call of `update`, with a function of the stored value.

So a view passes on one method, and a variable with several copies has one place to keep them equal.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import DType, Shape, is_float
from refnn.core.errors import ShapeError
from refnn.core.interpreter import EVALUATE, current
from refnn.variables.operands import IndexedSlices, as_coordinates, as_indices, as_stored
from refnn.variables.reads import Reads

Change = Callable[..., Array]  # (the stored value, *operands) -> the value to store
Index = tuple[Array, ...]


class Write(NamedTuple):
    """The record of an assignment that was traced: the `op` of its result."""

    method: str
    variable: str


def _assignment(name: str, change: Change, doc: str) -> Callable[..., Any]:
    def method(
        self: "Writes",
        value: Any,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> Any:
        self.update(change, self._operand(value, self.shape))
        op = None if current().bottom is EVALUATE else Write(method.__name__, self.name)
        return self._written(op) if read_value else None

    method.__name__ = name
    method.__doc__ = f"""{doc}

    Returns a new handle on this variable, or None if `read_value` is false. A value of another
    shape or dtype raises ValueError, and changes nothing.
    """
    return method


def _scatter(how: str, doc: str) -> Callable[..., Any]:
    def method(
        self: "Writes", sparse_delta: Any, use_locking: bool = False, name: str | None = None
    ) -> Any:
        if not isinstance(sparse_delta, IndexedSlices):
            raise TypeError(
                f"A scatter takes IndexedSlices(values, indices), not {sparse_delta!r:.80}."
            )
        values, indices, _ = sparse_delta
        return self._scatter(how, (as_indices(indices),), values)

    method.__doc__ = f"{doc} `sparse_delta` is an IndexedSlices. Returns this variable."
    return method


def _scatter_nd(how: str, doc: str) -> Callable[..., Any]:
    def method(self: "Writes", indices: Any, updates: Any, name: str | None = None) -> Any:
        return self._scatter(how, as_coordinates(indices, self.ndim), updates)

    method.__doc__ = f"{doc} The last axis of `indices` lists coordinates. Returns this variable."
    return method


def _scattered(how: str, x: Array, index: Index, values: Array) -> Array:
    if how == "divide" and not is_float(x.dtype):  # integers stay integers, rounded toward zero
        divisor = _scattered("multiply", jnp.ones_like(x), index, values)
        return jnp.sign(x) * jnp.sign(divisor) * (abs(x) // abs(divisor))
    result: Array = getattr(x.at[index], how)(values, wrap_negative_indices=False)
    return result


@dataclass(frozen=True, eq=False)
class Scatter:
    """The change that a scatter makes. Replicas combine their writes by what `how` says."""

    how: str
    where: Index

    def __call__(self, x: Array, values: Array) -> Array:
        return _scattered(self.how, x, self.where, values)


class Writes(Reads):
    """The methods of a Variable that change it. `use_locking` and `name` make no difference."""

    name: str

    @property
    def true_dtype(self) -> DType:
        """The dtype that is stored, and that writes take."""
        stored: Array = self.cells[0].value
        return stored.dtype

    def update(self, change: Change, *operands: Array) -> None:
        """Store `change(stored value, *operands)`."""
        raise NotImplementedError

    def _written(self, op: Write | None) -> Self:
        """Return a new handle on the same cells."""
        raise NotImplementedError

    assign = _assignment("assign", lambda _, value: value, "Store `value`.")
    assign_add = _assignment("assign_add", jnp.add, "Add `value` to what is stored.")
    assign_sub = _assignment("assign_sub", jnp.subtract, "Subtract `value` from what is stored.")

    scatter_update = _scatter("set", "Replace rows. Of several values for one, the last wins.")
    scatter_add = _scatter("add", "Add to rows, once for each time that they are named.")
    scatter_sub = _scatter("subtract", "Subtract from rows, once for each time they are named.")
    scatter_mul = _scatter("multiply", "Multiply rows, once for each time that they are named.")
    scatter_div = _scatter("divide", "Divide rows, once for each time that they are named.")
    scatter_min = _scatter("min", "Lower rows to the least of the values for them.")
    scatter_max = _scatter("max", "Raise rows to the greatest of the values for them.")

    scatter_nd_update = _scatter_nd("set", "Replace elements or slices with `updates`.")
    scatter_nd_add = _scatter_nd("add", "Add `updates` to elements or slices.")
    scatter_nd_sub = _scatter_nd("subtract", "Subtract `updates` from elements or slices.")

    def _scatter(self, how: str, index: Index, values: Any) -> Self:
        values = self._operand(values, index[0].shape + self.shape[len(index) :], ())
        self.update(Scatter(how, index), values)
        return self

    def _operand(self, value: Any, *shapes: Shape) -> Array:
        """Return `value` in the stored dtype, if it has one of these shapes."""
        array = as_stored(value, self.true_dtype, self.name)
        if array.shape not in shapes:
            raise ShapeError(
                f"This write to {self.name!r}, of shape {self.shape}, needs a value of shape "
                f"{shapes[0]}, not {array.shape}. Reshape or broadcast the value first."
            )
        return array

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("For `v[i] = y`, write `v.assign(v.at[i].set(y))`, or use a scatter.")

    def _in_place(self, other: Any) -> NoReturn:
        raise RuntimeError(
            "`v += y` and its kin would rebind the name and leave the variable as it is. Write "
            "`v.assign_add(y)` to change the variable, or `v = v + y` to get an array."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place


def assign(
    ref: Writes,
    value: Any,
    validate_shape: bool | None = None,
    use_locking: bool | None = None,
    name: str | None = None,
) -> Any:
    """The same as `ref.assign(value)`."""
    return ref.assign(value)


def assign_add(
    ref: Writes, value: Any, use_locking: bool | None = None, name: str | None = None
) -> Any:
    """The same as `ref.assign_add(value)`."""
    return ref.assign_add(value)


def assign_sub(
    ref: Writes, value: Any, use_locking: bool | None = None, name: str | None = None
) -> Any:
    """The same as `ref.assign_sub(value)`."""
    return ref.assign_sub(value)


def control_dependencies(control_inputs: Any) -> AbstractContextManager[None]:
    """A `with` block that does nothing: writes happen in program order, under `jit` too."""
    return nullcontext()
