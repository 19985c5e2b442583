"""Convolution as one matrix product for each piece of a batch, which threads share out.

The compiler may fold zero padding into these kernels. They then take `padding`, a (before, after)
for each spatial axis, and pad a few images at a time, in cache.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from refnn.backends.cpu.kernels.blocks import SHARES, Results, as_matrix, copy_runs
from refnn.backends.cpu.kernels.im2col import Reader, Windows, pieces
from refnn.backends.cpu.kernels.matmul import shared_matmul
from refnn.backends.cpu.kernels.sums import column_sums
from refnn.backends.cpu.kernels.threads import parallel_map
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.interface import Buffer, Kernel, Shape
from refnn.backends.reference import KERNELS as REFERENCE
from refnn.backends.reference.windows import Slices, count_places

Padding: TypeAlias = tuple[tuple[int, int], ...]
# Some elements of the input, the taps that reach them, last first, and those taps' windows on `g`.
Phase: TypeAlias = tuple[Slices, Slices, Windows | None]


def _by_group(x: Buffer, groups: int) -> Buffer:
    """View [..., C] as [groups, rows, C / groups], if its rows are evenly spaced."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _product(patches: Buffer, w: Buffer, out: Buffer) -> None:
    shared_matmul(patches, _by_group(w, len(patches)), _by_group(out, len(patches)))


def _strip_product(strips: Buffer, w: Buffer, out: Buffer) -> None:
    shared_matmul(strips, as_matrix(w), out)


def _depthwise_product(windows: Buffer, w: Buffer, out: Buffer) -> None:
    """`einsum` multiplies and adds in one pass, best along whole rows of the image."""
    w, rank = w[..., 0, :], w.ndim - 2
    if windows.strides[rank] == out.strides[rank]:
        w, out = np.tile(w, out.shape[-2]), out.reshape(*out.shape[:-2], -1)
        windows = np.moveaxis(windows, rank, -2).reshape(*out.shape[:-1], *w.shape)
    axes = list(range(windows.ndim))
    np.einsum(windows, axes, w, axes[-w.ndim :], [*axes[: -w.ndim], axes[-1]], out=out)


def _depthwise_gradient(windows: Buffer, g: Buffer, out: Buffer) -> None:
    axes, places = list(range(g.ndim)), (slice(None),) * (g.ndim - 1)
    sums = np.empty((*out.shape[:-2], *g.shape[-2:]), g.dtype)  # for each column of the image
    for offset in np.ndindex(out.shape[:-2]):
        np.einsum(windows[*places, *offset], axes, g, axes, axes[-2:], out=sums[offset])
    column_sums(np.moveaxis(sums, -2, 0).reshape(g.shape[-2], -1), out.reshape(-1))


def _correlate(
    x: Buffer, windows: Windows, w: Buffer = None, out: Buffer = None, dy: Buffer = None
) -> Buffer:
    """Read the windows of `x` once, for either job or both.

    Given `w`, fill `out`, which may have gaps, with the convolution by it. Given `dy`, a
    cotangent of that convolution, return the gradient for its kernel.
    """
    x, w = np.ascontiguousarray(x), None if w is None else np.ascontiguousarray(w)

    def convolve(at: Slices, reader: Reader) -> Buffer:
        product: Kernel
        if windows.is_depthwise:
            read, product = reader.windows(x[at[0]]), _depthwise_product
        elif reader.suits_strips and dy is None:
            read, product = reader.strips(x[at[0]]), _strip_product
        else:
            read, product = reader.patches(x[at[0]]), _product
        if w is not None and (target := out[at]).flags.c_contiguous:
            product(read, w, target)
        elif w is not None:
            product(read, w, result := np.empty(target.shape, x.dtype))
            copy_runs(target, result)
        if dy is None:
            return None
        cotangent, gradient = np.ascontiguousarray(dy[at]), np.empty(windows.kernel, x.dtype)
        if windows.is_depthwise:
            _depthwise_gradient(read, cotangent, gradient)
        else:
            _product(read.mT, cotangent, gradient)
        return gradient

    if not (work := pieces(x.shape, x.dtype, windows)):
        if w is not None:
            out[...] = 0
        return np.zeros(windows.kernel, x.dtype)
    # Each share has its own sum for the gradient, and together they shouldn't outgrow the images.
    count = min(len(work), max(SHARES, x.size // math.prod(windows.kernel) // SHARES))
    shares = [itertools.starmap(convolve, work[i::count]) for i in range(count)]
    return _total(parallel_map(_total, shares))


def _total(gradients: Iterable[Buffer]) -> Buffer:
    return functools.reduce(lambda a, b: None if a is None else np.add(a, b, a), gradients)


@functools.lru_cache(maxsize=256)
def _windows(
    shape: Shape, kernel: Shape, groups: int, strides: Shape, dilation: Shape, padding: Padding = ()
) -> Windows:
    padding = padding or ((0, 0),) * len(strides)
    sizes = tuple(size + before + after for size, (before, after) in zip(shape[1:-1], padding))
    places = count_places(sizes, kernel[:-2], strides, dilation)
    return Windows(kernel, groups, tuple(-n for n, _ in padding), places, strides, dilation)


@rounded_like(0)
def conv(x: Buffer, w: Buffer, *, out: Buffer, **options: object) -> Buffer:
    windows = _windows(x.shape, w.shape, **options)
    out = np.empty((len(x), *windows.places, w.shape[-1]), x.dtype) if out is None else out
    _correlate(x, windows, w, out)
    return out


@rounded_like(0)
def conv_weight_grad(
    x: Buffer, g: Buffer, *, shape: Shape, out: Buffer, **options: object
) -> Buffer:
    total = _correlate(x, _windows(x.shape, shape, **options), dy=g)
    if out is None:
        return total
    out[...] = total
    return out


def _transposed(w: Buffer, groups: int) -> Buffer:
    """Exchange each group's inputs and outputs."""
    *window, inputs, outputs = w.shape
    w = w.reshape(*window, inputs, groups, outputs // groups).swapaxes(-1, -3)
    return w.reshape(*window, outputs // groups, groups * inputs)


@functools.lru_cache(maxsize=256)
def _phases(sizes: Shape, windows: Windows) -> list[Phase]:
    """The input's elements a stride apart are a phase, whose gradient is a convolution of `g`."""
    (*window, inputs, outputs), groups, origin, _, strides, dilation = windows
    spacing = tuple(d // math.gcd(s, d) for s, d in zip(strides, dilation))
    phases: list[Phase] = []
    for phase in np.ndindex(*map(min, strides, sizes)):
        elements = np.s_[:, *(slice(p, None, s) for p, s in zip(phase, strides))]
        axes = [(p - o, *rest) for p, o, *rest in zip(phase, origin, strides, dilation, window)]
        taps = [[k for k in range(n)[::-1] if (i - k * d) % s == 0] for i, s, d, n in axes]
        if not all(taps):
            phases.append((elements, (), None))
            continue
        chosen = tuple(
            slice(ks[0], None, -s // math.gcd(s, d)) for ks, (_, s, d, _) in zip(taps, axes)
        )
        reads = Windows(
            kernel=(*map(len, taps), outputs // groups, groups * inputs),
            groups=groups,
            origin=tuple((i - ks[0] * d) // s for ks, (i, s, d, _) in zip(taps, axes)),
            places=tuple(len(range(*bounds)) for bounds in zip(phase, sizes, strides)),
            strides=(1,) * len(strides),
            dilation=spacing,
        )
        phases.append((elements, chosen, reads))
    return phases


def _backward(g: Buffer, w: Buffer, windows: Windows, dx: Buffer, x: Buffer = None) -> Buffer:
    """Fill `dx`. Given `x`, return the kernel's gradient, which needs the same windows of `g`."""
    w = _transposed(w, windows.groups)
    dw = None if x is None else np.zeros(w.shape, w.dtype)
    for elements, taps, reads in _phases(dx.shape[1:-1], windows):
        if reads is None:
            dx[elements] = 0
        elif dw is None:
            _correlate(g, reads, w[taps], dx[elements])
        else:
            dw[taps] = _correlate(g, reads, w[taps], dx[elements], x[elements])
    return None if dw is None else _transposed(dw, windows.groups)


def _is_finite(x: Buffer) -> bool:
    """Err towards no, where the squares overflow. This is the fastest pass that NumPy has."""
    return math.isfinite(np.vdot(x, x))


@rounded_like(0)
def conv_input_grad(
    g: Buffer, w: Buffer, *, shape: Shape, out: Buffer, padding: Padding = (), **options: object
) -> Buffer:
    """`shape` includes the padding, and the result doesn't."""
    kept = [slice(a, n - b) for n, (a, b) in zip(shape[1:-1], padding or [(0, 0)] * len(shape))]
    if out is None:
        out = np.empty((len(g), *(r.stop - r.start for r in kept), shape[-1]), g.dtype)
    if np.isfinite(w).all():
        _backward(g, w, _windows(out.shape, w.shape, padding=padding, **options), out)
    else:  # the zeros around `g` would make NaN of it
        out[...] = REFERENCE["conv_input_grad"](g, w, shape=shape, **options)[:, *kept]
    return out


def conv_grads(
    g: Buffer, w: Buffer, x: Buffer, *, shape: Shape, out: Results, **options: object
) -> Results:
    """Both gradients, for the compiler."""
    dx, dw = out
    dw[...] = _backward(g, w, _windows(x.shape, w.shape, **options), dx, x)
    if not all(map(_is_finite, (g, w, dw))):  # then it matters which factors the zeros surround
        conv_input_grad(g, w, shape=shape, out=dx, **options)
        conv_weight_grad(x, g, shape=w.shape, out=dw, **options)
    return out


KERNELS: dict[str, Kernel] = {
    kernel.__name__: kernel for kernel in (conv, conv_input_grad, conv_weight_grad)
}
