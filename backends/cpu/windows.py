"""Convolution as one matrix product for each few images, and pooling without temporaries."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refnn.backends.cpu.blocks import BITS, BLOCK, blocks, rounded_like
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.windows import Shape, Slices, WindowKernels, count_places, offsets

_REFERENCE = WindowKernels(np)
_PATCH_BLOCK = 8 * BLOCK  # enough rows for BLAS to reach its speed, yet still in cache


def _runs(count: int, size: int) -> list[slice]:
    """Cut `count` items of this size into runs that fill a block."""
    step = max(1, _PATCH_BLOCK // max(1, size))
    return [slice(i, i + step) for i in range(0, count, step)]


def _pieces(batch: int, places: Shape, columns: int) -> list[Slices]:
    """Cut the output into runs of images or, where one is too much, into bands of an image."""
    size = math.prod(places) * columns
    if size <= _PATCH_BLOCK or not places:
        return [(images,) for images in _runs(batch, size)]
    bands = _runs(places[0], size // places[0])
    return [(slice(i, i + 1), band) for i in range(batch) for band in bands]


def _patches(
    x: Buffer, window: Shape, places: Shape, strides: Shape, dilation: Shape
) -> Iterator[tuple[Slices, Buffer]]:
    """Yield pieces of the output, each with a matrix that has one of its windows in each row."""
    first, *spatial, last = x.strides
    moves = [a * b for a, b in zip(spatial, strides)]
    taps = [a * b for a, b in zip(spatial, dilation)]
    view = as_strided(x, (len(x), *places, *window, x.shape[-1]), (first, *moves, *taps, last))
    columns = math.prod(window) * x.shape[-1]
    # A copy is fast only in long runs. With few channels the long run is a row of the image.
    by_column = x.shape[-1] * math.prod(window[-1:]) < math.prod(places[-1:])
    leading = 1 + len(places)
    for piece in _pieces(len(x), places, columns):
        part = view[piece]
        rows = math.prod(part.shape[:leading])
        if by_column:
            moved = part.transpose(*range(leading, part.ndim), *range(leading))
            yield piece, np.ascontiguousarray(moved).reshape(columns, rows).T
        else:
            yield piece, np.ascontiguousarray(part).reshape(rows, columns)


def _matrix(x: Buffer) -> Buffer:
    return np.ascontiguousarray(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _into(out: Buffer, result: Buffer) -> Buffer:
    if out is None:
        return result
    out[...] = result
    return out


@rounded_like(0)
def conv(x: Buffer, w: Buffer, *, groups: int, out: Buffer, **sliding: Shape) -> Buffer:
    places = count_places(x.shape[1:-1], w.shape[:-2], **sliding)
    if groups > 1 and w.shape[-2:] != (1, groups):
        return _into(out, _REFERENCE.conv(x, w, groups=groups, **sliding))
    out = np.empty((len(x), *places, w.shape[-1]), x.dtype) if out is None else out
    if groups > 1:  # depthwise: each channel alone
        for y, images in blocks(out, x):
            y[...] = 0
            for offset, at in offsets(w.shape[:-2], places, **sliding):
                y += images[:, *at] * w[offset][0]
        return out
    weights = _matrix(w)
    for piece, patches in _patches(x, w.shape[:-2], places, **sliding):
        np.matmul(patches, weights, _matrix(out[piece]))
    return out


@rounded_like(0)
def conv_weight_grad(
    x: Buffer, g: Buffer, *, shape: Shape, groups: int, out: Buffer, **sliding: Shape
) -> Buffer:
    if groups > 1:
        return _into(out, _REFERENCE.conv_weight_grad(x, g, shape=shape, groups=groups, **sliding))
    out = np.empty(shape, x.dtype) if out is None else out
    total = _matrix(out)
    total[...] = 0
    for piece, patches in _patches(x, shape[:-2], g.shape[1:-1], **sliding):
        total += patches.T @ _matrix(g[piece])
    return out


@rounded_like(0)
def conv_input_grad(
    g: Buffer, w: Buffer, *, shape: Shape, groups: int, out: Buffer, **sliding: Shape
) -> Buffer:
    if groups > 1:
        return _into(out, _REFERENCE.conv_input_grad(g, w, shape=shape, groups=groups, **sliding))
    out = np.empty(shape, g.dtype) if out is None else out
    window, places = w.shape[:-2], g.shape[1:-1]
    weights = np.ascontiguousarray(w.reshape(math.prod(window), *w.shape[-2:]).swapaxes(1, 2))
    slices = [at for _, at in offsets(window, places, **sliding)]
    for images in _runs(
        len(g), 4 * math.prod(shape[1:])
    ):  # g, a share and the target stay in cache
        target, cotangent = out[images], _matrix(g[images])
        target[...] = 0
        for at, weight in zip(slices, weights):
            target[:, *at] += (cotangent @ weight).reshape(len(target), *places, shape[-1])
    return out


def _pool_blocks(window: Shape, strides: Shape, *arrays: Buffer) -> Any:
    """Cut along the first axis, if windows don't cross it."""
    return blocks(*arrays) if window[:1] == strides[:1] == (1,) else (arrays,)


def _pooling(combine: np.ufunc) -> Kernel:
    @rounded_like(0)
    def pool(x: Buffer, *, window: Shape, strides: Shape, out: Buffer) -> Buffer:
        out = np.empty(count_places(x.shape, window, strides), x.dtype) if out is None else out
        first, *others = (at for _, at in offsets(window, out.shape, strides))
        for source, y in _pool_blocks(window, strides, x, out):
            y[...] = source[first]
            for at in others:
                combine(y, source[at], out=y)
        return out

    return pool


@rounded_like(0)
def max_pool_grad(
    g: Buffer, x: Buffer, y: Buffer, *, window: Shape, strides: Shape, out: Buffer
) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    slices = [(*at, ...) for _, at in offsets(window, y.shape, strides)]
    bits = BITS[g.itemsize]
    for target, source, largest, cotangent in _pool_blocks(window, strides, out, x, y, g):
        target[...] = 0
        left = np.array(cotangent).view(bits)  # what no earlier offset has claimed
        for at in slices:
            share = np.asarray(left * (source[at] == largest))
            left ^= share
            target[at] += share.view(g.dtype)
    return out


KERNELS: dict[str, Kernel] = {
    "conv": conv,
    "conv_input_grad": conv_input_grad,
    "conv_weight_grad": conv_weight_grad,
    "max_pool": _pooling(np.maximum),
    "max_pool_grad": max_pool_grad,
    "sum_pool": _pooling(np.add),
}
