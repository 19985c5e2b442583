"""The machine passes weights and state as trees. In Trax's protocol they are a layer's attributes.

A binding holds what those attributes read for the moment. Each layer has one of its own, and a call
gives it another in a scope, so the layer stays as it was and other threads see nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from refnn.core.cell import Cell
from refnn.core.scope import Scope
from refnn.core.typing import PyTree
from refnn.stack import errors
from refnn.stack.machine import Key
from refnn.stack.markers import MARKERS

if TYPE_CHECKING:
    from refnn.stack.base import Layer
    from refnn.stack.checks import Made

Part = str  # "weights" or "state"


@dataclasses.dataclass(slots=True)
class Binding:
    weights: Cell
    state: Cell
    key: Key
    made: Made | None = None  # the shapes that `init` made, once it has run


BOUND: Scope[Mapping[Layer, Binding] | None] = Scope("layer bindings", None, under_jit="inline")


def binding(layer: Layer) -> Binding:
    return (BOUND.get() or {}).get(layer) or layer._own_binding


def is_marker(value: PyTree) -> bool:
    return isinstance(value, dict) and value in MARKERS.values()


@contextmanager
def bound(layer: Layer, weights: PyTree, state: PyTree, key: Key) -> Iterator[dict[Layer, Binding]]:
    """Give new bindings to `layer` and all under it. A marker stands for the present value."""
    given = {"weights": scatter(layer, "weights", weights), "state": scatter(layer, "state", state)}

    def cell(owner: Layer, part: Part) -> Cell:
        if owner in given[part] or owner._sublayers or part not in owner._parts_held:
            return Cell(given[part].get(owner, ()), part)
        return Cell(gather(owner, part), part)

    new, pending = {}, [layer]
    while pending:
        old = binding(owner := pending.pop())
        new[owner] = Binding(cell(owner, "weights"), cell(owner, "state"), old.key, old.made)
        pending += owner._holders_of("state")
    new[layer].key = key
    with BOUND.set({**(BOUND.get() or {}), **new}):
        yield new


def gather(layer: Layer, part: Part, seen: set[Layer] | None = None) -> PyTree:
    """Return a layer's weights or state as one tree, with a marker for each use after the first."""
    seen = set() if seen is None else seen
    if layer in seen:
        return MARKERS[part]
    seen.add(layer)
    if not layer._sublayers:
        return getattr(binding(layer), part).get()
    return tuple([gather(entry, part, seen) for entry in layer._holders_of(part)])


def scatter(root: Layer, part: Part, whole: PyTree) -> dict[Layer, PyTree]:
    """Undo `gather`: return what each layer without sublayers gets. A marker gives nothing."""
    found, pending = {}, [(root, whole)]
    while pending:  # from last to first, so that a layer's first use prevails
        layer, value = pending.pop()
        if is_marker(value):
            continue
        if not layer._sublayers:
            found[layer] = value
        elif isinstance(value, tuple | list) and len(value) == len(layer._holders_of(part)):
            pending += zip(layer._holders_of(part), value)
        else:
            raise errors.wrong_nesting(root, layer, part, value)
    return found


def store(layer: Layer, **trees: PyTree) -> None:
    """Put `weights=` and `state=` into the bindings in force."""
    for part, whole in trees.items():
        for owner, own in scatter(layer, part, whole).items():
            if own is not (cell := getattr(binding(owner), part)).get():
                cell.set(own)
