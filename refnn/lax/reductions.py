"""Reductions over whole axes or over windows, by any associative function of two scalars.

Tracing the function shows whether it is a sum or an extreme, for which there are primitives.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from refnn import numpy as jnp
from refnn import ops, tree
from refnn.backends.reference.windows import count_places
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, Shape, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PyTree
from refnn.lax.convolution import Padding, padding_widths, steps_of
from refnn.lax.shapes import one_dtype
from refnn.numpy.shapes import as_axes, as_shape
from refnn.ops.windows import pad
from refnn.transforms.trace import Trace
from refnn.transforms.vmap import vmap

__all__ = [
    "argmax", "argmin", "padtype_to_pads", "reduce", "reduce_and", "reduce_max", "reduce_min",
    "reduce_or", "reduce_prod", "reduce_sum", "reduce_window", "reduce_xor",
]  # fmt: skip

Computation: TypeAlias = Callable[[PyTree, PyTree], PyTree]


def reduce(
    operands: PyTree, init_values: PyTree, computation: Computation, dimensions: Sequence[int]
) -> PyTree:
    """Combine `init_values` and the elements along these axes, by `computation(a, b)`.

    The operands may be a tree of arrays of one shape, and `a` and `b` are then trees of scalars.

    >>> reduce(jnp.array([[1, 2], [4, 6]]), 0, jnp.bitwise_xor, [1]).tolist()
    [3, 2]
    """
    operands, init = _with_initial(operands, init_values)
    shape = tree.leaves(operands)[0].shape
    axes = as_axes(dimensions, len(shape))
    if known := _WHOLE.get(_recognized(computation, init)):
        return known(operands, axes, initial=init)
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    count = math.prod(shape[axis] for axis in axes)

    def in_rows(x: Array) -> Array:
        return jnp.moveaxis(x, sorted(axes), range(len(axes))).reshape(count, *kept)

    return _fold(computation, init, tree.map(in_rows, operands))


def reduce_window(
    operand: PyTree,
    init_value: PyTree,
    computation: Computation,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> PyTree:
    """Like `reduce`, over each place of a window that has a size along every axis.

    Padding and the dilations are a convolution's. What they add to the operand is 0 for a sum,
    and otherwise `init_value`, which should then change nothing that it is combined with.

    >>> reduce_window(jnp.array([3, 1, 4, 1]), 0, jnp.add, [2], [1], "SAME").tolist()
    [4, 5, 5, 1]
    """
    operand, init = _with_initial(operand, init_value)
    ones = (1,) * len(shape := tree.leaves(operand)[0].shape)
    window = steps_of("window", window_dimensions, ones)
    strides = steps_of("strides", window_strides, ones)
    spacing = steps_of("base dilation", base_dilation, ones)
    dilation = steps_of("window dilation", window_dilation, ones)
    spans = tuple((size - 1) * step + 1 for size, step in zip(window, dilation))
    widths = padding_widths(padding, shape, spans, strides)
    kind = _recognized(computation, init)
    filler = 0 if kind == "add" else init
    padded = tree.map(lambda x, value: pad(x, widths, value, spacing), operand, filler)
    places = [max(n, 0) for n in count_places(tree.leaves(padded)[0].shape, spans, strides)]
    if dilation == ones and all(places) and (known := _POOLS.get(kind)):
        return computation(init, known(padded, window=window, strides=strides))

    def in_rows(x: Array) -> Array:
        corners = itertools.product(*map(range, [0] * x.ndim, spans, dilation))
        ranges = [
            (range(i, i + n * s, s) for i, n, s in zip(at, places, strides)) for at in corners
        ]
        return jnp.stack([ops.slice(x, ranges=tuple(each)) for each in ranges])

    return _fold(computation, init, tree.map(in_rows, padded))


def padtype_to_pads(
    in_shape: Sequence[int],
    window_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: str,
) -> list[tuple[int, int]]:
    """Return the (before, after) of each axis that "VALID", "SAME" or "SAME_LOWER" stands for."""
    return padding_widths(padding, *map(as_shape, (in_shape, window_shape, window_strides)))


def _with_initial(operands: PyTree, init: PyTree) -> tuple[PyTree, PyTree]:
    leaves, structure = tree.flatten(operands)
    pairs = [_with_start(*pair) for pair in zip(leaves, structure.flatten_up_to(init))]
    if len({x.shape for x, _ in pairs}) != 1 or any(value.ndim for _, value in pairs):
        found = "; ".join(f"{x.type} and {value.type}" for x, value in pairs)
        raise ShapeError(f"Operands need one shape, and each a scalar to start from, not {found}.")
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(x for _, x in pairs)


def _with_start(operand: ArrayLike, start: ArrayLike) -> list[Array]:
    """Pooling code starts from `0.0` or `-inf` whatever the dtype, which JAX allows."""
    x = jnp.asarray(operand)
    if not is_float(x.dtype) and isinstance(start, int | float) and abs(start) in (0, math.inf):
        start = start > 0 if x.dtype == BOOL else jnp.astype(start, x.dtype)
    return one_dtype("A reduction", x, start)


def _recognized(computation: Computation, init: PyTree) -> str:
    """Name the one operation that `computation` applies to its two numbers, if that is all."""
    if not isinstance(init, Array) or init.dtype == BOOL:
        return ""
    program = Trace().run(computation, [init.type._replace(weak=False)] * 2).program
    if len(program.steps) != 1:
        return ""
    (step,) = program.steps
    whole = (sorted(step.inputs), step.outputs) == (list(program.inputs), program.outputs)
    return step.op if whole else ""


def _min_pool(x: Array, **sliding: Shape) -> Array:
    mirror = jnp.negative if is_float(x.dtype) else jnp.invert
    return mirror(ops.max_pool(mirror(x), **sliding))


def _sum(x: Array, axes: Shape, initial: Array) -> Array:
    return jnp.sum(x, axes, x.dtype) + initial


_WHOLE: dict[str, Callable[..., Array]] = {"add": _sum, "maximum": jnp.max, "minimum": jnp.min}
_POOLS: dict[str, Callable[..., Array]]
_POOLS = {"add": ops.sum_pool, "maximum": ops.max_pool, "minimum": _min_pool}


def _fold(computation: Computation, init: PyTree, rows: PyTree) -> PyTree:
    """Combine `init` and the rows, neighbour with neighbour, until one row is left."""
    count, *shape = tree.leaves(rows)[0].shape

    def combined(rows: PyTree, pairs: int) -> PyTree:
        a, b = (tree.map(lambda x, i=i: x[i : 2 * pairs : 2].ravel(), rows) for i in (0, 1))
        return tree.map(
            lambda new, x: jnp.concatenate([new.reshape(pairs, *shape), x[2 * pairs :]]),
            vmap(computation)(a, b),
            rows,
        )

    rows = tree.map(lambda x, first: jnp.concatenate([jnp.full((1, *shape), first), x]), rows, init)
    while count:  # one less than there are
        rows, count = combined(rows, (count + 1) // 2), count // 2
    return tree.map(lambda x: x[0], rows)


def reduce_sum(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Return the sum along these axes, in the operand's dtype."""
    return jnp.sum(operand, axes, jnp.result_type(operand))


def reduce_prod(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Return the product along these axes, in the operand's dtype."""
    return jnp.prod(operand, axes, jnp.result_type(operand))


def reduce_max(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Return the greatest element along these axes, or if there is none the dtype's least."""
    x, least = _with_start(operand, -math.inf)
    return jnp.max(x, axes, initial=None if x.size else least)


def reduce_min(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Return the least element along these axes, or if there is none the dtype's greatest."""
    x, greatest = _with_start(operand, math.inf)
    return jnp.min(x, axes, initial=None if x.size else greatest)


def _bitwise(op: Computation, operand: ArrayLike, axes: Sequence[int], ones: bool = False) -> Array:
    zero = jnp.zeros((), (x := jnp.asarray(operand)).dtype)
    return jnp.asarray(reduce(x, ~zero if ones else zero, op, axes))


def reduce_and(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Combine booleans or integers along these axes by `&`."""
    return _bitwise(jnp.bitwise_and, operand, axes, ones=True)


def reduce_or(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Combine booleans or integers along these axes by `|`."""
    return _bitwise(jnp.bitwise_or, operand, axes)


def reduce_xor(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Combine booleans or integers along these axes by `^`."""
    return _bitwise(jnp.bitwise_xor, operand, axes)


def argmax(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """Return where the first greatest element is along an axis."""
    return jnp.argmax(operand, axis).astype(index_dtype)


def argmin(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """Return where the first least element is along an axis."""
    return jnp.argmin(operand, axis).astype(index_dtype)
