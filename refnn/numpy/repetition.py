"""Functions that repeat elements: by broadcasting where the pattern is regular, else by `take`."""

import operator
from typing import cast

import numpy as np

from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, ShapeLike
from refnn.numpy.conversion import asarray
from refnn.numpy.creation import zeros
from refnn.numpy.cumulative import cumsum
from refnn.numpy.indexing import take
from refnn.numpy.shapes import as_shape, axis_or_flat, broadcast_to, expand_dims, ravel
from refnn.ops.shapes import to_shape
from refnn.ops.slicing import slice_axis

__all__ = ["meshgrid", "repeat", "tile"]


def tile(A: ArrayLike, reps: ShapeLike) -> Array:
    """Lay `reps[i]` copies of `A` end to end along each axis. The two align at their last axes.

    >>> tile([1, 2], (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    x, counts = asarray(A), as_shape(reps)
    x = to_shape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _copies(x, count, axis, interleaved=False)
    return x


def _copies(x: Array, count: int, axis: int, interleaved: bool) -> Array:
    """Stack the copies just after `axis`, or just before it, and merge the two axes."""
    if count < 0:
        raise ShapeError(f"The number of copies can't be negative, but it is {count}.")
    if count == 1:
        return x
    place = axis + interleaved
    stacked = broadcast_to(expand_dims(x, place), (*x.shape[:place], count, *x.shape[place:]))
    return to_shape(stacked, (*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]))


def repeat(
    a: ArrayLike,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    total_repeat_length: int | None = None,
) -> Array:
    """Repeat each element along `axis`, or of the flattened array: one count for all, or one each.

    The counts decide the shape, so they can be traced only if `total_repeat_length` is given. The
    result is then cut to that length, or filled up with the last element.

    >>> repeat([1, 2], 2).tolist(), repeat([1, 2, 3], [2, 0, 1]).tolist()
    ([1, 1, 2, 2], [1, 1, 3])
    """
    x, axis = axis_or_flat(a, axis)
    if total_repeat_length is None and not hasattr(repeats, "__len__"):
        return _copies(x, operator.index(cast(int, repeats)), axis, interleaved=True)
    counts, length = asarray(repeats), x.shape[axis]
    if (counts.size and counts.dtype.kind not in "biu") or counts.size not in (1, length):
        raise ShapeError(
            f"To repeat axis {axis} of {x.type}, give one integer or {length}, not {counts.type}."
        )
    total = _total(counts, length) if total_repeat_length is None else total_repeat_length
    if not total:
        return slice_axis(x, axis, range(0))
    counts = broadcast_to(ravel(counts), length).astype(int)
    # Mark where the run of each element starts. The marks passed so far say whose run it is.
    marks = zeros(total, int).at[cumsum(counts) - counts].add(1, mode="drop")
    return take(x, cumsum(marks) - 1, axis)


def _total(counts: Array, length: int) -> int:
    if counts.traced:
        raise TypeError(
            "The counts of `repeat` decide the shape of its result, so they can't be traced. "
            "Pass a Python int, or give `total_repeat_length`."
        )
    known = np.broadcast_to(counts.numpy().ravel(), length)
    if (known < 0).any():
        raise ShapeError(f"The numbers of copies can't be negative, but one is {known.min()}.")
    return int(known.sum())


def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> list[Array]:
    """Stretch each vector along an axis of its own, over the grid that they span together.

    With "ij" indexing vector `i` runs along axis `i`; "xy" swaps the first two. `sparse` leaves the
    other axes at size 1, to broadcast later.

    >>> [grid.tolist() for grid in meshgrid([1, 2, 3], [4, 5])]
    [[[1, 2, 3], [1, 2, 3]], [[4, 4, 4], [5, 5, 5]]]
    """
    vectors = [asarray(x) for x in xi]
    if not copy:
        raise ValueError("Arrays have no views, so meshgrid needs copy=True. Try sparse=True.")
    if indexing not in ("xy", "ij"):
        raise ValueError(f'The indexing must be "xy" or "ij", not {indexing!r}.')
    if any(x.ndim != 1 for x in vectors):
        raise ShapeError(f"meshgrid takes vectors, not {', '.join(str(x.type) for x in vectors)}.")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [expand_dims(x, [i for i in axes if i != axis]) for x, axis in zip(vectors, axes)]
    shape = [len(vectors[axis]) for axis in axes]
    return grids if sparse else [broadcast_to(grid, shape) for grid in grids]
