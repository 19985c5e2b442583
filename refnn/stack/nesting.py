"""Layers nest, and so do their weights, so calling, copying and flattening them all recurse."""

import sys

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
