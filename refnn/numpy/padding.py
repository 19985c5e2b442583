"""`pad`, in NumPy's modes.

A mode only has to say what goes *before* the first axis of an array. What goes after is the same
thing seen in a mirror, and the other axes take their turns at being first.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refnn.core.array import Array
from refnn.core.dtypes import is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.numpy import reductions
from refnn.numpy.arithmetic import round
from refnn.numpy.conversion import asarray, convert
from refnn.numpy.creation import full, linspace
from refnn.numpy.shapes import broadcast_to, concatenate, moveaxis
from refnn.numpy.sorting import sort
from refnn.ops import windows
from refnn.ops.elementwise import widened

__all__ = ["pad"]

Margin = Callable[[Array, int, Any], Array]  # (x, width, the mode's option) -> what goes before x


def _constant(x: Array, width: int, value: ArrayLike) -> Array:
    return full((width, *x.shape[1:]), value, x.dtype)


def _edge(x: Array, width: int, _: None) -> Array:
    return broadcast_to(x[0], (width, *x.shape[1:]))


def _wrap(x: Array, width: int, _: None) -> Array:
    return x[np.arange(-width, 0) % len(x)]


def _linear_ramp(x: Array, width: int, end: ArrayLike) -> Array:
    return asarray(linspace(end, x[0], width, endpoint=False, dtype=x.dtype))


def _mirror(x: Array, width: int, parity: str, repeats_edge: bool) -> Array:
    """The pattern is `x` and then its mirror image, over and over."""
    if parity not in ("even", "odd"):
        raise ValueError(f'The reflect_type must be "even" or "odd", not {parity!r}.')
    period = max(2 * (len(x) - 1 + repeats_edge), 1)
    turns, phase = np.divmod(np.arange(-width, 0), period)
    mirrored = phase >= len(x)
    images = x[np.where(mirrored, period - repeats_edge - phase, phase)]
    if parity == "even":
        return images
    # An odd reflection takes v to 2 * edge - v, and two of them add up to a shift.
    wide = widened(x)
    own, first, last = (
        asarray(weights.reshape(width, *[1] * (x.ndim - 1)), wide.dtype)
        for weights in (1 - 2 * mirrored, -2 * turns, 2 * (turns + mirrored))
    )
    return own * images + first * wide[0] + last * wide[-1]


def _median(x: Array, axis: int) -> Array:
    return sort(x, axis)[(len(x) - 1) // 2 : len(x) // 2 + 1].mean(axis)


def _statistic(
    reduce: Callable[[Array, int], Array], x: Array, width: int, length: int | None
) -> Array:
    if length is not None and length <= 0:
        raise ValueError(f"The stat_length must be positive, not {length}.")
    value = reduce(x[:length], 0)
    rounds = is_float(value.dtype) and not is_float(x.dtype)
    return _constant(x, width, round(value) if rounds else value)


# Each mode's margin, and the name and the default of its option.
_MODES: dict[str, tuple[Margin, str, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, "", 0),
    "edge": (_edge, "", None),
    "wrap": (_wrap, "", None),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "reflect": (partial(_mirror, repeats_edge=False), "reflect_type", "even"),
    "symmetric": (partial(_mirror, repeats_edge=True), "reflect_type", "even"),
    "maximum": (partial(_statistic, reductions.max), "stat_length", None),
    "minimum": (partial(_statistic, reductions.min), "stat_length", None),
    "mean": (partial(_statistic, reductions.mean), "stat_length", None),
    "median": (partial(_statistic, _median), "stat_length", None),
}


def pad(
    array: ArrayLike, pad_width: ArrayLike, mode: str = "constant", **kwargs: ArrayLike | str | None
) -> Array:
    """Extend each axis by `pad_width`: one number, one (before, after), or a pair for each axis.

    The modes, with their options, which like the widths may differ by axis and by side:

    - "constant" (`constant_values=0`), and "empty", which gives zeros
    - "edge", "wrap" and "linear_ramp" (`end_values=0`)
    - "reflect", and "symmetric", which repeats the edge (`reflect_type="even"`, or "odd")
    - "maximum", "minimum", "mean" and "median" (of the nearest `stat_length` elements, or all)

    A negative width raises ValueError, and so does extending an empty axis with its own elements.

    >>> pad([1, 2, 3], (1, 2)).tolist(), pad([1, 2, 3], 2, "reflect").tolist()
    ([0, 1, 2, 3, 0, 0], [3, 2, 1, 2, 3, 2, 1])
    """
    if mode not in _MODES:
        raise NotImplementedError(f"The modes of pad are {', '.join(_MODES)}, but not {mode!r}.")
    margin, name, default = _MODES[mode]
    option = kwargs.pop(name, default)
    if kwargs:
        raise ValueError(f"The mode {mode!r} takes {name or 'no option'}, not {', '.join(kwargs)}.")
    x = asarray(array)
    widths = _widths(pad_width, x.ndim)
    if margin is _constant and isinstance(option, int | float):  # all axes at once
        value = 0 if option == 0 else full((), option, x.dtype)
        return convert(windows.pad(x, widths, value), *x.type[1:])

    for axis, (first, last) in enumerate(_pairs(option, x.ndim, name)):
        before, after = widths[axis]
        if not (before or after):
            continue
        if not x.shape[axis] and margin is not _constant:
            raise ShapeError(f'Axis {axis} of {x.type} is empty, so only "constant" can pad it.')
        rows = moveaxis(x, axis, 0)
        ends = margin(rows, before, first), margin(rows[::-1], after, last)[::-1]
        head, tail = (convert(moveaxis(end, 0, axis), *x.type[1:]) for end in ends)
        x = concatenate([head, x, tail], axis)
    return x


def _widths(pad_width: ArrayLike, rank: int) -> list[list[int]]:
    widths = [list(map(operator.index, pair)) for pair in _pairs(pad_width, rank, "pad_width")]
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError(f"The widths {widths} can't be negative. To crop, take a slice.")
    return widths


def _pairs(values: Any, rank: int, name: str) -> list[list[Any]]:
    """Broadcast `values` to a (before, after) for each axis, and leave each value as it is."""

    def stretched(items: Any, count: int) -> list[Any]:
        if not _depth(items):
            return [items] * count
        if len(items) not in (1, count) or _depth(values) > 2:
            raise ShapeError(f"{name} must broadcast to the shape ({rank}, 2), but is {values}.")
        return [items[i % len(items)] for i in range(count)]

    return [
        stretched(row, 2) for row in stretched(values if _depth(values) > 1 else [values], rank)
    ]


def _depth(values: object) -> int:
    if isinstance(values, list | tuple):
        return 1 + max(map(_depth, values), default=1)
    return int(getattr(values, "ndim", 0))
