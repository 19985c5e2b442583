"""However deep a layer fails, there is one error, and each enclosing layer adds a line to it."""

from __future__ import annotations

import inspect
import os
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from refnn import tree
from refnn.core.errors import Unquoted, printable
from refnn.core.typing import PyTree
from refnn.stack.machine import serial
from refnn.stack.printing import printable_lines
from refnn.stack.shapes import as_stack

if TYPE_CHECKING:
    from refnn.stack.base import Layer
    from refnn.stack.bindings import Part

_PACKAGE = os.path.dirname(__file__) + os.sep


class Step(NamedTuple):
    """One layer on the way down to the one that failed."""

    name: str
    origin: str
    stack: str | None  # None if the layer wasn't being called

    def __str__(self) -> str:
        stack = "" if self.stack is None else f", on the stack ({self.stack})"
        return printable(f"{self.name}, made at {self.origin}{stack}")


class LayerError(Exception):
    """A layer failed. The message has the cause, and then `path`: the layers, outermost first.

    The original exception is the `__cause__`.
    """

    def __init__(
        self,
        layer_name: str,
        function_name: str,
        caller: str,
        input_signature: PyTree,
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
        return "\n".join([printable_lines(f"{name} failed in {action}. {cause}"), *steps])

    def __str__(self) -> str:
        return self.message


class StructureError(LayerError, ValueError):
    """Weights or state don't fit the layers. Trax's setters raise ValueError, so this is both."""


def describe_stack(values: PyTree) -> str:
    """Return such as `float32[2,3], int32[]`. This can't fail, since it serves error messages."""

    def of_leaf(leaf: object) -> Unquoted:
        if isinstance(leaf, Unquoted):
            return leaf
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            return Unquoted(f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]")
        return Unquoted(type(leaf).__name__)

    return ", ".join(repr(tree.map(of_leaf, value)) for value in as_stack(values))


def origin(layer: Layer) -> str:
    """Return the file and line of the user's code that made `layer`."""
    constructors = [
        getattr(vars(cls).get("__init__"), "__code__", None) for cls in type(layer).__mro__
    ]
    own = {(code.co_filename, code.co_qualname) for code in constructors if code}
    for file, function, line in layer._callers:
        if not file.startswith(_PACKAGE) and (file, function) not in own:
            return f"{file}:{line}"
    return "an unknown place"


def blame(error: Exception, layer: Layer, action: str, inputs: PyTree) -> NoReturn:
    """Raise an exception as this layer's LayerError, or add the layer to the path of one."""
    stack = () if inputs is None else as_stack(inputs)
    if action == "init" and {type(entry) for entry in stack} == {int}:
        raise TypeError(
            f"`init` takes a signature, but {inputs} looks like a shape. Pass `ShapeDtype(shape)`, "
            "or `signature(inputs)`."
        ) from None
    if isinstance(error, LayerError):
        error.path.insert(0, Step(layer._heading(), origin(layer), describe_stack(stack)))
        raise error
    if action == "init" and len(stack) < layer.n_in:
        error = miscount(layer, stack)
    cause = f"{type(error).__name__}: {error}"
    is_blank = layer._has_values() and layer._own_binding.made is None
    if action == "forward" and is_blank and "`init" not in cause:
        cause += f"\n{layer._shown()} isn't initialized. Call `init(signature(inputs))` first."
    raise LayerError(layer._heading(), action, origin(layer), stack, cause) from error


def structure_error(root: Layer, layer: Layer, part: str, cause: str) -> StructureError:
    """The error of a layer whose share of a tree doesn't fit, with the way to it from `root`."""
    error = StructureError(layer._heading(), f"setting its {part}", origin(layer), None, cause)
    parents: dict[Layer, Layer] = {}
    pending = [root]
    while layer is not root and layer not in parents:
        parent = pending.pop()
        pending += (found := [x for x in parent._holders_of("state") if x not in parents])
        parents |= dict.fromkeys(found, parent)
    while layer is not root:
        layer = parents[layer]
        error.path.insert(0, Step(layer._heading(), origin(layer), None))
    return error


def wrong_nesting(root: Layer, layer: Layer, part: Part, value: PyTree) -> StructureError:
    cause = (
        f"Its {part} must be a tuple of {len(layer._holders_of(part))}, like the {part} that "
        f"`init` returns, but it was given {describe_stack([value])}."
    )
    if part == "weights" and not hasattr(layer, "_machine_rule"):  # a combinator of the user's
        cause += " A layer with sublayers has no weights of its own, but one may be a `Weights`."
    return structure_error(root, layer, part, cause)


def miscount(layer: Layer, inputs: PyTree) -> Exception:
    count = len(as_stack(inputs))
    repair = "Pass several inputs as a tuple, and see to it that earlier layers leave enough."
    short, left = _first_to_run_short(layer, count)
    if count > layer.n_in:
        repair = "Put the layer in a Serial, which passes the others on."
    elif short is not layer:
        repair = f"That leaves {left} for {short._heading()}, made at {origin(short)}. {repair}"
    kind = ValueError if isinstance(inputs, tuple | list) else TypeError
    return kind(f"{layer._shown()} has n_in={layer.n_in}, but the stack holds {count}. {repair}")


def _first_to_run_short(layer: Layer, count: int) -> tuple[Layer, int]:
    left = count
    for sublayer in layer.sublayers if getattr(layer, "_machine_rule", None) is serial else ():
        if left < sublayer.n_in:
            return _first_to_run_short(sublayer, left)
        left += sublayer.n_out - sublayer.n_in
    return layer, count


def wrong_outputs(layer: Layer, outputs: PyTree) -> ValueError:
    name = layer._shown()
    if outputs is None:
        return ValueError(f"{name} returned None. Return its outputs, or () if it has none.")
    return ValueError(
        f"{name} has n_out={layer.n_out}, but returned {len(as_stack(outputs))}: "
        f"({describe_stack(outputs)}). Declare the number of its outputs as `n_out`."
    )


def not_a_layer(user: str, given: object) -> ValueError:
    repair = "Call a layer's class or function to make one, and wrap a plain function in `Fn`."
    if given is None:
        repair = "Use [] for a step that does nothing."
    elif isinstance(given, list | tuple):
        repair = "Make one layer of several with `Serial`."
    return ValueError(f"{printable(user)} takes layers, but was given {given!r}. {repair}")


def public_attribute(name: str) -> ValueError:
    return ValueError(
        f"Can't set {name!r} on a layer: only weights, state and rng are public. Check the "
        f"spelling, or name the attribute {'_' + name!r}."
    )


def uncountable(parameter: inspect.Parameter) -> ValueError:
    kind = parameter.kind.description if parameter.default is parameter.empty else "default"
    return ValueError(
        f"Fn counts its function's parameters to find n_in, so it can't take the {kind} argument "
        f"`{parameter}`. Wrap the function: `lambda x: f(x)`."
    )
