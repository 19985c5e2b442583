"""A view is a variable that changes what another one reads as, and passes writes through.

A subclass overrides `on_read`. Since a view is a Variable, views stack in any order.
"""

from collections.abc import Sequence
from typing import Any

from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.dtypes import DType
from refnn.core.interceptors import InterceptorStack
from refnn.variables.variable import Variable
from refnn.variables.writes import Change

VIEWS = InterceptorStack("view")


class View(Variable):
    """Reads as `on_read(variable.value())`, and has `variable`'s name and other attributes.

    >>> class Doubled(View):
    ...     def on_read(self, value):
    ...         return 2 * value
    >>> Doubled(Variable(3.0)).assign_add(1).value()
    Array(8., dtype=float32)
    """

    def __init__(self, variable: Variable) -> None:
        if not isinstance(variable, Variable):
            raise ValueError(
                f"To be wrapped in {type(self).__name__}, a variable must be of type Variable, not "
                f"{type(variable).__name__}. Make one first, with `Variable(value)`."
            )
        self._variable = variable

    def on_read(self, value: Array) -> Array:
        """Return what to read, given what the wrapped variable reads as. The shape must stay."""
        return value

    def value(self) -> Array:
        return VIEWS.around(self.on_read, self)(self._variable.value())

    def stored(self) -> Array:
        return self._variable.stored()

    def update(self, change: Change, *operands: Array) -> None:
        self._variable.update(change, *operands)

    @property
    def cells(self) -> Sequence[Cell]:
        return self._variable.cells

    @property
    def innermost(self) -> Variable:
        return self._variable.innermost

    @property
    def dtype(self) -> DType:
        return self._variable.dtype

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self._variable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Tapes and optimizers ask the variable that owns the cells.
        if name in ("trainable", "constraint"):
            setattr(self.innermost, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        if not self.innermost.distributed:
            return super().__repr__()
        kind = type(self).__name__.removesuffix("Variable")
        return f"<{kind}DistributedVariable {self._dtypes()} inner_variable={self._variable!r}>"
