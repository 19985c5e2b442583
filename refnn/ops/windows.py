"""What convolution and pooling share: a window that slides over an array.

A window never leaves the array. Padding is a step of its own, `pad`, so its derivative and its
batching come for free.
"""

from collections.abc import Sequence
from typing import Any

from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.ops.elementwise import scalar, where
from refnn.ops.indexing import filled
from refnn.ops.slicing import slice, unslice


def positions(sizes: Shape, window: Shape, strides: Shape, dilation: Shape | None = None) -> Shape:
    """Return how many places a window can stand in, along each axis."""
    dilation = dilation or (1,) * len(window)
    if (
        not len(sizes) == len(window) == len(strides) == len(dilation)
        or min((*window, *strides, *dilation), default=1) < 1
    ):
        raise ShapeError(
            f"To slide over {sizes}, the window {window}, strides {strides} and dilation "
            f"{dilation} must each have {len(sizes)} positive sizes."
        )
    spans = tuple((w - 1) * d + 1 for w, d in zip(window, dilation))
    # A window of 1 fits an empty axis, so that an empty batch can be pooled.
    if any(span > max(size, 1) for span, size in zip(spans, sizes)):
        raise ShapeError(
            f"A window that spans {spans} is larger than its input, which with any padding is "
            f'{sizes}. Use a smaller window, a larger input, or padding="SAME".'
        )
    return tuple((size - span) // stride + 1 for size, span, stride in zip(sizes, spans, strides))


def check_cotangent(g: ArrayType, y: ArrayType) -> None:
    if g[:2] != y[:2]:
        raise ShapeError(f"The cotangent must be a {y}, not a {g}.")


def pad(
    x: Array, widths: Sequence[Sequence[int]], value: Any = 0, spacing: Shape | None = None
) -> Array:
    """Add (before, after) elements of `value` to each axis, where a negative width crops.

    With `spacing`, the elements of `x` first move that many places apart.
    """
    shape, kept, targets = [], [], []
    for size, (before, after), step in zip(x.shape, widths, spacing or (1,) * x.ndim, strict=True):
        length = max(0, before + max(0, (size - 1) * step + 1) + after)
        # Element i lands at before + i * step, and is kept if that lies in [0, length).
        inside = range(size)[max(0, -(before // step)) : max(0, -((before - length) // step))]
        shape.append(length)
        kept.append(inside)
        targets.append(range(before + inside.start * step, before + inside.stop * step, step))
    if kept != list(map(range, x.shape)):
        x = slice(x, ranges=tuple(kept))
    if x.shape == tuple(shape):
        return x
    placed = unslice(x, shape=tuple(shape), ranges=tuple(targets))
    if not isinstance(value, Array) and value == 0:
        return placed
    inner = unslice(filled(0, x) == 0, shape=tuple(shape), ranges=tuple(targets))
    return where(inner, placed, value if isinstance(value, Array) else scalar(value, x))
