"""A Variable is an array that can change: a cell, with a name.

All its methods come from three: `value` reads, `update` writes, and `cells` says where the value
is kept. Since that is a cell, every transformation already knows what to do with it.
"""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.cell import UPDATING, Cell
from refnn.core.dtypes import DType, as_dtype
from refnn.core.errors import ShapeError
from refnn.core.interceptors import InterceptorStack
from refnn.core.interpreter import EVALUATE, current, interpreter
from refnn.core.placement import current_backend
from refnn.ops.elementwise import overwrite
from refnn.transforms.constants import lasting_cell
from refnn.variables.creation import CREATORS, constructor
from refnn.variables.operands import as_stored
from refnn.variables.writes import Change, Write, Writes

READS = InterceptorStack("variable")

SYNCHRONIZATIONS = ("auto", "none", "on_write", "on_read")
AGGREGATIONS = ("none", "sum", "mean", "only_first_replica")

# A replayed program reads cells, not variables, so a tape has to ask whose they are.
OWNERS: weakref.WeakValueDictionary[Cell, Variable] = weakref.WeakValueDictionary()

_serials = itertools.count()


class _VariableType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Send `Variable(...)` through the creators. A subclass is made directly."""
        if cls is not Variable or not (CREATORS or constructor.get()):
            return super().__call__(*args, **kwargs)
        call = inspect.signature(Variable.__init__).bind(None, *args, **kwargs)
        call.apply_defaults()
        del call.arguments["self"]
        return CREATORS.around(constructor.get() or super().__call__, None)(**call.arguments)

    def __instancecheck__(cls, instance: Any) -> bool:
        """A view is also whatever kind of variable lies under it."""
        kind = type(instance)
        return issubclass(kind, cls) or (
            issubclass(kind, Variable) and issubclass(type(instance.innermost), cls)
        )


class Variable(Writes, metaclass=_VariableType):
    """An array that can be assigned to. Its shape and dtype are fixed.

    `initial_value` is an array, or a function of no arguments that returns one. A tape watches a
    `trainable` variable unasked, and an optimizer applies `constraint` to it after each step.
    `aggregation` ("none", "sum", "mean" or "only_first_replica") says how replicas' writes combine.

    >>> v = Variable([1.0, 2.0], name="v")
    >>> v.assign_add([10, 20])
    <Variable 'v:0' shape=(2,) dtype=float32, numpy=array([11., 22.], dtype=float32)>
    >>> 2 * v[1]
    Array(44., dtype=float32)
    """

    distributed = False  # whether this class keeps a copy for each replica
    initializer = None  # there is nothing left to run
    op: Write | None  # only on what an assignment returns
    _original: Variable | None = None  # likewise

    def __init__(
        self,
        initial_value: Any,
        dtype: Any = None,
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
        self.name = f"{name or 'Variable'}:0"
        self.trainable = trainable is None or bool(trainable)
        self.constraint = constraint
        self.synchronization = _choice("synchronization", synchronization, SYNCHRONIZATIONS)
        self.aggregation = _choice("aggregation", aggregation, AGGREGATIONS)
        self.device = f"/{current_backend().name}:0"
        value = initial_value() if callable(initial_value) else initial_value
        dtype = jnp.asarray(value).dtype if dtype is None else as_dtype(dtype)
        self.allocate([as_stored(value, dtype, self.name)])
        self.initial_value: Array = self.cells[0].value

    def allocate(self, copies: Sequence[Array]) -> None:
        """Give the variable new cells, one for each of these values."""
        self._cells = tuple(lasting_cell(value, self.name) for value in copies)
        self.serial = next(_serials)  # orders variables by age
        OWNERS.update(dict.fromkeys(self._cells, self))

    @property
    def cells(self) -> Sequence[Cell]:
        return self._cells

    @property
    def innermost(self) -> Variable:
        """The variable that owns the cells, under any views."""
        return self if self._original is None else self._original

    @property
    def dtype(self) -> DType:
        """The dtype of a read."""
        return self.true_dtype

    def stored(self) -> Array:
        """Return the latent value, which no view or scope changes."""
        value: Array = self.cells[0].get()
        return value

    def value(self) -> Array:
        """Read the variable, under the scopes in force. Later writes leave the result alone."""
        return READS.around(self.stored, self)()

    def update(self, change: Change, *operands: Array) -> None:
        """Store `change(stored value, *operands)`, which must keep the shape and the dtype."""
        with UPDATING:  # every copy is computed before any is written, in case one raises
            values = [_changed(cell, change, *operands) for cell in self.cells]
            for cell, value in zip(self.cells, values):
                cell.set(value)

    def _written(self, op: Write | None) -> Self:
        handle = object.__new__(type(self))
        vars(handle).update(vars(self), op=op, _original=self.innermost)
        return handle

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("op", "_original")}
        if "_cells" in state:
            state["_cells"] = [cell.get() for cell in self._cells]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cells" in state:
            self.allocate(state["_cells"])

    def __copy__(self) -> Self:
        return self  # a shallow copy would share the cells, and so be the same variable

    def _dtypes(self) -> str:
        return f"dtype={self.dtype}"

    def __repr__(self) -> str:
        head = f"{type(self).__name__} {self.name!r} shape={self.shape} {self._dtypes()}"
        if current().bottom is not EVALUATE:
            return f"<{head}>"
        with interpreter.set(EVALUATE):  # printing is not a read for a tape to note
            data = self.value().numpy()
        return f"<{head}, numpy={np.array_repr(data) if data.ndim else data}>"


def update_cell(cell: Cell, change: Change, *operands: Array) -> None:
    """Update one copy of a variable. Gradients will pass to the variable, not to the operands."""
    with UPDATING:
        cell.set(_changed(cell, change, *operands))


def _changed(cell: Cell, change: Change, *operands: Array) -> Array:
    old = cell.get()
    new = as_stored(change(old, *operands), old.dtype, cell.name)
    if new.shape != old.shape:
        raise ShapeError(f"The variable {cell.name!r} is {old.type}, so can't be {new.type}.")
    return overwrite(old, new)


def _choice(what: str, given: str | None, choices: Sequence[str]) -> str:
    choice = choices[0] if given is None else str(given).lower()
    if choice not in choices:
        raise ValueError(f"The {what} must be one of {', '.join(choices)}, not {given!r}.")
    return choice
