"""Convolution, as im2col and col2im around cuBLAS, and pooling."""

import functools
import math
from typing import NamedTuple

import numpy as np

from refnn.backends.cupy.codegen import PACK, Planner, contiguous, reshape
from refnn.backends.cupy.kernels.products import product
from refnn.backends.cupy.plan import Grid, Plan
from refnn.backends.cupy.tensors import DType, Shape, Tensor, ceil_div, wide
from refnn.backends.reference.windows import count_places


class _Sliding(NamedTuple):
    """A window's path over every axis but the channels, as windows.cu takes it."""

    sizes: Shape
    window: Shape
    strides: Shape
    dilation: Shape
    channels: int

    @property
    def places(self) -> Shape:
        return count_places(*self[:4])

    def launch(self, plan: Plan, kernel: str, over: Shape, *args: object, **chosen: object) -> None:
        """Launch a thread for each pack of channels of an array [*over, channels]."""
        grid = Grid.of(math.prod(over) * ceil_div(self.channels, PACK))
        fields = *self.sizes, *self.places, *self.window, *self.strides, *self.dilation
        plan.launch(kernel, grid, (*fields, self.channels), *args, AXES=len(over), **chosen)


def _pooling(shape: Shape, window: Shape, strides: Shape) -> _Sliding:
    """The last axes, along which nothing slides, are the channels."""
    if not shape:
        shape = window = strides = (1,)
    n = 1 + max((a for a in range(len(shape)) if window[a] * strides[a] > 1), default=0)
    return _Sliding(shape[:n], window[:n], strides[:n], (1,) * n, math.prod(shape[n:]))


def _pool(op: str, plan: Plan, x: Tensor, *, window: Shape, strides: Shape) -> Tensor:
    sliding = _pooling(x.shape, window, strides)
    y = plan.empty(count_places(x.shape, window, strides), x.dtype)
    sliding.launch(plan, "pool", sliding.places, contiguous(plan, x), y, Op=op)
    return y


def _fold(
    plan: Plan,
    sliding: _Sliding,
    g: Tensor,
    winners: Tensor | None,
    shape: Shape,
    dtype: DType,
    offsets: int = 1,
) -> Tensor:
    x = plan.empty(shape, dtype)
    sliding.launch(plan, "fold", sliding.sizes, contiguous(plan, g), winners, x, offsets)
    return x


def sum_pool_grad(plan: Plan, g: Tensor, *, shape: Shape, window: Shape, strides: Shape) -> Tensor:
    return _fold(plan, _pooling(shape, window, strides), g, None, shape, g.dtype)


def max_pool_grad(plan: Plan, g: Tensor, x: Tensor, y: Tensor, **path: Shape) -> Tensor:
    sliding, winners = _pooling(x.shape, **path), plan.empty(y.shape, np.dtype(np.int32))
    pooled = contiguous(plan, x), contiguous(plan, y)
    sliding.launch(plan, "find_winners", sliding.places, *pooled, winners)
    return _fold(plan, sliding, g, winners, x.shape, g.dtype)


def _im2col(
    plan: Plan, x: Tensor, window: Shape, groups: int, strides: Shape, dilation: Shape
) -> Tensor:
    """Return [groups, windows, elements of a window]: a view with overlaps, copied if need be."""
    (batch, *sizes, channels), (outer, *steps, inner) = x.shape, x.strides
    places, width = count_places(tuple(sizes), window, strides, dilation), channels // groups
    between, within = ([a * b for a, b in zip(steps, each)] for each in (strides, dilation))
    view = x.strided(
        (groups, batch, *places, *window, width), (width * inner, outer, *between, *within, inner)
    )
    return reshape(plan, view, (groups, batch * math.prod(places), math.prod(window) * width))


def _by_group(plan: Plan, x: Tensor, groups: int) -> Tensor:
    """[..., groups * C] -> [groups, M, C]"""
    shape = math.prod(x.shape[:-1]), groups, x.shape[-1] // groups
    return reshape(plan, x, shape).transpose((1, 0, 2))


def conv(plan: Plan, x: Tensor, w: Tensor, *, groups: int, **path: Shape) -> Tensor:
    columns = _im2col(plan, x, w.shape[:-2], groups, **path)
    y = product(plan, columns, _by_group(plan, w, groups), x.dtype, groups=True)
    places = count_places(x.shape[1:-1], w.shape[:-2], **path)
    return reshape(plan, y, (x.shape[0], *places, w.shape[-1]))


def conv_weight_grad(
    plan: Plan, x: Tensor, g: Tensor, *, shape: Shape, groups: int, **path: Shape
) -> Tensor:
    columns = _im2col(plan, x, shape[:-2], groups, **path)
    w = product(plan, columns.mT, _by_group(plan, g, groups), x.dtype, groups=True)
    return reshape(plan, w, shape)


def conv_input_grad(
    plan: Plan, g: Tensor, w: Tensor, *, shape: Shape, groups: int, strides: Shape, dilation: Shape
) -> Tensor:
    # The columns stay wide, so that col2im's sum of them is rounded only once.
    factors = _by_group(plan, g, groups), _by_group(plan, w, groups).mT
    columns, window = product(plan, *factors, wide(g.dtype), groups=True), w.shape[:-2]
    # Nothing slides along the batch, nor along the groups, which are one more axis.
    sizes = (*shape[:-1], groups) if groups > 1 else shape[:-1]
    window, strides, dilation = ((1, *x, 1)[: len(sizes)] for x in (window, strides, dilation))
    sliding = _Sliding(sizes, window, strides, dilation, w.shape[-2])
    return _fold(plan, sliding, columns, None, shape, g.dtype, math.prod(window))


PRIMITIVES: dict[str, Planner] = {
    "conv": conv,
    "conv_input_grad": conv_input_grad,
    "conv_weight_grad": conv_weight_grad,
    "max_pool": functools.partial(_pool, "Max"),
    "max_pool_grad": max_pool_grad,
    "sum_pool": functools.partial(_pool, "Sum"),
    "sum_pool_grad": sum_pool_grad,
}
