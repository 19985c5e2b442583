"""A layer that initializes another must list it in `_sublayers`, or else hand it its weights.

The weights that `init` left in the other are no part of the model's, and would never be trained.
So they are withheld while `forward` runs. A layer that came initialized is frozen on purpose.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from refnn.core.cell import Cell
from refnn.core.typing import PyTree
from refnn.stack.bindings import BOUND

if TYPE_CHECKING:
    from refnn.stack.base import Layer

_WITHHELD = {"__marker_for_unlisted_weights_": ()}


def forward(holder: Layer, inputs: PyTree) -> PyTree:
    """Run `holder.forward`, in which its unlisted layers have a marker in place of weights."""
    outer, new = BOUND.get() or {}, {}
    for x in _held(holder):
        if x._is_unlisted and x not in outer and (own := x._own_binding).made and own.made.weights:
            new[x] = dataclasses.replace(own, weights=Cell(_WITHHELD, "weights"))
    if not new:
        return holder.forward(inputs)
    with BOUND.set({**outer, **new}):
        outputs = holder.forward(inputs)
    for layer, own in new.items():
        if (assigned := own.weights.get()) is not _WITHHELD:
            layer._own_binding.weights.set(assigned)
    return outputs


def _held(holder: Layer) -> Iterator[Layer]:
    """The layers among a user's attributes, in containers too, and their sublayers."""
    is_refnns = type(holder).__module__.startswith(f"{__package__}.")
    pending = [] if is_refnns else [x for name, x in vars(holder).items() if name != "_callers"]
    seen = set()
    while pending:
        if isinstance(x := pending.pop(), list | tuple | dict) and id(x) not in seen:
            seen.add(id(x))
            pending += x.values() if isinstance(x, dict) else x
        elif hasattr(type(x), "_is_unlisted"):
            pending.append(x._sublayers)
            yield x


def check_given(layer: Layer, weights: PyTree) -> None:
    """Raise ValueError if these weights were withheld."""
    if isinstance(weights, dict) and weights.keys() == _WITHHELD.keys():
        raise ValueError(
            f"{layer._shown()} would never be trained: the layer that initialized it doesn't list "
            "it in `self._sublayers`. List it there, or call it with `weights=` from that layer's "
            "own. To keep it frozen, initialize it beforehand, outside any layer."
        )
