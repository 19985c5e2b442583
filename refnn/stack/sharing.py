"""A layer that is used twice has its values at the first use, and a marker at each later one.

A marker stands for the layer's present value, which its binding holds. These functions move state
between such trees, for the combinators that don't simply run their sublayers in order.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from refnn.core.typing import PyTree
from refnn.stack.bindings import Part, gather, is_marker
from refnn.stack.markers import MARKERS

if TYPE_CHECKING:
    from refnn.stack.base import Layer


def refilled(layer: Layer, state: PyTree, values: Mapping[Layer, PyTree]) -> PyTree:
    """Return a tree with the markers of `state`, and elsewhere each layer's entry in `values`."""
    if is_marker(state):
        return state
    if not layer.sublayers:
        return values[layer]
    return tuple([refilled(x, own, values) for x, own in zip(layer._holders_of("state"), state)])


def assembled(layer: Layer, part: Part, values: dict[Layer, PyTree]) -> PyTree:
    """Build a tree, taking its entries out of `values`. It has markers where there are none."""
    if not layer.sublayers:
        return values.pop(layer, MARKERS[part])
    entries = tuple([assembled(x, part, values) for x in layer._holders_of(part)])
    return MARKERS[part] if all(map(is_marker, entries)) else entries


def resolved(layer: Layer, state: PyTree) -> PyTree:
    """Return `state`, or for a marker the state that a later use of `layer` runs with."""
    if not is_marker(state):
        return state
    return _all_later(layer) if layer.sublayers else gather(layer, "state")


def _all_later(layer: Layer) -> PyTree:
    """Each part of a later use is one too. Only a loop, or a layer of one's own, needs values."""
    if not layer.sublayers:
        return MARKERS["state"]
    if hasattr(layer, "_machine_rule") and layer._holders_of("state") is layer.sublayers:
        return tuple([_all_later(x) for x in layer.sublayers])
    return gather(layer, "state")
