"""A cell is the one mutable thing: a store's entry, a key sequence, a variable.

Reads and writes go through the interpreter. A trace can therefore turn them into inputs and
outputs of its program, and every program stays pure.
"""

from refnn.core.interpreter import Interpreter, current
from refnn.core.typing import PyTree


class Cell:
    """Holds a tree of arrays. `name` is for error messages.

    A cell made while tracing is private to that trace, its `home`, like a local variable.
    """

    __slots__ = ("home", "name", "value")

    def __init__(
        self, value: PyTree, name: str = "a cell", home: Interpreter | None = None
    ) -> None:
        self.value = value
        self.name = name
        self.home = home or current().bottom

    def get(self) -> PyTree:
        return current().read(self)

    def set(self, value: PyTree) -> None:
        current().write(self, value)

    def __repr__(self) -> str:
        return f"<cell {self.name}>"
