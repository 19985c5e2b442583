"""An interpreter decides what calling an operation does.

The plain one runs a kernel. A `Tape` passes the call on and remembers it; a `Trace` only writes
it down. Interpreters stack up in a scope, and every transformation is one more on the stack.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from refnn.core.scope import Scope

if TYPE_CHECKING:
    from refnn.core.array import Array
    from refnn.core.cell import Cell
    from refnn.core.operation import Operation

Params = Mapping[str, Any]


class Interpreter:
    """Runs each operation at once, and reads and writes cells directly."""

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        """Return the operation's results, as new Array objects."""
        return op.evaluate(args, params)

    def read(self, cell: Cell) -> Any:
        return cell.value

    def write(self, cell: Cell, value: Any) -> None:
        cell.value = value

    def differentiates(self, array: Array) -> bool:
        """Say whether this interpreter, or one outside it, is differentiating `array`."""
        return False

    def tracing(self, trace: Interpreter) -> bool:
        """Say whether `trace` is at the bottom of this interpreter, or is outside that."""
        return self.bottom is not self and self.bottom.tracing(trace)

    @property
    def bottom(self) -> Interpreter:
        """The interpreter at which a call ends up: the plain one, or a trace."""
        return self

    def __deepcopy__(self, memo: Any) -> Interpreter:
        return self  # a copy of a cell has the same home


class Observer(Interpreter):
    """Passes everything on to the interpreter that was in force when it was made."""

    def __init__(self) -> None:
        self.below = current()

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        return self.below.apply(op, args, params)

    def read(self, cell: Cell) -> Any:
        return self.below.read(cell)

    def write(self, cell: Cell, value: Any) -> None:
        self.below.write(cell, value)

    def differentiates(self, array: Array) -> bool:
        return self.below.differentiates(array)

    @property
    def bottom(self) -> Interpreter:
        return self.below.bottom


EVALUATE = Interpreter()
interpreter = Scope("interpreter", EVALUATE)
current = interpreter.get
