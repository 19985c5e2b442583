"""Fused kernels that treat each element alone, in blocks that stay in cache."""

import math

import numpy as np

from refnn.backends.cpu.blocks import (
    BITS,
    BLOCK,
    Results,
    empty_like,
    flat_blocks,
    rounded_like,
    scalars,
)
from refnn.backends.cpu.cipher import encrypt
from refnn.backends.interface import Buffer, Kernel

_ZEROS = np.zeros(BLOCK * 8, np.uint8)
# gelu(x) is x / (1 + exp(-u)), where u = x * (_LINEAR + _CUBIC * x * x).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def relu(x: Buffer, *, out: Buffer = None) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    for source, target in flat_blocks(x, out):
        # `maximum` is four times slower against a scalar.
        np.maximum(source, np.ndarray(source.shape, x.dtype, _ZEROS), out=target)
    return out


def relu_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer = None) -> Buffer:
    out = np.empty(g.shape, g.dtype) if out is None else out
    bits = BITS[g.itemsize]
    np.multiply(g.view(bits), y != 0, out.view(bits))
    return out


def _gelu_denominator(x: Buffer, square: Buffer, out: Buffer) -> Buffer:
    cubic, linear, one = scalars(x.dtype, -_CUBIC, -_LINEAR, 1)
    np.multiply(square, cubic, out)
    out += linear
    out *= x
    return np.add(np.exp(out, out), one, out)


@rounded_like(0)
def gelu(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    for source, y in flat_blocks(x, out):
        np.divide(source, _gelu_denominator(source, np.square(source, y), y), y)
    return out


@rounded_like(1)
def gelu_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    cubic, linear, one = scalars(x.dtype, 3 * _CUBIC, _LINEAR, 1)
    for cotangent, source, dx in flat_blocks(g, x, out):
        # With s = sigmoid(u), the derivative is s * (1 + x * u' * (1 - s)).
        (s,) = empty_like(source)
        np.divide(one, _gelu_denominator(source, np.square(source, dx), s), s)
        dx *= cubic
        dx += linear
        dx *= source
        dx *= one - s
        dx += one
        dx *= s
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
    results = out or empty_like(*operands)
    keep1, take1, keep2, take2 = scalars(args[0].dtype, b1, 1 - b1, b2, 1 - b2)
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
