"""TensorFlow's surface of a variable: its options, its many methods, and how it prints.

Every way to read is a spelling of `value()`, and every way to write a call of `update`. So a view
that changes `value()` changes all the reads, and the operators too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

import numpy as np
from numpy.typing import NDArray

from refnn import numpy as jnp
from refnn.core.array import Array, Mutable
from refnn.core.dtypes import DType, Shape, is_float
from refnn.core.errors import ShapeError
from refnn.core.interpreter import EVALUATE, current, interpreter
from refnn.core.typing import DTypeLike
from refnn.variables.operands import (
    Change,
    IndexedSlices,
    Value,
    as_coordinates,
    as_indices,
    as_operand,
)
from refnn.variables.static import Static

if TYPE_CHECKING:
    from refnn.variables.variable import Variable

Index = tuple[Array, ...]


class Write(NamedTuple):
    """The record of an assignment that was traced: the `op` of its result."""

    method: str
    variable: str


def _scatter(how: str, doc: str) -> Callable[..., "Variable"]:
    def method(
        self: "Variable",
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
    ) -> "Variable":
        if not isinstance(sparse_delta, IndexedSlices):
            raise TypeError(
                f"A scatter takes IndexedSlices(values, indices), not {sparse_delta!r:.80}."
            )
        values, indices, _ = sparse_delta
        return self._scatter(how, (as_indices(indices),), values)

    method.__doc__ = f"{doc} `sparse_delta` is an IndexedSlices. Returns this variable."
    return method


def _scatter_nd(how: str, doc: str) -> Callable[..., "Variable"]:
    def method(
        self: "Variable", indices: Value, updates: Value, name: str | None = None
    ) -> "Variable":
        return self._scatter(how, as_coordinates(indices, self.ndim), updates)

    method.__doc__ = f"{doc} The last axis of `indices` lists coordinates. Returns this variable."
    return method


@dataclass(frozen=True, eq=False)
class Scatter:
    """The change that a scatter makes. Replicas combine their writes by what `how` says."""

    how: str
    where: Index

    def __call__(self, x: Array, values: Array) -> Array:
        if self.how == "divide" and not is_float(x.dtype):  # integers stay so, rounded toward zero
            divisor = Scatter("multiply", self.where)(jnp.ones_like(x), values)
            return jnp.sign(x) * jnp.sign(divisor) * (abs(x) // abs(divisor))
        result: Array = getattr(x.at[self.where], self.how)(values, wrap_negative_indices=False)
        return result


class TensorFlowMethods(Mutable):
    """What a Variable has beyond its idea. `use_locking` and a method's `name` do nothing."""

    # The handle that an assignment returns shares its variable's `__dict__`, and has these apart.
    __slots__ = ("__dict__", "__weakref__", "_original", "op")
    _original: "Variable | None"
    op: Write | None

    name = Static[str]()
    trainable = Static[bool]()
    constraint = Static[Callable[[Array], Array] | None]()
    synchronization = Static[str]()
    aggregation = Static[str]()
    initializer = None  # there is nothing left to run

    __hash__ = object.__hash__  # by identity, though `==` compares elements

    if TYPE_CHECKING:

        def allocate(self, *values: Array) -> None: ...
        def update(self, change: Change, *operands: Array) -> None: ...

    def read_value(self) -> Array:
        """The same as `value()`."""
        return self.value()

    def initialized_value(self) -> Array:
        """The same as `value()`: a variable is initialized as it is made."""
        return self.value()

    def sparse_read(self, indices: Value, name: str | None = None) -> Array:
        """Read the rows at `indices`. One that is negative or out of range raises IndexError."""
        return self._gather((as_indices(indices),))

    def gather_nd(self, indices: Value, name: str | None = None) -> Array:
        """Read at the coordinates along the last axis of `indices`, as `sparse_read` does rows."""
        return self._gather(as_coordinates(indices, self.ndim))

    def _gather(self, index: Index) -> Array:
        found: Array = self.at[index].get(wrap_negative_indices=False)
        return found

    # The type never changes, so it is looked up without a read, which a tape or trace would note.

    @property
    def shape(self) -> Shape:
        stored: Array = self.cells[0].value
        return stored.shape

    @property
    def true_dtype(self) -> DType:
        """The dtype that is stored, and that writes take."""
        stored: Array = self.cells[0].value
        return stored.dtype

    @property
    def dtype(self) -> DType:
        """The dtype of a read."""
        return self.true_dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        stored: Array = self.cells[0].value
        return stored.size

    def get_shape(self) -> Shape:
        """The same as `shape`."""
        return self.shape

    def set_shape(self, shape: Sequence[int | None] | None) -> None:
        """Raise ValueError unless the variable has this shape, in which None matches anything."""
        if shape is not None and (
            len(shape) != self.ndim or any(a not in (None, b) for a, b in zip(shape, self.shape))
        ):
            raise ShapeError(
                f"A variable keeps its shape, and {self.shape} doesn't match {tuple(shape)}. "
                "For another shape, make another variable."
            )

    def __len__(self) -> int:
        return len(self.cells[0].value)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.value())

    def exported(self) -> Array:
        """Return what NumPy and Python get to see, which is a read unless a view says otherwise."""
        return self.value()

    def numpy(self) -> NDArray[Any]:
        """Return the present value as a read-only NumPy array, which later writes leave alone."""
        return self.exported().numpy()

    def item(self, *index: int) -> Any:
        """Return one element, by default the only one, as a Python number."""
        return self.exported().item(*index)

    def tolist(self) -> Any:
        """Return the present value as nested lists of Python numbers."""
        return self.exported().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.exported().__array__(dtype, copy)

    def __float__(self) -> float:
        return float(self.exported())

    def __int__(self) -> int:
        return int(self.exported())

    def __index__(self) -> int:
        return self.exported().__index__()

    def __bool__(self) -> bool:
        return bool(self.exported())

    def __format__(self, spec: str) -> str:
        return format(self.exported(), spec) if spec else str(self)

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

    def _scatter(self, how: str, index: Index, values: Value) -> Self:
        shape = index[0].shape + self.shape[len(index) :]
        operand = as_operand(values, self.cells[0].value.type, self.name, shape, ())
        self.update(Scatter(how, index), operand)
        return self

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("For `v[i] = y`, write `v.assign(v.at[i].set(y))`, or use a scatter.")

    def _in_place(self, other: object) -> NoReturn:
        raise RuntimeError(
            "`v += y` and its kin would rebind the name and leave the variable as it is. Write "
            "`v.assign_add(y)` to change the variable, or `v = v + y` to get an array."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place

    def __getstate__(self) -> dict[str, object]:
        state = dict(vars(self))
        if "_cells" in state:  # a view has none of its own
            state["_cells"] = [cell.get() for cell in self.cells]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cells" in state:
            self.allocate(*state["_cells"])

    def __copy__(self) -> Self:
        return self  # a shallow copy would share the cells, and so be the same variable

    def _details(self) -> str:
        """What `repr` says between the shape and the data."""
        return f"dtype={self.dtype}"

    def __repr__(self) -> str:
        return self._printed(type(self).__name__, ",")

    def _printed(self, kind: str, comma: str) -> str:
        head = f"{kind} {self.name!r} shape={self.shape} {self._details()}"
        if current().bottom is not EVALUATE:
            return f"<{head}>"
        with interpreter.set(EVALUATE):  # printing is not a read for a tape to note
            data = self.value().numpy()
        return f"<{head}{comma} numpy={np.array_repr(data) if data.ndim else data}>"


class WrappedAttributes(TensorFlowMethods):
    """A view has the attributes of the variable that it wraps."""

    _variable: "Variable"

    @property
    def dtype(self) -> DType:
        return self._variable.dtype

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self._variable, name)

    def __setattr__(self, name: str, value: object) -> None:
        """A static attribute, such as `trainable`, is set on the variable that has it."""
        owner: TensorFlowMethods = self
        while name not in vars(owner) and "_variable" in vars(owner):
            owner = vars(owner)["_variable"]
        static = isinstance(getattr(type(owner), name, None), Static)
        object.__setattr__(owner if static else self, name, value)

    def __repr__(self) -> str:
        if not hasattr(self, "distribute_strategy"):
            return super().__repr__()
        kind = type(self).__name__.removesuffix("Variable")
        return f"<{kind}DistributedVariable {self._details()} inner_variable={self._variable!r}>"


def not_a_variable(view: WrappedAttributes, wrapped: object) -> ValueError:
    """The error for a view of something else."""
    return ValueError(
        f"To be wrapped in {type(view).__name__}, a variable must be of type Variable, not "
        f"{type(wrapped).__name__}. Make one first, with `Variable(value)`."
    )


def assign(
    ref: "Variable",
    value: Value,
    validate_shape: bool | None = None,
    use_locking: bool | None = None,
    name: str | None = None,
) -> "Variable":
    """The same as `ref.assign(value)`."""
    return cast("Variable", ref.assign(value))


def assign_add(
    ref: "Variable", value: Value, use_locking: bool | None = None, name: str | None = None
) -> "Variable":
    """The same as `ref.assign_add(value)`."""
    return cast("Variable", ref.assign_add(value))


def assign_sub(
    ref: "Variable", value: Value, use_locking: bool | None = None, name: str | None = None
) -> "Variable":
    """The same as `ref.assign_sub(value)`."""
    return cast("Variable", ref.assign_sub(value))


def control_dependencies(control_inputs: object) -> AbstractContextManager[None]:
    """A `with` block that does nothing: writes happen in program order, under `jit` too."""
    return nullcontext()
