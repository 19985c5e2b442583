"""Layers that look at shapes, and pass their inputs on untouched.

A specification such as "...ab,b3" has a pattern for each array. A letter is a size, the same
wherever it appears. A digit is that size. "..." is any number of axes, the same in each pattern.
"""

import functools
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from refnn.core.dtypes import Shape
from refnn.core.errors import printable
from refnn.core.typing import PyTree
from refnn.stack import machine
from refnn.stack.base import Layer
from refnn.stack.combinators import Serial
from refnn.stack.protocol import runs_forward
from refnn.stack.pure import PureLayer
from refnn.stack.shapes import as_stack, signature

Maker = TypeVar("Maker", bound=Callable[..., Any])
Sizes = dict[str, int | Shape]

_PATTERN = re.compile(r"([a-zA-Z0-9]*)(?:(\.\.\.)([a-zA-Z0-9]*))?")


def PrintShape(n_in: int = 1, msg: str = "") -> PureLayer:
    """Print and log the shapes of the top `n_in` values. Under `jit` that happens when tracing.

    >>> _ = PrintShape(2, "hi")((1.0, 2))
    PrintShape: hi: [()[float32], ()[int32]]
    """
    return PureLayer(functools.partial(_show, msg), n_in, n_in, f"PrintShape_{n_in}")


def _show(msg: str, inputs: PyTree) -> PyTree:
    shapes = ", ".join(f"{x.shape}[{x.dtype}]" for x in signature(as_stack(inputs)))
    line = printable(f"PrintShape: {msg}: [{shapes}]")
    print(line)
    logging.getLogger(__name__).info(line)
    return inputs


def to_list(outputs: PyTree) -> PyTree:
    """Return a layer's outputs as nested lists of Python numbers, for comparing in tests.

    >>> from refnn import numpy as jnp
    >>> to_list((jnp.arange(2), jnp.ones(1)))
    [[0, 1], [1.0]]
    """
    if isinstance(outputs, tuple | list):
        return [to_list(output) for output in outputs]
    return outputs.tolist()


class AssertShape(Layer):
    """Fail unless the top values have the shapes in `spec`. It prints only if `visible_layer`.

    >>> from refnn import numpy as jnp
    >>> _ = AssertShape("...ab,b")((jnp.ones((5, 2, 3)), jnp.ones(3)))
    """

    def __init__(self, spec: str, message: str | None = None, visible_layer: bool = False) -> None:
        count = spec.count(",") + 1
        super().__init__(count, count, "AssertShape" if visible_layer else "")
        self._spec, self._message = spec, message

    def forward(self, inputs: PyTree) -> PyTree:
        _check_shapes(self._spec, inputs, {}, self._message)
        return inputs


def AssertFunction(specification: str, layer: Layer, message: str | None = None) -> Serial:
    """Check a layer's inputs and outputs against "inputs->outputs", which share their letters."""
    before, after = _sides(specification)
    # Trax shows the two checks as sublayers, and so the weights nest as those of a Serial of three.
    checking = Serial(AssertShape(before), layer, AssertShape(after))
    checking._machine_rule = functools.partial(_checking, before, after, message or "")
    checking._operands = checking.sublayers[1:-1]
    return checking


def _checking(before: str, after: str, message: str, *layers: machine.Layer) -> machine.Layer:
    """The machine's layers are made anew for each run, so each run has its own sizes."""
    sizes: Sizes = {}

    def check(spec: str, side: str) -> machine.Layer:
        def checked(stack: machine.Stack) -> machine.Stack:
            _check_shapes(spec, stack, sizes, f"{message} These are the layer's {side}.".lstrip())
            return stack

        return machine.function(checked, spec.count(",") + 1, spec.count(",") + 1)

    return machine.serial(check(before, "inputs"), *layers, check(after, "outputs"))


def assert_shape(specification: str) -> Callable[[Maker], Maker]:
    """Decorate a layer's class, or a function that makes a layer, to check as `AssertFunction`."""
    before, after = _sides(specification)

    def decorate(maker: Any) -> Any:
        if not inspect.isclass(maker):
            return functools.wraps(maker)(
                lambda *args, **kwargs: AssertFunction(specification, maker(*args, **kwargs))
            )
        forward = cast(Any, maker).forward

        @functools.wraps(forward)
        def checked_forward(self: Layer, inputs: PyTree) -> PyTree:
            sizes: Sizes = {}
            _check_shapes(before, inputs, sizes, "These are the layer's inputs.")
            outputs = forward(self, inputs)
            _check_shapes(after, outputs, sizes, "These are the layer's outputs.")
            return outputs

        cast(Any, maker).forward = checked_forward
        runs_forward(maker)
        return seeded_as_checked(maker)

    return decorate


def skip_seeds(count: int) -> None:
    """Each new layer draws a seed from Python's `random`. Draw for those that only Trax makes."""
    for _ in range(count):
        Layer()


def seeded_as_checked(cls: Maker) -> Maker:
    """Give a class the seed that it has in Trax, whose `assert_shape` first makes two checks."""
    initialize = cast(Any, cls).__init__

    @functools.wraps(initialize)
    def after_the_checks(self: Layer, *args: PyTree, **kwargs: PyTree) -> None:
        skip_seeds(2)
        initialize(self, *args, **kwargs)

    cast(Any, cls).__init__ = after_the_checks
    return cls


def _sides(specification: str) -> list[str]:
    sides = specification.split("->")
    if len(sides) != 2:
        raise ValueError(f"Expected 'inputs->outputs', such as 'ab->ac', not {specification!r}.")
    return sides


def _check_shapes(spec: str, values: PyTree, sizes: Sizes, message: str | None) -> None:
    shapes = [(x if hasattr(x, "shape") else signature(x)).shape for x in as_stack(values)]
    patterns = spec.replace(" ", "").split(",")
    if len(patterns) != len(shapes):
        fault: str | None = f"that is {len(shapes)} arrays, not {len(patterns)}"
    else:
        faults = (_mismatch(pattern, shape, sizes) for pattern, shape in zip(patterns, shapes))
        fault = next(filter(None, faults), None)
    if fault:
        raise ValueError(f"Expected {spec!r}, but got {shapes}: {fault}. {message or ''}".rstrip())


def _mismatch(pattern: str, shape: Shape, sizes: Sizes) -> str | None:
    """Say how a shape differs from a pattern, if it does. Letters that are new go into `sizes`."""
    parts = _PATTERN.fullmatch(pattern)
    if parts is None:
        raise ValueError(f"{pattern!r} is no pattern. Use letters, digits and at most one '...'.")
    head, ellipsis, tail = parts.groups("")
    spare = len(shape) - len(head + tail)
    if spare < 0 or (spare and not ellipsis):
        return f"{shape} has the wrong rank for {pattern!r}"
    end = len(head) + spare
    found: list[tuple[str, int | Shape]] = [*zip(head, shape), *zip(tail, shape[end:])]
    if ellipsis:
        found.append((ellipsis, shape[len(head) : end]))
    for symbol, size in found:
        wanted = int(symbol) if symbol.isdigit() else sizes.setdefault(symbol, size)
        if size != wanted:
            return f"in {pattern!r}, {symbol!r} should be {wanted} but is {size}"
    return None
