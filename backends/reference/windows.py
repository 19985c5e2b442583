"""Convolution and pooling, one offset within the window at a time.

For a fixed offset, the elements that all windows have there form a strided slice of the array.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from refnn.backends.interface import Buffer, Shape

Slices = tuple[slice, ...]


def offsets(
    window: Shape, places: Shape, strides: Shape, dilation: Shape | None = None
) -> Iterator[tuple[Shape, Slices]]:
    """Yield each offset in row-major order, and the slice that holds it for every window."""
    for offset in itertools.product(*map(range, window)):
        starts = [o * d for o, d in zip(offset, dilation or (1,) * len(window))]
        yield offset, tuple(slice(a, a + n * s, s) for a, n, s in zip(starts, places, strides))


def count_places(
    sizes: Shape, window: Shape, strides: Shape, dilation: Shape | None = None
) -> Shape:
    steps = zip(sizes, window, strides, dilation or (1,) * len(window))
    return tuple((size - (w - 1) * d - 1) // stride + 1 for size, w, stride, d in steps)


def _by_group(x: Buffer, groups: int) -> Buffer:
    """[..., groups * C] -> [groups, M, C]"""
    return x.reshape(math.prod(x.shape[:-1]), groups, x.shape[-1] // groups).transpose(1, 0, 2)


def _merged(x: Buffer, shape: Shape) -> Buffer:
    return x.transpose(1, 0, 2).reshape(shape)


class WindowKernels:
    """Each public method is a primitive, on arguments that are already widened."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def conv(self, x: Buffer, w: Buffer, *, groups: int, **sliding: Shape) -> Buffer:
        places = count_places(x.shape[1:-1], w.shape[:-2], **sliding)
        y = self._xp.zeros((len(x), *places, w.shape[-1]), x.dtype)
        for offset, at in offsets(w.shape[:-2], places, **sliding):
            y += _merged(_by_group(x[:, *at], groups) @ _by_group(w[offset], groups), y.shape)
        return y

    def conv_input_grad(
        self, g: Buffer, w: Buffer, *, shape: Shape, groups: int, **sliding: Shape
    ) -> Buffer:
        x = self._xp.zeros(shape, g.dtype)
        for offset, at in offsets(w.shape[:-2], g.shape[1:-1], **sliding):
            product = _by_group(g, groups) @ _by_group(w[offset], groups).swapaxes(1, 2)
            x[:, *at] += _merged(product, (*g.shape[:-1], shape[-1]))
        return x

    def conv_weight_grad(
        self, x: Buffer, g: Buffer, *, shape: Shape, groups: int, **sliding: Shape
    ) -> Buffer:
        w = self._xp.zeros(shape, g.dtype)
        for offset, at in offsets(shape[:-2], g.shape[1:-1], **sliding):
            product = _by_group(x[:, *at], groups).swapaxes(1, 2) @ _by_group(g, groups)
            w[offset] = _merged(product, shape[-2:])
        return w

    def sum_pool(self, x: Buffer, *, window: Shape, strides: Shape) -> Buffer:
        return self._pool(self._xp.add, x, window, strides)

    def max_pool(self, x: Buffer, *, window: Shape, strides: Shape) -> Buffer:
        return self._pool(self._xp.maximum, x, window, strides)

    def sum_pool_grad(self, g: Buffer, *, shape: Shape, window: Shape, strides: Shape) -> Buffer:
        x = self._xp.zeros(shape, g.dtype)
        for _, at in offsets(window, g.shape, strides):
            x[at] += g
        return x

    def max_pool_grad(
        self, g: Buffer, x: Buffer, y: Buffer, *, window: Shape, strides: Shape
    ) -> Buffer:
        result, taken = self._xp.zeros(x.shape, g.dtype), self._xp.zeros(y.shape, bool)
        for _, at in offsets(window, y.shape, strides):
            wins = (x[at] == y) & ~taken
            result[at] += self._xp.where(wins, g, 0)
            taken |= wins
        return result

    def _pool(self, combine: Any, x: Buffer, window: Shape, strides: Shape) -> Buffer:
        slices = offsets(window, count_places(x.shape, window, strides), strides)
        return functools.reduce(combine, (x[at] for _, at in slices)).copy()
