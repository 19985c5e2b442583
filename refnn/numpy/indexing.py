"""NumPy's indexing, in two steps: a `slice` for what is static, then a `gather` for the arrays.

An index out of range raises IndexError, unless a `mode` asks for something else: "clip" takes the
nearest element, and "fill" (or "drop") gives `fill_value`. In JAX's dialect each function has a
lenient mode by default.
"""

import dataclasses
import math
from types import EllipsisType
from typing import TypeAlias, cast

import numpy as np

from refnn import ops
from refnn.core.array import Array
from refnn.core.dialect import dialect
from refnn.core.dtypes import BOOL, DType, Shape, is_float
from refnn.core.errors import ShapeError, TracedValueError
from refnn.core.typing import ArrayLike
from refnn.numpy.arithmetic import clip
from refnn.numpy.conversion import asarray, convert
from refnn.numpy.creation import arange, zeros
from refnn.numpy.logic import where
from refnn.numpy.shapes import axis_or_flat, moveaxis, refuse_out
from refnn.ops.clamping import clamped_read, known_inside
from refnn.ops.elementwise import to_dtype
from refnn.ops.indexing import INT32
from refnn.ops.shapes import to_shape

__all__ = ["take", "take_along_axis"]

Index: TypeAlias = ArrayLike | slice | EllipsisType | tuple["Index", ...] | None
Entry: TypeAlias = Array | int | slice | EllipsisType | None

STRICT, CLIP, FILL = (None, "raise", "promise_in_bounds"), ("clip",), ("fill", "drop")
CLAMP = "clamp"  # JAX's `x[i]`: it reads as "clip" does, and its gradient is that of "drop"


def in_dialect(mode: str | None, default: str, promised: str = CLAMP) -> str | None:
    """Return the mode to use. JAX's dialect has lenient ones in place of none, and of a promise."""
    if mode not in STRICT + CLIP + FILL:
        raise ValueError(f'The mode must be None, "clip", "fill" or "drop", not {mode!r}.')
    if dialect.get().index_checks:
        return mode
    return default if mode is None else promised if mode == "promise_in_bounds" else mode


def as_entries(index: Index) -> list[Entry]:
    """Return the parts of an index. Each is None, Ellipsis, a slice, an int or an Array."""
    return [_entry(part) for part in (index if isinstance(index, tuple) else (index,))]


def _entry(part: Index) -> Entry:
    if part is None or part is ... or type(part) is int or type(part) is slice:
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    array = asarray(cast(ArrayLike, part))
    if not is_float(array.dtype):
        return array
    if isinstance(part, list | tuple) and not array.size:
        return to_dtype(array, INT32)
    raise TypeError(f"An index must be integers or booleans, not {array.type}. Use `.astype(int)`.")


def axes_taken(entry: Entry) -> int:
    """Return how many axes of the array an entry addresses."""
    if isinstance(entry, Array) and entry.dtype == BOOL:
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


@dataclasses.dataclass
class _Plan:
    """Slice out `ranges`, reshape to `shape`, and gather with `arrays` along those axes of it."""

    ranges: list[range] = dataclasses.field(default_factory=list)
    shape: list[int] = dataclasses.field(default_factory=list)
    arrays: dict[int, Array] = dataclasses.field(default_factory=dict)

    def keep(self, indices: range, array: Array | None = None) -> None:
        self.ranges.append(indices)
        self.insert(len(indices), array)

    def insert(self, size: int, array: Array | None = None) -> None:
        if array is not None:
            self.arrays[len(self.shape)] = array
        self.shape.append(size)


def _plan(shape: Shape, entries: list[Entry]) -> _Plan:
    spare = len(shape) - sum(map(axes_taken, entries))
    if spare < 0:
        raise IndexError(f"Too many indices: {len(shape) - spare} for an array of shape {shape}.")
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise IndexError("An index can have only one ellipsis.")
    plan = _Plan()
    for entry in entries if ellipses else [*entries, ...]:
        sizes = shape[len(plan.ranges) :]
        if entry is None:
            plan.insert(1)
        elif entry is ...:
            for size in sizes[:spare]:
                plan.keep(range(size))
        elif isinstance(entry, slice):
            plan.keep(_sliced(sizes[0], entry))
        elif isinstance(entry, int):
            plan.ranges.append(_single(sizes[0], entry))
        elif entry.dtype != BOOL:
            plan.keep(range(sizes[0]), entry)
        elif not entry.ndim:  # a new axis, of which the mask takes the one element or none
            plan.insert(1, zeros(int(entry), int))
        else:
            for size, indices in zip(sizes, _true_indices(sizes, entry)):
                plan.keep(range(size), indices)
    return plan


def _sliced(size: int, entry: slice) -> range:
    try:
        return range(size)[entry]
    except TracedValueError as error:
        raise IndexError(
            "The bounds of a slice decide the shape, so they can't be traced. For a window that "
            "moves, write `x[start + arange(size)]`."
        ) from error


def _single(size: int, index: int) -> range:
    if not -size <= index < size:
        raise IndexError(
            f"The index {index} is out of range for an axis of size {size}. To allow that, use "
            '`x.at[i]` or `take` with mode="clip" or mode="fill".'
        )
    return range(index % size, index % size + 1)


def _true_indices(sizes: Shape, mask: Array) -> list[Array]:
    if mask.shape != sizes[: mask.ndim]:
        raise IndexError(f"A mask {mask.type} doesn't fit axes of sizes {sizes[: mask.ndim]}.")
    if mask.traced:
        raise IndexError(
            "A boolean mask decides the shape of the result, so it can't be traced. Keep the "
            "shape instead, with `where(mask, x, y)` or a reduction's `where=mask`."
        )
    return [asarray(indices) for indices in np.nonzero(mask.numpy())]


def _fits(shape: Shape, entries: list[Entry]) -> bool:
    """Say whether the Python ints among the entries are in range."""
    try:
        return not any(type(entry) is int for entry in entries) or bool(_plan(shape, entries))
    except IndexError:
        return False


def _is_window(entry: Entry) -> bool:
    if isinstance(entry, slice):
        return entry.step is None or entry.step == 1
    return not isinstance(entry, Array) or not entry.ndim


def select(
    x: Array,
    entries: list[Entry],
    mode: str | None = None,
    fill_value: ArrayLike | None = None,
    wrap_negative: bool = True,
) -> Array:
    """Return `x[entries]`. Giving a `fill_value` is a way to ask for the mode "fill"."""
    if mode is None and fill_value is not None:
        mode = "fill"
    if mode == CLAMP and all(map(_is_window, entries)):
        mode = "clip"  # JAX makes this a `dynamic_slice`, whose gradient drops nothing
    if not wrap_negative or (mode not in STRICT and not _fits(x.shape, entries)):
        entries = [asarray(entry) if isinstance(entry, int) else entry for entry in entries]
    plan = _plan(x.shape, entries)
    if plan.ranges != list(map(range, x.shape)):
        x = ops.slice(x, ranges=tuple(plan.ranges))
    x = to_shape(x, tuple(plan.shape))
    if not plan.arrays:
        return x

    axes = list(plan.arrays)
    x = moveaxis(x, axes, range(len(axes)))
    result = _gather(x, list(plan.arrays.values()), mode, fill_value, wrap_negative)
    # NumPy's rule: the arrays' axes stay where the arrays were, unless something parts them.
    places = [i for i, entry in enumerate(entries) if isinstance(entry, int | Array)]
    if axes[0] == 0 or places[-1] - places[0] >= len(places):
        return result
    rank = result.ndim - (x.ndim - len(axes))
    return moveaxis(result, range(rank), range(axes[0], axes[0] + rank))


def _gather(
    x: Array,
    indices: list[Array],
    mode: str | None,
    fill_value: ArrayLike | None,
    wrap_negative: bool,
) -> Array:
    if wrap_negative and (mode in STRICT or all(map(known_inside, indices, x.shape))):
        return ops.gather(x, *indices)
    nearest, inside = [], asarray(True)
    for index, size in zip(indices, x.shape):
        index = _roomy(index)
        least = -size if wrap_negative and index.dtype.kind == "i" else 0
        nearest.append(
            where(index < 0, size, index) if mode in STRICT else clip(index, least, size - 1)
        )
        inside = inside & (nearest[-1] == index)
    result = ops.gather(x, *nearest)
    if on_index := dialect.get().on_index:
        on_index(inside)
    if mode not in FILL and (mode != CLAMP or not is_float(x.dtype)):
        return result
    inside = to_shape(inside, inside.shape + (1,) * (result.ndim - inside.ndim))
    if mode == CLAMP:
        return clamped_read(result, inside)
    fill = asarray(_missing(x.dtype) if fill_value is None else fill_value, x.dtype)
    return convert(ops.where(inside, result, fill), *x.type[1:])


def _roomy(index: Array) -> Array:
    """Return an index in a dtype that can hold the size of an axis."""
    return to_dtype(index, INT32) if index.itemsize < 4 else index


def _missing(dtype: DType) -> float:
    """Return the value of `dtype` that is least likely to pass for data."""
    if is_float(dtype):
        return math.nan
    if dtype == BOOL:
        return True
    return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max


def getitem(x: ArrayLike, index: Index) -> Array:
    """Return `x[index]`."""
    x = asarray(x)
    # One row, as in a loop, is too common to plan for.
    if type(index) is int and x.type.shape and -x.type.shape[0] <= index < x.type.shape[0]:
        size, *rest = x.type.shape
        row = ops.slice(x, ranges=(_single(size, index), *map(range, rest)))
        return ops.reshape(row, shape=tuple(rest))
    return select(x, as_entries(index), in_dialect(None, CLAMP))


def as_indices(indices: ArrayLike) -> Array:
    """Return positions as an array of integers, of a dtype that can hold the size of an axis."""
    array = asarray(indices)
    if array.dtype.kind in "iu":
        return _roomy(array)
    if array.size:
        raise ShapeError(f"The indices must be integers, not {array.type}. Use `.astype(int)`.")
    return to_dtype(array, INT32)  # `[]` is made of floats


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: ArrayLike | None = None,
) -> Array:
    """Index one axis of `a`, or the flattened array. The shape of `indices` replaces that axis.

    An index out of range raises IndexError unless `mode` is "fill", "wrap", or "clip", under
    which a negative one means 0. The two promises about the indices change nothing.

    >>> take([10, 20, 30], [2, 5], mode="fill", fill_value=-1)
    Array([30, -1], dtype=int32)
    """
    refuse_out(out)
    (x, axis), index = axis_or_flat(a, axis), as_indices(indices)
    if mode == "wrap":
        index, mode = index % x.shape[axis], None
    mode = in_dialect(mode, "fill")
    return select(x, [*[slice(None)] * axis, index], mode, fill_value, mode not in CLIP)


def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: str | None = None,
    fill_value: ArrayLike | None = None,
    *,
    wrap_negative_indices: bool | None = None,
) -> Array:
    """Index each line of `arr` along `axis` with the matching line of `indices`.

    The two have the same number of axes, and the other axes broadcast. An index out of range
    raises IndexError unless `mode` is "clip" or "fill".

    >>> take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).tolist()
    [[2], [3]]
    """
    (x, axis), index = axis_or_flat(arr, axis), as_indices(indices)
    if index.ndim != x.ndim:
        raise ShapeError(f"The indices {index.type} need as many axes as the array {x.type}.")
    lines: list[Entry] = [
        index if i == axis else to_shape(arange(size), (size,) + (1,) * (x.ndim - 1 - i))
        for i, size in enumerate(x.shape)
    ]
    return select(
        x, lines, in_dialect(mode, "fill"), fill_value, wrap_negative_indices is not False
    )
