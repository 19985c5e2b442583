"""Layers that move values about on the stack, or join them with plain arithmetic."""

import operator
from functools import partial

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.typing import Function, PyTree
from refnn.stack.base import Layer
from refnn.stack.checks import exactly
from refnn.stack.combinators import Fn
from refnn.stack.machine import Stack
from refnn.stack.pure import PureLayer

__all__ = [
    "Drop", "Dup", "Swap", "Concatenate", "Split", "FlattenList", "Add", "SubtractTop", "Multiply",
    "Gate",
]  # fmt: skip


def Drop() -> PureLayer:
    """Pop the top value."""
    return Fn("Drop", _drop, n_out=0)


def Dup() -> PureLayer:
    """Push the top value again."""
    return Fn("Dup", _dup, n_out=2)


def Swap() -> PureLayer:
    """Exchange the top two values."""
    return Fn("Swap", _swap, n_out=2)


def Add() -> PureLayer:
    """Replace the top two values with their sum."""
    return Fn("Add", operator.add)


def SubtractTop() -> PureLayer:
    """Replace the top two values with the second minus the top."""
    return Fn("SubtractTop", _subtract_top)


def Multiply() -> PureLayer:
    """Replace the top two values with their product."""
    return Fn("Multiply", operator.mul)


def Gate() -> PureLayer:
    """Replace (memory, gate, candidate) with `gate * memory + (1 - gate) * candidate`."""
    return Fn("Gate", _gate)


# Here and in the other layers no function is a lambda or a closure, which `pickle` would refuse.


def unary(name: str, f: Function, **options: object) -> PureLayer:
    """Return the layer `f(x, **options)`, whatever other parameters `f` has."""
    return Fn(name, partial(_with_options, f, options))


def _with_options(f: Function, options: dict[str, object], x: PyTree) -> PyTree:
    return f(x, **options)


def _drop(top: PyTree) -> Stack:
    return ()


def _dup(top: PyTree) -> Stack:
    return top, top


def _swap(top: PyTree, second: PyTree) -> Stack:
    return second, top


def _subtract_top(top: Array, second: Array) -> Array:
    return second - top


def _gate(memory: Array, gate: Array, candidate: Array) -> Array:
    return gate * memory + (1.0 - gate) * candidate


class Concatenate(Layer):
    """Join the top `n_items` arrays along an axis."""

    def __init__(self, n_items: int = 2, axis: int = -1) -> None:
        super().__init__(n_items, name="Concatenate" + (f"_axis{axis}" if axis != -1 else ""))
        self._axis = axis

    def forward(self, inputs: PyTree) -> Array:
        return jnp.concatenate(exactly(self, inputs), self._axis)


class Split(Layer):
    """Cut the top array into `n_items` equal parts along an axis."""

    def __init__(self, n_items: int = 2, axis: int = -1) -> None:
        super().__init__(n_out=n_items)
        self._axis = axis

    def forward(self, inputs: PyTree) -> Stack:
        (x,) = exactly(self, inputs)
        return tuple(jnp.split(x, self.n_out, self._axis))


class _Unnest(PureLayer):
    def _check_outputs(self, inputs: PyTree, outputs: PyTree) -> None:
        """It has as many outputs as it finds."""


def FlattenList() -> PureLayer:
    """Replace nested lists and tuples with the values in them, however many those are."""
    return _Unnest(unnested, name="FlattenList")


def unnested(nested: PyTree) -> Stack:
    return tuple(tree.leaves(nested, is_leaf=lambda x: not isinstance(x, tuple | list)))
