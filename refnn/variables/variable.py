"""A Variable is an array that can change: a cell, with a name.

`value` reads the cell and `update` writes it. Every other method, here and in `tensorflow.py`, is
a spelling of those two. And every transformation already knows what to do with a cell.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.identities import stop_gradient
from refnn.core.interceptors import InterceptorStack
from refnn.core.interpreter import EVALUATE, current
from refnn.core.placement import current_backend
from refnn.core.typing import DTypeLike
from refnn.ops.elementwise import overwrite
from refnn.transforms.constants import lasting_cell
from refnn.transforms.transactions import transact
from refnn.variables import creation
from refnn.variables.operands import Change, Value, as_initial, as_operand
from refnn.variables.tensorflow import TensorFlowMethods, Write

SYNCHRONIZATIONS = ("auto", "none", "on_write", "on_read")
AGGREGATIONS = ("none", "sum", "mean", "only_first_replica")

READS = InterceptorStack("variable")
# A traced program reads cells, not variables, so a tape has to ask whose they are.
OWNERS: weakref.WeakValueDictionary[Cell, Variable] = weakref.WeakValueDictionary()
_serials = itertools.count()


class VariableType(type):
    def __call__(cls, *args: object, **kwargs: object) -> Any:
        """Send `Variable(...)` through any creators. A subclass is made directly."""
        if cls is Variable and (creation.CREATORS or creation.STRATEGY.get()):
            return creation.create(cls, args, kwargs)
        return super().__call__(*args, **kwargs)


def _assignment(method: str, change: Change, doc: str) -> Callable[..., Any]:
    def assign(
        self: Variable,
        value: Value,
        use_locking: bool | None = None,
        name: str | None = None,
        read_value: bool = True,
    ) -> Variable | None:
        self.update(change, _fitted(value, self.cells[0]))
        handle = object.__new__(type(self))  # another object for the same variable
        op = None if current().bottom is EVALUATE else Write(method, self.name)
        for slot, held in ("__dict__", vars(self)), ("_original", self.innermost), ("op", op):
            object.__setattr__(handle, slot, held)
        return handle if read_value else None

    assign.__name__ = method
    assign.__doc__ = f"{doc} Returns a new handle, or None if `read_value` is false."
    return assign


class Variable(TensorFlowMethods, metaclass=VariableType):
    """An array that can be assigned to. A value of another shape or dtype raises ValueError.

    `initial_value` is an array, or a function of no arguments that returns one. A tape watches a
    `trainable` variable unasked, and an optimizer applies `constraint` to it after each step.
    `aggregation` ("none", "sum", "mean" or "only_first_replica") says how replicas' writes combine.

    >>> Variable([1.0, 2.0], name="v").assign_add([10, 20])
    <Variable 'v:0' shape=(2,) dtype=float32, numpy=array([11., 22.], dtype=float32)>
    """

    def __init__(
        self,
        initial_value: Value | Callable[[], Value],
        dtype: DTypeLike | None = None,
        name: str | None = None,
        trainable: bool | None = True,
        constraint: Callable[[Array], Array] | None = None,
        synchronization: str | None = "auto",
        aggregation: str | None = "none",
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"The name of a variable is a string, but this is {name!r}.")
        if constraint is not None and not callable(constraint):
            raise ValueError(f"A constraint is a function of the value, not {constraint!r}.")
        self.name, self.constraint = f"{name or 'Variable'}:0", constraint
        self.trainable = trainable is None or bool(trainable)
        self.synchronization = _choice("synchronization", synchronization, SYNCHRONIZATIONS)
        self.aggregation = _choice("aggregation", aggregation, AGGREGATIONS)
        value = initial_value() if callable(initial_value) else initial_value
        if not isinstance(value, Array) or value.weak_type or dtype is not None:
            value = as_initial(value, dtype, self.name)
        self.device = f"/{current_backend().name}:0"
        self.allocate(value)
        self.initial_value: Array = self.cells[0].value

    def allocate(self, *values: Array) -> None:
        """Give the variable a new cell for each value."""
        self._cells = tuple(_new_cell(value, self.name) for value in values)
        self._original, self.serial = None, next(_serials)  # which orders variables by age
        OWNERS.update(dict.fromkeys(self._cells, self))

    @property
    def cells(self) -> Sequence[Cell]:
        return self._cells

    @property
    def innermost(self) -> Variable:
        """The variable that owns the cells, under any views and handles."""
        return self if self._original is None else self._original

    def stored(self) -> Array:
        """Return the latent value, which no view or scope changes."""
        return cast(Array, self.cells[0].get())

    def value(self) -> Array:
        """Read the variable, under the scopes in force. Later writes leave the result alone."""
        return READS.around(self.stored, self)()

    def update(self, change: Change, *operands: Array) -> None:
        """Store `change(stored value, *operands)`, which must keep the shape and the dtype."""
        update_cells(self.cells, change, *operands)

    assign = _assignment("assign", lambda _, value: value, "Store `value`.")
    assign_add = _assignment("assign_add", jnp.add, "Add `value` to what is stored.")
    assign_sub = _assignment("assign_sub", jnp.subtract, "Subtract `value` from what is stored.")


def update_cells(cells: Sequence[Cell], change: Change, *operands: Array) -> None:
    """Write all the cells or none. Gradients will pass to the variable, not to the operands."""

    def compute() -> tuple[None, list[Array]]:
        olds = {cell: cell.get() for cell in cells}
        news = [overwrite(x, _fitted(change(x, *operands), cell)) for cell, x in olds.items()]
        return None, news

    transact(cells, compute)


def _fitted(value: Value, cell: Cell) -> Array:
    fits = isinstance(value, Array) and value.type == cell.value.type
    return cast(Array, value) if fits else as_operand(value, cell.value.type, cell.name)


def _choice(what: str, given: str | None, choices: Sequence[str]) -> str:
    choice = choices[0] if given is None else str(given).lower()
    if choice not in choices:
        raise ValueError(f"The {what} must be one of {', '.join(choices)}, not {given!r}.")
    return choice


def _new_cell(value: Array, name: str) -> Cell:
    tracing = current().bottom is not EVALUATE  # then it needs data at once, to outlive the trace
    return lasting_cell(value, name) if tracing else Cell(stop_gradient(value), name)
