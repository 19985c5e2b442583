"""However deep a layer fails, there is one error, and each enclosing layer adds a line to it."""

import os
import sys
from types import FrameType
from typing import Any, NamedTuple

from refnn import tree
from refnn.core.errors import Unquoted
from refnn.stack.shapes import as_stack

_PACKAGE = os.path.dirname(__file__) + os.sep


class Step(NamedTuple):
    """One layer on the way down to the one that failed."""

    name: str
    origin: str
    stack: str | None  # None if the layer wasn't being called

    def __str__(self) -> str:
        stack = "" if self.stack is None else f", on the stack ({self.stack})"
        return f"{self.name}, made at {self.origin}{stack}"


class LayerError(Exception):
    """A layer failed. The message has the cause, and then `path`: the layers, outermost first.

    The original exception is the `__cause__`.
    """

    def __init__(
        self,
        layer_name: str,
        function_name: str,
        caller: str,
        input_signature: Any,
        traceback_string: str,
    ) -> None:
        stack = None if input_signature is None else describe_stack(input_signature)
        shapes = None if stack is None else Unquoted(stack)  # so the error keeps no array alive
        super().__init__(layer_name, function_name, caller, shapes, traceback_string)
        self.path = [Step(layer_name, caller, stack)]

    @property
    def message(self) -> str:
        """The whole text."""
        name, action, _, _, cause = self.args
        steps = [f"{'  ' * depth}{step}" for depth, step in enumerate(self.path, 1)]
        return "\n".join([f"{name} failed in {action}. {cause}", *steps])

    def __str__(self) -> str:
        return self.message


class StructureError(LayerError, ValueError):
    """Weights or state don't fit the layers. Trax's setters raise ValueError, so this is both."""


def describe_stack(values: Any) -> str:
    """Return such as `float32[2,3], int32[]`. This can't fail, since it serves error messages."""

    def of_leaf(leaf: Any) -> Unquoted:
        if isinstance(leaf, Unquoted):
            return leaf
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            return Unquoted(f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]")
        return Unquoted(type(leaf).__name__)

    return ", ".join(repr(tree.map(of_leaf, value)) for value in as_stack(values))


def origin_of(layer: object) -> str:
    """Return the file and line of the user's code that is making `layer`."""

    def is_making(frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_filename.startswith(_PACKAGE):
            return True
        return code.co_name == "__init__" and frame.f_locals.get("self") is layer

    frame = sys._getframe()
    while frame.f_back is not None and is_making(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
