"""XLA's general gather and scatter, which move a window for each vector of start indices.

Both work out the flat position in the operand of every element that moves, and index with those.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dialect import dialect
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.lax.selection import broadcasted_iota
from refnn.lax.shapes import one_dtype
from refnn.numpy.indexing import as_indices
from refnn.ops.checks import check

__all__ = [
    "GatherDimensionNumbers", "GatherScatterMode", "ScatterDimensionNumbers", "gather",
    "index_take", "scatter", "scatter_add", "scatter_max", "scatter_min", "scatter_mul",
    "scatter_sub",
]  # fmt: skip


class GatherDimensionNumbers(NamedTuple):
    """How `gather` reads: see its clause for each field."""

    offset_dims: Sequence[int]  # the result's axes that run through a window
    collapsed_slice_dims: Sequence[int]  # the operand's axes that a window drops
    start_index_map: Sequence[int]  # the operand's axis for each element of a start vector
    operand_batching_dims: Sequence[int] = ()  # these run in step with the next
    start_indices_batching_dims: Sequence[int] = ()


class ScatterDimensionNumbers(NamedTuple):
    """How a scatter writes. The fields are a gather's, with the updates for its result."""

    update_window_dims: Sequence[int]
    inserted_window_dims: Sequence[int]
    scatter_dims_to_operand_dims: Sequence[int]
    operand_batching_dims: Sequence[int] = ()
    scatter_indices_batching_dims: Sequence[int] = ()


class GatherScatterMode(enum.StrEnum):
    """What becomes of a window that sticks out: it is moved inside, or it is filled or dropped."""

    CLIP = "clip"
    FILL_OR_DROP = "fill"
    PROMISE_IN_BOUNDS = "promise_in_bounds"

    @classmethod
    def _missing_(cls, value: object) -> "GatherScatterMode | None":
        return cls.FILL_OR_DROP if value == "drop" else None


Mode = GatherScatterMode | str | None


def _positions(
    x: Array,
    indices: ArrayLike,
    numbers: GatherDimensionNumbers,
    sizes: Sequence[int],
    mode: Mode,
    lenient: GatherScatterMode,
) -> Array:
    """Return the position of each element of each window, or `x.size` where there is none."""
    starts, (offsets, collapsed, addressed, batching, in_step) = jnp.asarray(indices), numbers
    dropped = sorted([*collapsed, *batching])
    if (
        starts.shape[-1:] != (len(addressed),)
        or starts.dtype.kind not in "iu"
        or not len(sizes) == x.ndim == len(offsets) + len(dropped)
        or not all(0 <= size <= full for size, full in zip(sizes, x.shape))
        or [x.shape[a] for a in batching] != [starts.shape[a] for a in in_step]
    ):
        raise ShapeError(
            f"Windows of shape {tuple(sizes)} at the starts {starts.type} don't fit {x.type} under "
            f"{numbers}. The starts are integers, with a vector along their last axis."
        )
    starts, grid = starts if starts.itemsize >= 4 else starts.astype(int), starts.shape[:-1]
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    moved = jnp.clip(
        starts, 0, jnp.asarray([x.shape[a] - sizes[a] for a in addressed], starts.dtype)
    )
    mode = GatherScatterMode(mode or "promise_in_bounds")
    if mode is GatherScatterMode.PROMISE_IN_BOUNDS:
        mode = lenient
        if dialect.get().index_checks:
            message = (
                'A window that starts at {} sticks out. Allow that with mode="clip" or "fill".'
            )
            moved = check(starts, moved == starts, error=IndexError, message=message)
    corners = (moved.astype(int) * jnp.asarray([strides[a] for a in addressed], int)).sum(-1)
    for axis, paired in zip(batching, in_step):
        corners += broadcasted_iota(int, grid, paired) * strides[axis]
    window = jnp.zeros((), int)
    for axis in sorted(set(range(x.ndim)).difference(dropped)):
        window = window[..., None] + jnp.arange(sizes[axis]) * strides[axis]
    last = range(-window.ndim, 0)
    positions = jnp.expand_dims(corners, last) + window
    if mode is GatherScatterMode.FILL_OR_DROP:
        positions = jnp.where(jnp.expand_dims((moved == starts).all(-1), last), positions, x.size)
    return jnp.moveaxis(positions, last, offsets)


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Mode = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """Read a window of shape `slice_sizes` for each vector along the last axis of the starts.

    One that sticks out raises IndexError, unless `mode` is "clip" or "fill".

    >>> numbers = GatherDimensionNumbers((1,), (), (0,))
    >>> gather(jnp.arange(5), jnp.array([[3], [0]]), numbers, [2]).tolist()
    [[3, 4], [0, 1]]
    """
    x, lenient = jnp.asarray(operand), GatherScatterMode.CLIP
    at = _positions(x, start_indices, dimension_numbers, slice_sizes, mode, lenient)
    return jnp.asarray(x.ravel().at[at].get(mode="fill", fill_value=fill_value))


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Sequence[int]) -> Array:
    """Index these axes with those vectors, modulo their lengths. The new axis comes first."""
    x = jnp.moveaxis(src, axes, range(len(axes)))
    return x[tuple(as_indices(index) % size for index, size in zip(idxs, x.shape))]


def _scatter(name: str, method: str, verb: str) -> Callable[..., Array]:
    def scatter(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Mode = None,
    ) -> Array:
        x, new = one_dtype(name, operand, updates)
        numbers = GatherDimensionNumbers(*dimension_numbers)
        dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
        given = iter([size for axis, size in enumerate(new.shape) if axis in numbers.offset_dims])
        sizes = [1 if axis in dropped else next(given, -1) for axis in range(x.ndim)]
        at = _positions(x, scatter_indices, numbers, sizes, mode, GatherScatterMode.FILL_OR_DROP)
        if at.shape != new.shape:
            raise ShapeError(f"{name} needs updates of shape {at.shape}, not {new.shape}.")
        return jnp.reshape(getattr(x.ravel().at[at], method)(new, mode="drop"), x.shape)

    scatter.__name__ = scatter.__qualname__ = name
    scatter.__doc__ = f'{verb} the windows that `gather` would read. `mode` may be "drop".'
    return scatter


scatter = _scatter("scatter", "set", "Replace")
scatter_add = _scatter("scatter_add", "add", "Add to")
scatter_sub = _scatter("scatter_sub", "subtract", "Subtract from")
scatter_mul = _scatter("scatter_mul", "multiply", "Multiply")
scatter_min = _scatter("scatter_min", "min", "Lower to the updates")
scatter_max = _scatter("scatter_max", "max", "Raise to the updates")
