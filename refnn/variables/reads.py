"""Every way to read a variable is a spelling of `value()`.

So a view that changes `value()` changes them all, and the operators too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from refnn.core.array import Array, Mutable
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.variables.operands import as_coordinates, as_indices


class Reads(Mutable):
    """The methods of a Variable that leave it as it is."""

    __hash__ = object.__hash__  # by identity, though `==` compares elements

    def read_value(self) -> Array:
        """The same as `value()`."""
        return self.value()

    def initialized_value(self) -> Array:
        """The same as `value()`: a variable is initialized as it is made."""
        return self.value()

    def sparse_read(self, indices: Any, name: str | None = None) -> Array:
        """Read the rows at `indices`. One that is negative or out of range raises IndexError."""
        return self._gather((as_indices(indices),))

    def gather_nd(self, indices: Any, name: str | None = None) -> Array:
        """Read at the coordinates along the last axis of `indices`, as `sparse_read` does rows."""
        return self._gather(as_coordinates(indices, self.ndim))

    def _gather(self, index: tuple[Array, ...]) -> Array:
        found: Array = self.at[index].get(wrap_negative_indices=False)
        return found

    # The type never changes, so it is looked up without a read, which a tape or trace would note.

    @property
    def shape(self) -> Shape:
        stored: Array = self.cells[0].value
        return stored.shape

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

    def item(self, *index: Any) -> Any:
        """Return one element, by default the only one, as a Python number."""
        return self.exported().item(*index)

    def tolist(self) -> Any:
        """Return the present value as nested lists of Python numbers."""
        return self.exported().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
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
