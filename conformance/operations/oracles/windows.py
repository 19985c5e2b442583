"""Convolution and pooling, by listing which elements meet in each window."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from refnn.conformance.operations.makers import Data
from refnn.conformance.operations.oracles.elementwise import Oracle, larger
from refnn.core.dtypes import Shape


def _places(sizes: Shape, window: Shape, strides: Shape, dilation: Shape) -> Shape:
    axes = zip(sizes, window, strides, dilation, strict=True)
    return tuple(len(range(0, size - (w - 1) * d, stride)) for size, w, stride, d in axes)


def _visits(
    sizes: Shape, window: Shape, strides: Shape, dilation: Shape
) -> Iterator[tuple[Shape, Shape, Shape]]:
    """Yield the place of each window, each offset within it, and the element that lies there."""
    for place in np.ndindex(_places(sizes, window, strides, dilation)):
        for offset in np.ndindex(window):
            axes = zip(place, strides, offset, dilation, strict=True)
            yield place, offset, tuple(p * stride + o * d for p, stride, o, d in axes)


def _terms(x: Shape, w: Shape, groups: int, **sliding: Shape) -> Iterator[tuple[Shape, ...]]:
    """For each product in a convolution, yield its index in x, in w and in y."""
    for place, offset, element in _visits(x[1:-1], w[:-2], **sliding):
        for n, i, o in np.ndindex(x[0], *w[-2:]):
            group = o * groups // w[-1]
            yield (n, *element, group * w[-2] + i), (*offset, i, o), (n, *place, o)


def _conv(x: Data, w: Data, groups: int, **sliding: Shape) -> Data:
    y = np.zeros((len(x), *_places(x.shape[1:-1], w.shape[:-2], **sliding), w.shape[-1]), object)
    for in_x, in_w, in_y in _terms(x.shape, w.shape, groups, **sliding):
        y[in_y] += x[in_x] * w[in_w]
    return y


def _conv_input_grad(g: Data, w: Data, shape: Shape, **params: Any) -> Data:
    x = np.zeros(shape, object)
    for in_x, in_w, in_y in _terms(shape, w.shape, **params):
        x[in_x] += g[in_y] * w[in_w]
    return x


def _conv_weight_grad(x: Data, g: Data, shape: Shape, **params: Any) -> Data:
    w = np.zeros(shape, object)
    for in_x, in_w, in_y in _terms(x.shape, shape, **params):
        w[in_w] += x[in_x] * g[in_y]
    return w


def _windows(shape: Shape, window: Shape, strides: Shape) -> dict[Shape, list[Shape]]:
    """Map the place of each pooling window to its elements, in row-major order."""
    found: dict[Shape, list[Shape]] = {}
    for place, _, element in _visits(shape, window, strides, (1,) * len(shape)):
        found.setdefault(place, []).append(element)
    return found


def _pool(combine: Oracle) -> Oracle:
    def oracle(x: Data, window: Shape, strides: Shape) -> Data:
        y = np.empty(_places(x.shape, window, strides, (1,) * x.ndim), object)
        for place, elements in _windows(x.shape, window, strides).items():
            y[place] = combine([x[i] for i in elements])
        return y

    return oracle


def _sum_pool_grad(g: Data, shape: Shape, **sliding: Shape) -> Data:
    x = np.zeros(shape, object)
    for place, elements in _windows(shape, **sliding).items():
        for i in elements:
            x[i] += g[place]
    return x


def _max_pool_grad(g: Data, x: Data, y: Data, **sliding: Shape) -> Data:
    result = np.zeros(x.shape, object)
    for place, elements in _windows(x.shape, **sliding).items():
        if winners := [i for i in elements if x[i] == y[place]]:
            result[winners[0]] += g[place]
    return result


WINDOWS: dict[str, Oracle] = {
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "max_pool": _pool(functools.partial(functools.reduce, larger)),
    "max_pool_grad": _max_pool_grad,
    "sum_pool": _pool(sum),
    "sum_pool_grad": _sum_pool_grad,
}
