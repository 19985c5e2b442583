"""Fused kernels that treat each element alone, in blocks that stay in cache."""

import math

import numpy as np

from refnn.backends.cpu.kernels.blocks import (
    BITS,
    BLOCK,
    TILE,
    Results,
    empty_like,
    flat_blocks,
    scalars,
    zeros,
)
from refnn.backends.cpu.kernels.threefry import encrypt
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.numerics import widen

# gelu(x) is x / (1 + exp(-u)), where u = x * (_LINEAR + _CUBIC * x * x).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def relu(x: Buffer, *, out: Buffer = None) -> Buffer:
    if x.size <= TILE:
        return np.maximum(x, zeros(x.shape, x.dtype), out=out)
    out = np.empty(x.shape, x.dtype) if out is None else out
    for source, target in flat_blocks(x, out):
        np.maximum(source, zeros(source.shape, x.dtype), out=target)
    return out


def relu_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer = None) -> Buffer:
    out = np.empty(g.shape, g.dtype) if out is None else out
    bits = BITS[g.itemsize]
    np.multiply(g.view(bits), y.astype(bool), out.view(bits))
    return out


@rounded_like(0)
def gelu(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    cubic, linear, one = scalars(x.dtype, -_CUBIC, -_LINEAR, 1)
    for source, y in flat_blocks(x, out):
        np.square(source, y)
        y *= cubic
        y += linear
        y *= source
        np.divide(source, np.add(np.exp(y, y), one, y), y)
    return out


def gelu_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer = None) -> Buffer:
    # A 16-bit result is too coarse to take a gradient from.
    return _gelu_grad(g, x, y if y.itemsize > 2 else gelu(widen(x)), out=out)


@rounded_like(1)
def _gelu_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    cubic, linear, one = scalars(x.dtype, 3 * _CUBIC, _LINEAR, 1)
    for cotangent, source, result, dx in flat_blocks(g, x, y, out):
        # With s = sigmoid(u) = y / x, the derivative is s + y * u' * (1 - s).
        s = np.divide(result, source, *empty_like(source))
        if not np.square(source, dx).min(initial=1) > 0:
            s[dx == 0] = 0.5
        dx *= cubic
        dx += linear
        dx *= result
        dx *= one - s
        dx += s
        dx *= cotangent
    return out


def dropout(x: Buffer, key: Buffer, *, rate: float, out: Results | None = None) -> Results:
    y, kept = out or (*empty_like(x), np.empty(x.shape, bool))
    limit = math.ceil(float(np.float32(1 - rate)) * 2**23)
    flat = kept.reshape(-1)
    for start in range(0, len(flat), BLOCK):
        a, b = encrypt(
            key[0], key[1], np.arange(start, min(start + BLOCK, len(flat)), dtype=np.uint32)
        )
        a ^= b
        a >>= 9
        np.less(a, limit, flat[start : start + BLOCK])
    return dropout_grad(x, kept, rate=rate, out=y), kept


@rounded_like(0)
def dropout_grad(g: Buffer, *others: Buffer, rate: float, out: Buffer) -> Buffer:
    out = np.empty(g.shape, g.dtype) if out is None else out
    bits = out.view(BITS[g.itemsize])
    np.divide(g, 1 - rate, out)
    bits *= others[-1]
    return out


@rounded_like(0, 0, 0)
def adam_update(
    *args: Buffer, b1: float, b2: float, eps: float, eps_root: float, out: Results | None
) -> Results:
    *operands, mu_correction, nu_correction = args
    shape, dtype = args[0].shape, args[0].dtype
    results = out or (np.empty(shape, dtype), np.empty(shape, dtype), np.empty(shape, dtype))
    keep1, take1, keep2, take2 = scalars(dtype, b1, 1 - b1, b2, 1 - b2)
    # Both corrections are moved onto scalars, which saves two passes.
    root = nu_correction[()] ** 0.5
    floor, gain = np.asarray(eps * root), np.asarray(root / mu_correction[()])
    for g, mu, nu, direction, new_mu, new_nu in flat_blocks(*operands, *results):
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
    for kernel in (adam_update, dropout, dropout_grad, gelu, gelu_grad, relu, relu_grad)
}
