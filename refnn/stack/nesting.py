"""Layers nest, and so do their weights, so calling, copying and flattening them all recurse.

From Python 3.12 on, recursion through C has a lower limit that can't be raised. So the recursive
functions call one another directly, and never by way of `map`, `repr` or a property.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refnn.stack.base import Layer

SHALLOW = 32  # Python's default recursion limit leaves room for this many levels
MAX_DEPTH = 600
_FRAMES_PER_LEVEL = 24  # a Scan under the debugger takes the most


def make_room(depth: int) -> None:
    """Raise Python's recursion limit as far as this depth needs. ValueError past `MAX_DEPTH`."""
    if depth > MAX_DEPTH:
        raise ValueError(
            f"Layers can be nested {MAX_DEPTH} deep, where a Residual takes three or four levels, "
            "and this is deeper. Put blocks that follow one another side by side in one Serial."
        )
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 200 + _FRAMES_PER_LEVEL * depth))


def landings(layer: Layer) -> list[Layer]:
    """Return the layers at every 16th level of a deep one, innermost first.

    `pickle` recurses in C. If it meets these first, it stops at the next one that it knows.
    """
    found: dict[Layer, None] = {}
    pending = [layer] if layer._nest_depth > SHALLOW else []
    while pending:
        new = [x for x in pending.pop().sublayers if x not in found]
        found |= dict.fromkeys(new)
        pending += new
    return sorted([x for x in found if x._nest_depth % 16 == 0], key=lambda x: x._nest_depth)
