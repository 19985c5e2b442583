"""Fused kernels that standardize the columns or the rows of a matrix, and their gradients."""

import functools
from collections.abc import Iterable

import numpy as np

from refnn.backends.cpu.kernels.blocks import (
    BLOCK,
    LONG,
    Results,
    empty_like,
    map_blocks,
    unbuffered,
)
from refnn.backends.cpu.kernels.sums import column_dots, column_sums, row_sums
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.numerics import widen


@functools.lru_cache(maxsize=256)
def _joined(rows: int, columns: int) -> int:
    """Say how many rows to take as one, as NumPy is slow to broadcast along short ones."""
    most = 4 * LONG // max(1, columns) if rows * columns > BLOCK else 1
    return next((count for count in range(min(most, rows), 1, -1) if rows % count == 0), 1)


def _long_rows(*matrices: Buffer) -> tuple[int, list[Buffer]]:
    rows, columns = matrices[0].shape
    count = _joined(rows, columns)
    return count, [x.reshape(rows // count, count * columns) for x in matrices]


def _repeated(count: int, *rows: Buffer) -> Buffer:
    """Make a long row of each."""
    return np.array(rows)[:, None].repeat(count, 1).reshape(len(rows), -1)


def _folded(count: int, sums: Iterable[Buffer]) -> Buffer:
    """Add up the blocks' long rows, and the rows within that."""
    total = functools.reduce(np.add, sums)
    return column_sums(total.reshape(count, -1)) if count > 1 else total


@unbuffered
def center(x: Buffer, scale: Buffer, *, eps: float, out: Results) -> Results:
    """The start of a batch norm: the centered columns, their gains, means and variances."""
    centered, gain, mean, variance = out
    count, (long, centered) = _long_rows(x, centered)
    (means,) = _repeated(
        count, np.divide(_folded(count, map_blocks(column_sums, long)), len(x), mean)
    )

    def squares(source: Buffer, block: Buffer) -> Buffer:
        return column_dots(np.subtract(source, means, block), block)

    np.divide(_folded(count, map_blocks(squares, long, centered)), len(x), variance)
    np.divide(scale, np.sqrt(variance + eps), gain)
    return out


@rounded_like(0, None, None)
@unbuffered
def batch_norm(
    x: Buffer, scale: Buffer, offset: Buffer, *, eps: float, out: Results | None
) -> Results:
    y, mean, variance = out or empty_like(x, scale, scale)
    gain = center(x, scale, eps=eps, out=(y, *empty_like(scale), mean, variance))[1]
    count, long = _long_rows(y)
    gains, offsets = _repeated(count, gain, offset)
    map_blocks(lambda block: np.add(np.multiply(block, gains, block), offsets, block), *long)
    return y, mean, variance


@rounded_like(1, 2, 3)
@unbuffered
def batch_norm_grad(
    g: Buffer,
    x: Buffer,
    scale: Buffer,
    offset: Buffer,
    *results: Buffer,
    eps: float,
    out: Results | None,
) -> Results:
    _, mean, variance = results
    dx, d_scale, d_offset = out or empty_like(x, scale, offset)
    count, long = _long_rows(dx, g, x)
    (means,), inverse = _repeated(count, mean), 1 / np.sqrt(variance + eps)

    def sums(block: Buffer, cotangent: Buffer, source: Buffer) -> Results:
        return column_dots(np.subtract(source, means, block), cotangent), column_sums(cotangent)

    products, d_offset[...] = (_folded(count, parts) for parts in zip(*map_blocks(sums, *long)))
    np.multiply(products, inverse if len(x) else 0, d_scale)  # with no rows, the variance is NaN
    # dx = gain * (g - mean(g) - centered * mean(g * centered) / (variance + eps))
    slopes, shifts, gains = _repeated(
        count, d_scale * inverse / -len(x), d_offset / len(x), scale * inverse
    )

    def finish(block: Buffer, cotangent: Buffer) -> None:
        block *= slopes
        block += cotangent
        block -= shifts
        block *= gains

    map_blocks(finish, *long[:2])
    return dx, d_scale, d_offset


@rounded_like(0, None, None)
def layer_norm(
    x: Buffer, scale: Buffer, offset: Buffer, *, eps: float, out: Results | None
) -> Results:
    y, means, variances = out or (*empty_like(x), *np.empty((2, len(x)), x.dtype))

    def normalize(source: Buffer, block: Buffer, mean: Buffer, variance: Buffer) -> None:
        np.subtract(source, np.divide(row_sums(source), x.shape[1], mean)[:, None], block)
        _to_unit_squares(block, block, variance, eps)
        block *= scale
        block += offset

    map_blocks(normalize, x, y, means, variances)
    return y, means, variances


@rounded_like(0, None)
def rms_norm(x: Buffer, scale: Buffer, *, eps: float, out: Results | None) -> Results:
    y, squares = out or (*empty_like(x), np.empty(len(x), x.dtype))

    def normalize(source: Buffer, block: Buffer, square: Buffer) -> None:
        _to_unit_squares(source, block, square, eps)
        block *= scale

    map_blocks(normalize, x, y, squares)
    return y, squares


def _to_unit_squares(x: Buffer, out: Buffer, mean_square: Buffer, eps: float) -> None:
    np.divide(np.vecdot(x, x), x.shape[1], mean_square)
    np.multiply(x, (1 / np.sqrt(mean_square + eps))[:, None], out)


@rounded_like(1, 2, 3)
def layer_norm_grad(
    g: Buffer,
    x: Buffer,
    scale: Buffer,
    offset: Buffer,
    *results: Buffer,
    eps: float,
    out: Results | None,
) -> Results:
    _, means, variances = results
    dx, d_scale, d_offset = out or empty_like(x, scale, offset)
    d_scale[...] = _row_gradient(g, x, scale, dx, variances + eps, means)
    return dx, d_scale, column_sums(g, d_offset)


@rounded_like(1, 2)
def rms_norm_grad(
    g: Buffer, x: Buffer, scale: Buffer, *results: Buffer, eps: float, out: Results | None
) -> Results:
    dx, d_scale = out or empty_like(x, scale)
    d_scale[...] = _row_gradient(g, x, scale, dx, results[1] + eps)
    return dx, d_scale


def _row_gradient(
    g: Buffer, x: Buffer, scale: Buffer, dx: Buffer, v: Buffer, *means: Buffer
) -> Buffer:
    """Fill `dx`, and return the scale's gradient. Without `means`, no mean was subtracted."""
    weights = scale / x.shape[1]

    def backward(block: Buffer, source: Buffer, cotangent: Buffer, *columns: Buffer) -> Buffer:
        # With h = g * scale and c = x - mean: dx = (h - mean(h) - c * mean(h * c) / v) / sqrt(v)
        inverse, *mean = columns
        centered = source - mean[0][:, None] if mean else source
        d_scale = inverse.dot(np.multiply(cotangent, centered, block))
        slopes = (np.dot(block, weights) * inverse * inverse)[:, None]
        along = np.multiply(centered, slopes, centered if mean else None)
        np.subtract(np.multiply(cotangent, scale, block), along, block)
        if mean:
            block -= np.dot(cotangent, weights)[:, None]
        block *= inverse[:, None]
        return d_scale

    return sum(map_blocks(backward, dx, x, g, 1 / np.sqrt(v), *means))


def shrink_rows(x: Buffer) -> Results:
    wide = widen(x)
    if np.vdot(wide, wide) < 2.0**64:  # as it nearly always is
        return x, np.ones(len(x), wide.dtype)
    peaks = np.fmin(np.abs(wide).max(1), 1 / np.finfo(wide.dtype).tiny)
    factors = np.ldexp(wide.dtype.type(1), np.minimum(33 - np.frexp(peaks)[1], 0))
    return shrink_rows_grad(x, x, x, factors), factors


def shrink_rows_grad(g: Buffer, x: Buffer, y: Buffer, factors: Buffer) -> Buffer:
    return g if factors.min(initial=1) == 1 else (g * factors[:, None]).astype(g.dtype, copy=False)


# These take no `out`, since they mostly return their argument.
PASSING: dict[str, Kernel] = {f.__name__: f for f in (shrink_rows, shrink_rows_grad)}

KERNELS: dict[str, Kernel] = {
    f.__name__: f
    for f in (batch_norm, batch_norm_grad, layer_norm, layer_norm_grad, rms_norm, rms_norm_grad)
}
