"""A view is a variable that changes what another one reads as, and passes writes through.

A subclass overrides `on_read`. Since a view is a Variable, views stack in any order.

>>> class Doubled(View):
...     def on_read(self, value):
...         return 2 * value
>>> Doubled(Variable(3.0)).assign_add(1).value()
Array(8., dtype=float32)
"""

from collections.abc import Sequence

from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.interceptors import InterceptorStack
from refnn.variables.operands import Change
from refnn.variables.tensorflow import WrappedAttributes, not_a_variable
from refnn.variables.variable import Variable

VIEWS = InterceptorStack("view")


class View(WrappedAttributes, Variable):
    """Reads as `on_read(variable.value())`, and has `variable`'s name and other attributes."""

    def __init__(self, variable: Variable) -> None:
        if not isinstance(variable, Variable):
            raise not_a_variable(self, variable)
        vars(self)["_variable"] = variable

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
