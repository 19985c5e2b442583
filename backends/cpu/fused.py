"""Fused kernels: a whole composite in a few passes, each over a block that stays in cache."""

import functools
from typing import Any

import numpy as np

from refnn.backends.cpu.blocks import (
    BITS,
    BLOCK,
    blocks,
    column_sums,
    rounded_like,
    row_sums,
    tiled,
)
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.kernels import check_range

Results = tuple[Buffer, ...]

_ZEROS = np.zeros(BLOCK * 8, np.uint8)


def _like(*arrays: Buffer) -> Results:
    return tuple([np.empty(x.shape, x.dtype) for x in arrays])


def _flat_blocks(*arrays: Buffer) -> Any:
    return (arrays,) if arrays[0].size <= BLOCK else blocks(*[x.reshape(-1) for x in arrays])


@functools.lru_cache(maxsize=64)
def _scalars(dtype: np.dtype[Any], *values: float) -> Results:
    """A ufunc takes a 0-d array in half the time that it takes a Python number."""
    return tuple(np.asarray(value, dtype) for value in values)


def relu(x: Buffer, *, out: Buffer = None) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    for source, target in _flat_blocks(x, out):
        # `maximum` is four times slower against a scalar.
        np.maximum(source, np.ndarray(source.shape, x.dtype, _ZEROS), out=target)
    return out


def relu_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer = None) -> Buffer:
    out = np.empty(g.shape, g.dtype) if out is None else out
    bits = BITS[g.itemsize]
    np.multiply(g.view(bits), y != 0, out.view(bits))
    return out


@rounded_like(0, None)
def softmax_cross_entropy(logits: Buffer, labels: Buffer, *, out: Results | None) -> Results:
    check_range(labels, logits.shape[1])
    losses, probabilities = out or (np.empty(len(labels), logits.dtype), *_like(logits))
    for z, label, loss, p in blocks(logits, labels, losses, probabilities):
        rows = np.arange(len(z))
        np.subtract(z, z[rows, z.argmax(1)][:, None], p)  # `argmax` is faster than `max` by rows
        picked = p[rows, label]
        total = row_sums(np.exp(p, p))
        p /= total[:, None]
        np.subtract(np.log(total), picked, loss)
    return losses, probabilities


@rounded_like(1)
def softmax_cross_entropy_grad(
    g: Buffer, logits: Buffer, labels: Buffer, losses: Buffer, probabilities: Buffer, *, out: Buffer
) -> Buffer:
    out = np.multiply(probabilities, g[:, None], out)
    out[np.arange(len(g)), labels] -= g
    return out


@rounded_like(0, None, None)
def batch_norm(x: Buffer, scale: Buffer, offset: Buffer, *, eps: float, out: Any) -> Results:
    y, mean, variance = out or _like(x, scale, scale)
    np.divide(column_sums(x), len(x), mean)
    means, squares = tiled(mean, x), np.zeros_like(mean)
    for source, centered in blocks(x, y):
        np.subtract(source, means[: len(source)], centered)
        squares += column_sums(np.square(centered))
    np.divide(squares, len(x), variance)
    gains, offsets = tiled(scale / np.sqrt(variance + eps), x), tiled(offset, x)
    for (centered,) in blocks(y):
        centered *= gains[: len(centered)]
        centered += offsets[: len(centered)]
    return y, mean, variance


@rounded_like(1, 2, 3)
def batch_norm_grad(
    g: Buffer, x: Buffer, scale: Buffer, offset: Buffer, *results: Buffer, eps: float, out: Any
) -> Results:
    _, mean, variance = results
    dx, d_scale, d_offset = out or _like(x, scale, offset)
    column_sums(g, d_offset)
    means, products = tiled(mean, x), np.zeros_like(mean)
    for source, cotangent, centered in blocks(x, g, dx):
        np.subtract(source, means[: len(source)], centered)
        products += column_sums(centered * cotangent)
    inverse = 1 / np.sqrt(variance + eps)
    np.multiply(products, inverse, d_scale)
    # dx = gain * (g - mean(g) - centered * mean(g * centered) / (variance + eps))
    slopes = tiled(-d_scale * inverse / len(x), x)
    shifts, gains = tiled(d_offset / len(x), x), tiled(scale * inverse, x)
    for block, cotangent in blocks(dx, g):
        block *= slopes[: len(block)]
        block += cotangent
        block -= shifts[: len(block)]
        block *= gains[: len(block)]
    return dx, d_scale, d_offset


@rounded_like(0, 0, 0)
def adam_update(
    *args: Buffer, b1: float, b2: float, eps: float, eps_root: float, out: Results | None
) -> Results:
    *operands, mu_correction, nu_correction = args
    results = out or _like(*operands)
    keep1, take1, keep2, take2 = _scalars(args[0].dtype, b1, 1 - b1, b2, 1 - b2)
    # Both corrections are moved onto scalars, which saves two passes.
    root = nu_correction[()] ** 0.5
    floor, gain = np.asarray(eps * root), np.asarray(root / mu_correction[()])
    for g, mu, nu, direction, new_mu, new_nu in _flat_blocks(*operands, *results):
        np.multiply(mu, keep1, new_mu)
        new_mu += np.multiply(g, take1, direction)
        np.multiply(nu, keep2, new_nu)
        new_nu += np.multiply(np.square(g, direction), take2, direction)
        np.sqrt(new_nu + eps_root * nu_correction if eps_root else new_nu, direction)
        direction += floor
        np.divide(new_mu, direction, direction)
        direction *= gain
    return results


KERNELS: dict[str, Kernel] = {
    kernel.__name__: kernel
    for kernel in (
        adam_update,
        batch_norm,
        batch_norm_grad,
        relu,
        relu_grad,
        softmax_cross_entropy,
        softmax_cross_entropy_grad,
    )
}
