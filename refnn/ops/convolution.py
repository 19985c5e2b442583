"""Convolution takes x [N, *sizes, C] and w [*window, C / groups, O] to y [N, *positions, O].

It is linear in each, and any two of x, w and y's cotangent give the third, so three primitives
serve for every order of derivative. `shape` is that of the result. The reference kernels go one
offset within the window at a time.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn.backends.interface import Buffer
from refnn.backends.reference.numerics import rounded_once
from refnn.backends.reference.windows import count_places, offsets
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.ops.elementwise import scalar
from refnn.ops.primitive import Primitive
from refnn.ops.rules import NUMBER, common_type
from refnn.ops.shapes import all_batched, broadcast, to_shape, transpose
from refnn.ops.windows import check_cotangent, positions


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


def _conv_input_type(g: ArrayType, w: ArrayType, shape: Shape, **sliding: Any) -> ArrayType:
    common_type("conv_input_grad", NUMBER, g, w)
    check_cotangent(g, _conv_type(g.with_shape(shape), w, **sliding))
    return g.with_shape(shape)


def _conv_weight_type(x: ArrayType, g: ArrayType, shape: Shape, **sliding: Any) -> ArrayType:
    common_type("conv_weight_grad", NUMBER, x, g)
    check_cotangent(g, _conv_type(x, g.with_shape(shape), **sliding))
    return g.with_shape(shape)


def _by_group(x: Buffer, groups: int) -> Buffer:
    """[..., groups * C] -> [groups, M, C]"""
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).transpose(1, 0, 2)


def _merged(x: Buffer, shape: Shape) -> Buffer:
    return x.transpose(1, 0, 2).reshape(shape)


@rounded_once
def _conv(x: Buffer, w: Buffer, groups: int, **sliding: Shape) -> Buffer:
    places = count_places(x.shape[1:-1], w.shape[:-2], **sliding)
    y = np.zeros((len(x), *places, w.shape[-1]), x.dtype)
    for offset, at in offsets(w.shape[:-2], places, **sliding):
        y += _merged(_by_group(x[:, *at], groups) @ _by_group(w[offset], groups), y.shape)
    return y


@rounded_once
def _conv_input_grad(g: Buffer, w: Buffer, shape: Shape, groups: int, **sliding: Shape) -> Buffer:
    x = np.zeros(shape, g.dtype)
    for offset, at in offsets(w.shape[:-2], g.shape[1:-1], **sliding):
        product = _by_group(g, groups) @ _by_group(w[offset], groups).swapaxes(1, 2)
        x[:, *at] += _merged(product, (*g.shape[:-1], shape[-1]))
    return x


@rounded_once
def _conv_weight_grad(x: Buffer, g: Buffer, shape: Shape, groups: int, **sliding: Shape) -> Buffer:
    w = np.zeros(shape, g.dtype)
    for offset, at in offsets(shape[:-2], g.shape[1:-1], **sliding):
        product = _by_group(x[:, *at], groups).swapaxes(1, 2) @ _by_group(g, groups)
        w[offset] = _merged(product, shape[-2:])
    return w


def _batch_as_groups(op: Primitive, mapped: Sequence[bool], *args: Array, **params: Any) -> Array:
    """Each example is convolved with its own kernel, which is what a group of channels does."""
    args = tuple(all_batched(args, mapped))
    size, rank = len(args[0]), args[0].ndim - 1
    one = op.infer(*(x.type.with_shape(x.shape[1:]) for x in args), **params).shape
    if size == 0:
        return broadcast(scalar(0, args[0]), shape=(0, *one))
    moved = [transpose(x, axes=(*range(1, rank), 0, rank)) for x in args]
    folded = [to_shape(x, (*x.shape[:-2], size * x.shape[-1])) for x in moved]
    params["groups"] *= size
    if "shape" in params:
        params["shape"] = (*one[:-1], size * one[-1])
    result = to_shape(op(*folded, **params), (*one[:-1], size, one[-1]))
    return transpose(result, axes=(rank - 1, *range(rank - 1), rank))


def _merge_batch_axes(
    op: Primitive, mapped: Sequence[bool], x: Array, w: Array, **params: Any
) -> Array:
    if mapped[1]:
        return _batch_as_groups(op, mapped, x, w, **params)
    size, batch, *rest = x.shape
    if "shape" in params:
        params["shape"] = (size * batch, *params["shape"][1:])
    result = op(to_shape(x, (size * batch, *rest)), w, **params)
    return to_shape(result, (size, batch, *result.shape[1:]))


conv: Primitive = Primitive(
    "conv",
    _conv_type,
    _conv,
    vjp=[
        lambda g, y, x, w, **sliding: conv_input_grad(g, w, shape=x.shape, **sliding),
        lambda g, y, x, w, **sliding: conv_weight_grad(x, g, shape=w.shape, **sliding),
    ],
    linear=True,
    batch=lambda *args, **params: _merge_batch_axes(conv, *args, **params),
)
conv_input_grad: Primitive = Primitive(
    "conv_input_grad",
    _conv_input_type,
    _conv_input_grad,
    vjp=[
        lambda x, _, g, w, shape, **sliding: conv(x, w, **sliding),
        lambda x, _, g, w, shape, **sliding: conv_weight_grad(x, g, shape=w.shape, **sliding),
    ],
    linear=True,
    batch=lambda *args, **params: _merge_batch_axes(conv_input_grad, *args, **params),
)
conv_weight_grad: Primitive = Primitive(
    "conv_weight_grad",
    _conv_weight_type,
    _conv_weight_grad,
    vjp=[
        lambda w, _, x, g, shape, **sliding: conv_input_grad(g, w, shape=x.shape, **sliding),
        lambda w, _, x, g, shape, **sliding: conv(x, w, **sliding),
    ],
    linear=True,
    batch=lambda *args, **params: _batch_as_groups(conv_weight_grad, *args, **params),
)
