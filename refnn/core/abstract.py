"""Abstract evaluation is an interpreter that works out types, and computes nothing."""

from collections.abc import Sequence

from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.interpreter import Interpreter, Params, current
from refnn.core.operation import Operation
from refnn.core.typing import PyTree


class Abstract(Interpreter):
    """Its arrays have no data. No call and no write reaches the interpreters outside it."""

    def __init__(self) -> None:
        self.outer = current()
        self.writes: dict[Cell, PyTree] = {}

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        # In place of data each keeps how it was made, in case a variable must start from it.
        types = op.result_types(args, params)
        return [Array(t, self, (op, args, params, i)) for i, t in enumerate(types)]

    def read(self, cell: Cell) -> PyTree:
        if cell.home is self:
            return cell.value
        return self.writes[cell] if cell in self.writes else self.read_outside(cell)

    def read_outside(self, cell: Cell) -> PyTree:
        return self.outer.read(cell)

    def write(self, cell: Cell, value: PyTree) -> None:
        if cell.home is self:
            cell.value = value
        else:
            self.writes[cell] = value

    def differentiates(self, array: Array) -> bool:
        return self.outer.differentiates(array)

    def tracing(self, trace: Interpreter) -> bool:
        return trace is self or self.outer.tracing(trace)
