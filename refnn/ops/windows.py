"""Primitives that slide a window over an array: convolution and pooling.

A window never leaves the array. Padding is a step of its own, `pad`, so its derivative and its
batching come for free.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.core.operation import Primitive, Rule, each
from refnn.ops.elementwise import scalar, where
from refnn.ops.indexing import filled
from refnn.ops.rules import FLOAT, NUMBER, common_type
from refnn.ops.shapes import all_with_rows, broadcast, slice, to_shape, transpose, unslice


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


# Convolution takes x [N, *sizes, C] and w [*window, C / groups, O] to y [N, *positions, O]. It is
# linear in each, and any two of x, w and y's cotangent give the third, so three primitives serve
# for every order of derivative. `shape` is that of the result.


def _conv_type(
    x: ArrayType, w: ArrayType, strides: Shape, dilation: Shape, groups: int
) -> ArrayType:
    if len(x.shape) != len(w.shape) or len(x.shape) < 2:
        raise ShapeError(
            f"Convolution takes [N, ..., C] and [..., I, O] of one rank, not {x}, {w}."
        )
    if groups < 1 or x.shape[-1] != w.shape[-2] * groups or w.shape[-1] % groups:
        raise ShapeError(
            f"With {groups} groups the kernel {w} doesn't fit the input {x}: it must take "
            "channels / groups, and give a multiple of groups."
        )
    places = positions(x.shape[1:-1], w.shape[:-2], strides, dilation)
    return common_type("conv", NUMBER, x, w).with_shape((x.shape[0], *places, w.shape[-1]))


def _check_cotangent(g: ArrayType, y: ArrayType) -> None:
    if g[:2] != y[:2]:
        raise ShapeError(f"The cotangent must be a {y}, not a {g}.")


def _conv_input_type(g: ArrayType, w: ArrayType, shape: Shape, **sliding: Any) -> ArrayType:
    common_type("conv_input_grad", NUMBER, g, w)
    _check_cotangent(g, _conv_type(g.with_shape(shape), w, **sliding))
    return g.with_shape(shape)


def _conv_weight_type(x: ArrayType, g: ArrayType, shape: Shape, **sliding: Any) -> ArrayType:
    common_type("conv_weight_grad", NUMBER, x, g)
    _check_cotangent(g, _conv_type(x, g.with_shape(shape), **sliding))
    return g.with_shape(shape)


def _rows_as_groups(op: Primitive, mapped: Sequence[bool], *args: Array, **params: Any) -> Array:
    """Each row is convolved with its own kernel, which is just what a group of channels does."""
    args = tuple(all_with_rows(args, mapped))
    rows, rank = len(args[0]), args[0].ndim - 1
    one = op.infer(*(x.type.with_shape(x.shape[1:]) for x in args), **params).shape
    if rows == 0:
        return broadcast(scalar(0, args[0]), shape=(0, *one))
    moved = [transpose(x, axes=(*range(1, rank), 0, rank)) for x in args]
    folded = [to_shape(x, (*x.shape[:-2], rows * x.shape[-1])) for x in moved]
    params["groups"] *= rows
    if "shape" in params:
        params["shape"] = (*one[:-1], rows * one[-1])
    result = to_shape(op(*folded, **params), (*one[:-1], rows, one[-1]))
    return transpose(result, axes=(rank - 1, *range(rank - 1), rank))


def _rows_as_batch(
    op: Primitive, mapped: Sequence[bool], x: Array, w: Array, **params: Any
) -> Array:
    if mapped[1]:
        return _rows_as_groups(op, mapped, x, w, **params)
    rows, batch, *rest = x.shape
    if "shape" in params:
        params["shape"] = (rows * batch, *params["shape"][1:])
    result = op(to_shape(x, (rows * batch, *rest)), w, **params)
    return to_shape(result, (rows, batch, *result.shape[1:]))


conv: Primitive = Primitive(
    "conv",
    _conv_type,
    each(
        lambda g, y, x, w, **sliding: conv_input_grad(g, w, shape=x.shape, **sliding),
        lambda g, y, x, w, **sliding: conv_weight_grad(x, g, shape=w.shape, **sliding),
    ),
    lambda *args, **params: _rows_as_batch(conv, *args, **params),
)
conv_input_grad: Primitive = Primitive(
    "conv_input_grad",
    _conv_input_type,
    each(
        lambda x, _, g, w, shape, **sliding: conv(x, w, **sliding),
        lambda x, _, g, w, shape, **sliding: conv_weight_grad(x, g, shape=w.shape, **sliding),
    ),
    lambda *args, **params: _rows_as_batch(conv_input_grad, *args, **params),
)
conv_weight_grad: Primitive = Primitive(
    "conv_weight_grad",
    _conv_weight_type,
    each(
        lambda w, _, x, g, shape, **sliding: conv_input_grad(g, w, shape=x.shape, **sliding),
        lambda w, _, x, g, shape, **sliding: conv(x, w, **sliding),
    ),
    lambda *args, **params: _rows_as_groups(conv_weight_grad, *args, **params),
)


# Pooling has a window size and a stride for every axis.


def _pool(name: str, kinds: str, result_type: Callable[..., ArrayType], vjp: Rule) -> Primitive:
    def infer(*types: ArrayType, **params: Shape) -> ArrayType:
        common_type(name, kinds, *types)
        return result_type(*types, **params)

    def batch(
        mapped: Sequence[bool], *args: Array, window: Shape, strides: Shape, **shape: Shape
    ) -> Array:
        rows = all_with_rows(args, mapped)
        shape = {key: (len(rows[0]), *sizes) for key, sizes in shape.items()}
        return primitive(*rows, window=(1, *window), strides=(1, *strides), **shape)

    primitive = Primitive(name, infer, each(vjp), batch)
    return primitive


def _pool_type(x: ArrayType, window: Shape, strides: Shape) -> ArrayType:
    return x.with_shape(positions(x.shape, window, strides))


def _sum_pool_grad_type(g: ArrayType, shape: Shape, **sliding: Shape) -> ArrayType:
    _check_cotangent(g, _pool_type(g.with_shape(shape), **sliding))
    return g.with_shape(shape)


def _max_pool_grad_type(g: ArrayType, x: ArrayType, y: ArrayType, **sliding: Shape) -> ArrayType:
    for pooled in (g, y):
        _check_cotangent(pooled, _pool_type(x, **sliding))
    return x


def _at_the_winners(
    t: Array, _: Array, g: Array, x: Array, y: Array, window: Shape, strides: Shape
) -> Array:
    """Pick from `t` the place where each window of `x` first equals `y`."""
    picked = filled(0, g)
    for offset in reversed(list(product(*map(range, window)))):
        ranges = tuple(range(o, o + n * s, s) for o, n, s in zip(offset, y.shape, strides))
        picked = where(slice(x, ranges=ranges) == y, slice(t, ranges=ranges), picked)
    return picked


sum_pool: Primitive = _pool(
    "sum_pool",
    NUMBER,
    _pool_type,
    lambda g, y, x, **sliding: sum_pool_grad(g, shape=x.shape, **sliding),
)
sum_pool_grad: Primitive = _pool(
    "sum_pool_grad",
    NUMBER,
    _sum_pool_grad_type,
    lambda x, _, g, shape, **sliding: sum_pool(x, **sliding),
)
max_pool: Primitive = _pool(
    "max_pool", NUMBER, _pool_type, lambda g, y, x, **sliding: max_pool_grad(g, x, y, **sliding)
)
# Each element of g goes to the first element of its window of x that equals y.
max_pool_grad: Primitive = _pool("max_pool_grad", FLOAT, _max_pool_grad_type, _at_the_winners)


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
