"""Fused kernels around a softmax: itself, cross-entropy and attention."""

import functools

import numpy as np

from refnn.backends.cpu.kernels.blocks import (
    BITS,
    TILE,
    Results,
    as_matrix,
    empty_like,
    map_blocks,
    scalars,
)
from refnn.backends.cpu.kernels.matmul import shared_matmul
from refnn.backends.cpu.kernels.sums import row_sums
from refnn.backends.cpu.kernels.widening import rounded_like
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.reference.numerics import check_range, widen

_MASKED_LOGIT = -1e30


@functools.lru_cache(maxsize=16)
def _counting(count: int, step: int = 1) -> Buffer:
    return step * np.arange(count)


def _shift(z: Buffer, out: Buffer) -> Buffer:
    """Subtract from each row its maximum, which `argmax` finds faster than `max` does."""
    return np.subtract(z, z.take(z.argmax(1) + _counting(*z.shape))[:, None], out)


def _places(labels: Buffer, shape: tuple[int, int]) -> Buffer:
    """Return where each row's label stands in the flattened matrix."""
    try:
        if labels.dtype != np.uint64:  # which might wrap around into range
            return _counting(shape[1]).take(labels) + _counting(*shape)
    except IndexError:
        pass
    check_range(labels, shape[1])
    return labels.astype(np.intp) + _counting(*shape)


def _normalize_exp(p: Buffer) -> Buffer:
    """Turn rows of shifted logits into probabilities, and return the sums that they had."""
    total = row_sums(np.exp(p, p))
    p /= total[:, None]
    return total


def _backward(g: Buffer, p: Buffer, out: Buffer) -> None:
    np.subtract(g, np.vecdot(g, p)[..., None], out)
    out *= p


@rounded_like(0)
def softmax(x: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(x.shape, x.dtype) if out is None else out
    map_blocks(lambda z, p: _normalize_exp(_shift(z, p)), as_matrix(x), as_matrix(out))
    return out


def softmax_grad(g: Buffer, x: Buffer, y: Buffer, *, out: Buffer = None) -> Buffer:
    # A 16-bit result is too coarse to take a gradient from.
    return _from_probabilities(g, y if y.itemsize > 2 else softmax(widen(x)), out=out)


@rounded_like(0)
def _from_probabilities(g: Buffer, p: Buffer, *, out: Buffer) -> Buffer:
    out = np.empty(g.shape, g.dtype) if out is None else out
    map_blocks(_backward, as_matrix(g), as_matrix(p), as_matrix(out))
    return out


@rounded_like(0, None)
def softmax_cross_entropy(logits: Buffer, labels: Buffer, *, out: Results | None) -> Results:
    losses, probabilities = out or (np.empty(len(labels), logits.dtype), *empty_like(logits))
    map_blocks(_cross_entropy, logits, labels, losses, probabilities)
    return losses, probabilities


def _cross_entropy(z: Buffer, labels: Buffer, losses: Buffer, p: Buffer) -> None:
    places = _places(labels, z.shape)
    picked = _shift(z, p).take(places)
    np.subtract(np.log(_normalize_exp(p)), picked, losses)


@rounded_like(1)
def softmax_cross_entropy_grad(
    g: Buffer, logits: Buffer, labels: Buffer, losses: Buffer, probabilities: Buffer, *, out: Buffer
) -> Buffer:
    out = np.multiply(probabilities, g[:, None], out, order="C")
    np.subtract.at(out.reshape(-1), _places(labels, out.shape), g)
    return out


def _for_each_example(mask: Buffer, like: Buffer) -> Buffer:
    """Let a mask be cut into the blocks that `like` is."""
    return np.broadcast_to(mask, (len(like), *mask.shape[1:])) if like.size > TILE else mask


@rounded_like(0, None)
def attention(
    q: Buffer, k: Buffer, v: Buffer, mask: Buffer, *, scale: float, out: Results | None
) -> Results:
    y, weights = out or [np.empty((*q.shape[:3], n), q.dtype) for n in (v.shape[3], k.shape[2])]
    masks = not mask.all()
    # `fmin` and `fmax` pass over NaN, and so select at a third of the cost of a masked copy.
    pins = np.where(mask, *scalars(q.dtype, np.nan, _MASKED_LOGIT))

    def attend(p: Buffer, *others: Buffer) -> None:
        query, key, value, pin, mixed = others
        shared_matmul(query, key.mT, p)
        p *= scale
        if masks:
            np.fmax(np.fmin(p, pin, p), pin, p)
        _normalize_exp(_shift(as_matrix(p), as_matrix(p)))
        shared_matmul(p, value, mixed)

    map_blocks(attend, weights, q, k, v, _for_each_example(pins, weights), y)
    return y, weights


@rounded_like(1, 2, 3)
def attention_grad(g: Buffer, *others: Buffer, scale: float, out: Results | None) -> Results:
    q, k, v, mask, _, weights = others
    grads = out or empty_like(q, k, v)
    masks, bits = not mask.all(), BITS[g.itemsize]

    def backward(p: Buffer, *others: Buffer) -> None:
        cotangent, query, key, value, seen, dq, dk, dv = others
        shared_matmul(p.mT, cotangent, dv)
        logits = shared_matmul(cotangent, value.mT)
        _backward(logits, p, logits)
        logits *= scale
        if masks:
            np.multiply(logits.view(bits), seen, logits.view(bits))
        shared_matmul(logits, key, dq)
        shared_matmul(logits.mT, query, dk)

    map_blocks(backward, weights, g, q, k, v, _for_each_example(mask.astype(bits), weights), *grads)
    return grads


KERNELS: dict[str, Kernel] = {
    kernel.__name__: kernel
    for kernel in (
        attention,
        attention_grad,
        softmax,
        softmax_grad,
        softmax_cross_entropy,
        softmax_cross_entropy_grad,
    )
}
