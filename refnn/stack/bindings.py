"""A binding is where a layer's weights, state and key are kept for the moment.

Each layer has one of its own. A call gives all the layers under it new ones, in a scope, so it
leaves the layers as they were and other threads see nothing. Weights and state are in cells, which
`jit`, `scan`, `cond` and `remat` already know how to carry.

A layer has one binding however often it is used, and that is all there is to sharing. Markers
appear only in the trees that users see, where they stand for the later uses.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

from refnn.core.array import Array
from refnn.core.cell import Cell
from refnn.core.scope import Scope
from refnn.stack.errors import Step, StructureError, describe_stack

if TYPE_CHECKING:
    from refnn.stack.base import Layer

EMPTY_WEIGHTS: tuple[()] = ()
"""The weights of a layer that has none."""
EMPTY_STATE: tuple[()] = ()
"""The state of a layer that has none."""
GET_WEIGHTS_FROM_CACHE = {"__marker_for_cached_weights_": ()}
"""Stands for a shared layer's weights at each use after the first."""
GET_STATE_FROM_CACHE = {"__marker_for_cached_state_": ()}
"""Stands for a shared layer's state at each use after the first."""

Part = Literal["weights", "state"]
MARKERS = {"weights": GET_WEIGHTS_FROM_CACHE, "state": GET_STATE_FROM_CACHE}

LazyKey = Callable[[], Array]  # most layers draw nothing, so a key is derived only when read
Place = tuple["Layer", int]  # a parent, and a position among its sublayers


@dataclasses.dataclass(slots=True)
class Binding:
    """What belongs to one layer itself, as opposed to its sublayers."""

    cells: dict[Part, Cell]
    key: LazyKey
    first_use: Place | None = None

    @classmethod
    def holding(cls, name: str, weights: Any, state: Any, key: LazyKey) -> Binding:
        cells: dict[Part, Cell] = {
            "weights": Cell(weights, f"the weights of {name}"),
            "state": Cell(state, f"the state of {name}"),
        }
        return cls(cells, key)


Bindings = Mapping["Layer", Binding]
BOUND: Scope[Bindings | None] = Scope("layer bindings", None, under_jit="inline")


def is_bound(layer: Layer) -> bool:
    return layer in (BOUND.get() or ())


def binding(layer: Layer) -> Binding:
    """Return the binding that is in force for `layer`."""
    return (BOUND.get() or {}).get(layer) or layer._own_binding


def is_marker(value: Any) -> bool:
    return isinstance(value, dict) and any(value.keys() == m.keys() for m in MARKERS.values())


def first_uses(layer: Layer) -> dict[Layer, Place | None]:
    """Return `layer` and all the layers under it, each with the place where it first appears."""
    found: dict[Layer, Place | None] = {}

    def visit(layer: Layer, place: Place | None) -> None:
        if layer not in found:
            found[layer] = place
            for i, sublayer in enumerate(layer.sublayers):
                visit(sublayer, (layer, i))

    visit(layer, None)
    return found


def gather(layer: Layer, part: Part, values: Mapping[Layer, Any] | None = None) -> Any:
    """Return a layer's weights or state as one tree, from `values` or else from the bindings."""
    seen: set[Layer] = set()

    def own(layer: Layer) -> Any:
        return binding(layer).cells[part].get() if values is None else values[layer]

    def visit(layer: Layer) -> Any:
        if layer in seen:
            return MARKERS[part]
        seen.add(layer)
        if not layer.sublayers:
            return own(layer)
        entries = [visit(sublayer) for sublayer in layer.sublayers]
        if part == "state" and layer._own_state_at is not None:
            entries.insert(layer._own_state_at, own(layer))
        return tuple(entries)

    return visit(layer)


def scatter(layer: Layer, part: Part, value: Any) -> dict[Layer, Any]:
    """Undo `gather`: return what each layer gets of the tree. One that has a marker gets none."""
    values: dict[Layer, Any] = {}
    for owner, own in _owned(layer, part, value):
        values.setdefault(owner, own)
    return values


def _owned(layer: Layer, part: Part, value: Any) -> Iterator[tuple[Layer, Any]]:
    if is_marker(value):
        return
    if not layer.sublayers:
        yield layer, value
        return
    own_at = layer._own_state_at if part == "state" else None
    count = len(layer.sublayers) + (own_at is not None)
    if not isinstance(value, tuple | list) or len(value) != count:
        cause = (
            f"Its {part} must be a tuple of {count}, like the {part} that `init` returns, but it "
            f"was given {describe_stack([value])}."
        )
        raise StructureError(layer._heading(), f"setting its {part}", layer._origin, None, cause)
    entries = list(value)
    if own_at is not None:
        yield layer, entries.pop(own_at)
    try:
        for sublayer, entry in zip(layer.sublayers, entries, strict=True):
            yield from _owned(sublayer, part, entry)
    except StructureError as error:
        error.path.insert(0, Step(layer._heading(), layer._origin, None))
        raise


def store(layer: Layer, part: Part, value: Any) -> None:
    """Put a tree into the bindings in force. If it doesn't fit, nothing changes."""
    for owner, own in scatter(layer, part, value).items():
        cell = binding(owner).cells[part]
        if own is not cell.get():
            cell.set(own)


def bound(
    layer: Layer, weights: Any, state: Any, *, within_call: bool = False
) -> AbstractContextManager[Any]:
    """Give new bindings to `layer` and all under it. A marker stands for the present value.

    `within_call` says that this is part of the call under way, which may have used some of the
    layers already.
    """
    given = {"weights": scatter(layer, "weights", weights), "state": scatter(layer, "state", state)}

    def value(owner: Layer, part: Part) -> Any:
        if owner in given[part]:
            return given[part][owner]
        has_own = not owner.sublayers or (part == "state" and owner._own_state_at is not None)
        return binding(owner).cells[part].get() if has_own else ()

    bindings = dict(BOUND.get() or {})
    for owner, place in first_uses(layer).items():
        new = Binding.holding(
            owner.name, value(owner, "weights"), value(owner, "state"), binding(owner).key
        )
        new.first_use = binding(owner).first_use if within_call and is_bound(owner) else place
        bindings[owner] = new
    return BOUND.set(bindings)
