"""Convolution as one matrix product for each few images."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refnn.backends.cpu.kernels.blocks import BLOCK, as_matrix, blocks
from refnn.backends.cpu.kernels.sums import column_sums
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.interface import Buffer, Kernel, Shape
from refnn.backends.reference.windows import Slices, count_places, offsets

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
    by_column = x.shape[-1] * math.prod(window[-1:]) < min(16, math.prod(places[-1:]))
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
    return as_matrix(np.ascontiguousarray(x))


def _depthwise(kernel_shape: Shape, groups: int) -> bool:
    """Say whether each channel is convolved alone, which leaves BLAS nothing to do."""
    return groups > 1 and kernel_shape[-2:] == (1, groups)


def _taps(w: Buffer, places: Shape, **sliding: Shape) -> list[tuple[Slices, Buffer]]:
    """Pair each offset's slice with its depthwise weights, repeated to fill a row of the image."""
    rows = w.repeat(math.prod(places[-1:]), -2).reshape(*w.shape[:-2], *places[-1:], w.shape[-1])
    return [(at, rows[offset]) for offset, at in offsets(w.shape[:-2], places, **sliding)]


def _by_group(groups: int, *arrays: Buffer) -> Iterable[tuple[Buffer, ...]]:
    """Cut arrays along their channels."""
    return (arrays,) if groups == 1 else zip(*[np.split(x, groups, -1) for x in arrays])


@rounded_like(0)
def conv(x: Buffer, w: Buffer, *, groups: int, out: Buffer, **sliding: Shape) -> Buffer:
    window = w.shape[:-2]
    places = count_places(x.shape[1:-1], window, **sliding)
    out = np.empty((len(x), *places, w.shape[-1]), x.dtype) if out is None else out
    if _depthwise(w.shape, groups):
        taps = _taps(w, places, **sliding)
        for y, images in blocks(out, x):
            y[...] = 0
            for at, tap in taps:
                y += images[:, *at] * tap
        return out
    for images, weights, y in _by_group(groups, x, _matrix(w), out):
        for piece, patches in _patches(images, window, places, **sliding):
            np.matmul(patches, weights, as_matrix(y[piece]))
    return out


@rounded_like(0)
def conv_weight_grad(
    x: Buffer, g: Buffer, *, shape: Shape, groups: int, out: Buffer, **sliding: Shape
) -> Buffer:
    out = np.empty(shape, x.dtype) if out is None else out
    out[...] = 0
    window, places = shape[:-2], g.shape[1:-1]
    if _depthwise(shape, groups):
        for cotangent, images in blocks(g, x):
            for offset, at in offsets(window, places, **sliding):
                out[offset] += column_sums(_matrix(images[:, *at] * cotangent))
        return out
    for images, cotangent, total in _by_group(groups, x, g, _matrix(out)):
        for piece, patches in _patches(images, window, places, **sliding):
            total += patches.T @ _matrix(cotangent[piece])
    return out


@rounded_like(0)
def conv_input_grad(
    g: Buffer, w: Buffer, *, shape: Shape, groups: int, out: Buffer, **sliding: Shape
) -> Buffer:
    out = np.empty(shape, g.dtype) if out is None else out
    window, places = w.shape[:-2], g.shape[1:-1]
    if _depthwise(w.shape, groups):
        taps = _taps(w, places, **sliding)
        for target, cotangent in blocks(out, g):
            target[...] = 0
            for at, tap in taps:
                target[:, *at] += cotangent * tap
        return out
    slices = [at for _, at in offsets(window, places, **sliding)]
    for dx, dy, weights in _by_group(groups, out, g, w.reshape(len(slices), *w.shape[-2:])):
        weights = np.ascontiguousarray(weights.swapaxes(1, 2))
        # The cotangent, a share of it and the target stay in cache.
        for images in _runs(len(g), 4 * math.prod(dx.shape[1:])):
            target, cotangent = dx[images], _matrix(dy[images])
            target[...] = 0
            for at, weight in zip(slices, weights):
                target[:, *at] += (cotangent @ weight).reshape(len(target), *places, dx.shape[-1])
    return out


KERNELS: dict[str, Kernel] = {
    kernel.__name__: kernel for kernel in (conv, conv_input_grad, conv_weight_grad)
}
