"""Primitives on stacks of matrices: the last two axes are a matrix, and the others broadcast."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from refnn.backends.interface import Buffer
from refnn.backends.reference.numerics import rounded_once
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, Shape
from refnn.core.errors import ShapeError
from refnn.ops.primitive import Primitive
from refnn.ops.rules import FLOAT, NUMBER, broadcast_shapes, common_type
from refnn.ops.shapes import align_batched, reshape, transpose, unbroadcast


def _transposed(x: Array) -> Array:
    return transpose(x, axes=_last_two_swapped(len(x.type.shape)))


@functools.cache
def _last_two_swapped(rank: int) -> Shape:
    return (*range(rank - 2), rank - 1, rank - 2)


def _matmul_type(x: ArrayType, y: ArrayType) -> ArrayType:
    if len(x.shape) < 2 or len(y.shape) < 2 or x.shape[-1] != y.shape[-2]:
        raise ShapeError(
            f"Can't multiply the matrices {x} and {y}: the first must have as many columns as "
            "the second has rows. Transpose one, or swap them."
        )
    stack = broadcast_shapes("matmul", x.shape[:-2], y.shape[:-2])
    return common_type("matmul", NUMBER, x, y).with_shape((*stack, x.shape[-2], y.shape[-1]))


def _matmul_batch(mapped: Sequence[bool], x: Array, y: Array) -> Array:
    if not mapped[1] and y.ndim == 2:  # one tall product is far faster than many short ones
        tall = reshape(x, shape=(math.prod(x.shape[:-1]), x.shape[-1]))
        return reshape(matmul(tall, y), shape=(*x.shape[:-1], y.shape[1]))
    if not mapped[0] and x.ndim == 2:  # likewise, and its gradient is no batch of matrices
        return _transposed(_matmul_batch([True, False], _transposed(y), _transposed(x)))
    return matmul(*align_batched([x, y], mapped))


matmul: Primitive = Primitive(
    "matmul",
    _matmul_type,
    rounded_once(np.matmul),
    vjp=[
        lambda g, z, x, y: unbroadcast(matmul(g, _transposed(y)), x.type.shape),
        lambda g, z, x, y: unbroadcast(matmul(_transposed(x), g), y.type.shape),
    ],
    linear=True,
    batch=_matmul_batch,
)


def _orthonormalize_type(x: ArrayType) -> ArrayType:
    if len(x.shape) < 2 or x.shape[-2] < x.shape[-1]:
        raise ShapeError(f"orthonormalize needs at least as many rows as columns, not {x}.")
    return common_type("orthonormalize", FLOAT, x)


@rounded_once
def _orthonormalize(x: Buffer) -> Buffer:
    q, r = np.linalg.qr(x)
    return np.where(r.diagonal(axis1=-2, axis2=-1)[..., None, :] < 0, -q, q)


# The Q of the QR decomposition in which R has a positive diagonal: what Gram-Schmidt gives. It
# serves initializers, and has no derivative rules.
orthonormalize: Primitive = Primitive(
    "orthonormalize", _orthonormalize_type, _orthonormalize, batch=lambda _, x: orthonormalize(x)
)
