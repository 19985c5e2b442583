"""Layers that move values about on the stack, or join them with plain arithmetic."""

from collections.abc import Iterator, Sequence
from typing import Any

from refnn import numpy as jnp
from refnn.stack.base import Fn, Layer, PureLayer
from refnn.stack.calls import check_count
from refnn.stack.shapes import Stack, as_stack, from_stack


def Select(indices: Sequence[int], n_in: int | None = None, name: str | None = None) -> PureLayer:
    """Pop `n_in` values, and push those at `indices`, where 0 is the top.

    By default it pops down to the deepest index, so no indices and no `n_in` raise ValueError.

    >>> layer = Select([2, 0, 0])
    >>> layer, layer(("a", "b", "c"))
    (Select[2,0,0]_in3_out3, ('c', 'a', 'a'))
    """
    chosen = tuple(indices)

    def select(inputs: Any) -> Any:
        stack = as_stack(inputs)
        return from_stack(tuple(stack[i] for i in chosen))

    name = selection_name(indices) if name is None else name
    return PureLayer(select, selection_depth(chosen, n_in), len(chosen), name)


def selection_name(indices: Sequence[int]) -> str:
    return f"Select{indices}".replace(" ", "")


def selection_depth(indices: Sequence[int], n_in: int | None) -> int:
    if n_in is None and not indices:
        raise ValueError("A selection of nothing needs `n_in`: the number of values to drop.")
    return max(indices) + 1 if n_in is None else n_in


def Drop() -> PureLayer:
    """Pop the top value."""
    return Fn("Drop", lambda x: (), n_out=0)


def Dup() -> PureLayer:
    """Push the top value again."""
    return Fn("Dup", lambda x: (x, x), n_out=2)


def Swap() -> PureLayer:
    """Exchange the top two values."""
    return Fn("Swap", lambda top, second: (second, top), n_out=2)


def Add() -> PureLayer:
    """Replace the top two values with their sum."""
    return Fn("Add", lambda top, second: top + second)


def SubtractTop() -> PureLayer:
    """Replace the top two values with the second minus the top."""
    return Fn("SubtractTop", lambda top, second: second - top)


def Multiply() -> PureLayer:
    """Replace the top two values with their product."""
    return Fn("Multiply", lambda top, second: top * second)


def Gate() -> PureLayer:
    """Replace (memory, gate, candidate) with `gate * memory + (1 - gate) * candidate`."""
    return Fn("Gate", lambda memory, gate, candidate: gate * memory + (1.0 - gate) * candidate)


class Concatenate(Layer):
    """Join the top `n_items` arrays along an axis."""

    def __init__(self, n_items: int = 2, axis: int = -1) -> None:
        super().__init__(n_items, name="Concatenate" + (f"_axis{axis}" if axis != -1 else ""))
        self._axis = axis

    def forward(self, inputs: Any) -> Any:
        return jnp.concatenate(check_count(self, inputs), self._axis)


class Split(Layer):
    """Cut the top array into `n_items` equal parts along an axis."""

    def __init__(self, n_items: int = 2, axis: int = -1) -> None:
        super().__init__(n_out=n_items)
        self._axis = axis

    def forward(self, inputs: Any) -> Stack:
        (x,) = check_count(self, inputs)
        return tuple(jnp.split(x, self.n_out, self._axis))


class _Unnest(PureLayer):
    def _defers_counts(self) -> bool:
        return True  # it has as many outputs as it finds


def FlattenList() -> PureLayer:
    """Replace nested lists and tuples with the values in them, however many those are."""
    return _Unnest(lambda nested: tuple(unnested(nested)), name="FlattenList")


def unnested(nested: Any) -> Iterator[Any]:
    if isinstance(nested, tuple | list):
        for item in nested:
            yield from unnested(item)
    else:
        yield nested
