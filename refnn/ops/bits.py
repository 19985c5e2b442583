"""Signs stored as bits, eight to a byte, and the product that needs nothing more.

Two signs multiply to +1 where their bits agree and to -1 where they differ, which is XNOR. So a dot
product of `size` signs is `size - 2 * popcount(a ^ b)`.
"""

from collections.abc import Sequence

import numpy as np

from refnn.backends.interface import Buffer
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.errors import ShapeError
from refnn.ops.elementwise import scalar
from refnn.ops.primitive import Primitive
from refnn.ops.shapes import all_batched, broadcast, to_shape, transpose
from refnn.ops.slicing import concatenate

BYTE, COUNT = np.dtype(np.uint8), np.dtype(np.int32)


def bytes_for(bits: int) -> int:
    return -(-bits // 8)


def _pack_type(x: ArrayType) -> ArrayType:
    if x.dtype.kind != "b" or not x.shape:
        raise TypeError(f"pack_bits takes booleans along a last axis, not {x}.")
    return ArrayType((*x.shape[:-1], bytes_for(x.shape[-1])), BYTE)


def _pack_bits(x: Buffer) -> Buffer:
    packed = np.zeros((*x.shape[:-1], bytes_for(x.shape[-1])), np.uint8)
    for place in range(8):
        bits = x[..., place::8].astype(np.uint8)
        packed[..., : bits.shape[-1]] |= bits << place
    return packed


# Element i of the last axis becomes bit i % 8, from the least, of byte i // 8.
pack_bits: Primitive = Primitive(
    "pack_bits", _pack_type, _pack_bits, batch=lambda _, x: pack_bits(x)
)


def _xnor_type(x: ArrayType, w: ArrayType, size: int, columns: int) -> ArrayType:
    if not x.dtype == w.dtype == BYTE:
        raise TypeError(f"xnor_matmul takes bits packed into uint8, not {x} and {w}.")
    if x.shape[2:] != (bytes_for(size),) or w.shape != (bytes_for(x.shape[0] * columns * size),):
        raise ShapeError(
            f"xnor_matmul takes [G, M] rows of {size} bits, and one run of G * {columns} * {size} "
            f"bits, but got {x} and {w}."
        )
    return ArrayType((*x.shape[:2], columns), COUNT)


def _xnor_matmul(x: Buffer, w: Buffer, size: int, columns: int) -> Buffer:
    groups, rows, width = x.shape
    starts = size * np.arange(groups * columns).reshape(groups, 1, columns)
    w = np.concatenate([w, np.zeros(1, w.dtype)]).astype(np.int32)
    differences = np.zeros((groups, rows, columns), np.int32)
    for i in range(width):
        at = starts // 8 + i  # a column may start anywhere, so its byte straddles two
        byte = (w[at] | w[at + 1] << 8) >> starts % 8
        counted = 2 ** min(8, size - 8 * i) - 1
        differences += np.bitwise_count((x[:, :, i, None] ^ byte) & counted)
    return size - 2 * differences


def _xnor_batch(mapped: Sequence[bool], x: Array, w: Array, size: int, columns: int) -> Array:
    if not mapped[1]:
        batch, groups, rows, width = x.shape
        tall = to_shape(transpose(x, axes=(1, 0, 2, 3)), (groups, batch * rows, width))
        y = xnor_matmul(tall, w, size=size, columns=columns)
        return transpose(to_shape(y, (groups, batch, rows, columns)), axes=(1, 0, 2, 3))
    # Each run of bits ends in its own spare ones, so the runs can't be joined into one.
    x, w = all_batched([x, w], mapped)
    results = [xnor_matmul(*pair, size=size, columns=columns)[None] for pair in zip(x, w)]
    if not results:
        return broadcast(scalar(0, x).astype(COUNT), shape=(*x.shape[:-1], columns))
    return concatenate(*results, axis=0)


# Takes rows [G, M, bytes] and all of [G, columns, size] as one run of bits, to [G, M, columns].
# Rounding each column up to whole bytes would nearly double a 3x3 depthwise kernel.
xnor_matmul: Primitive = Primitive("xnor_matmul", _xnor_type, _xnor_matmul, batch=_xnor_batch)
