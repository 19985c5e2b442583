"""Attention as a function. Every way of hiding a key from a query comes down to one mask.

B is the batch, T the queries, S the keys, N the heads of the queries, K the heads of the keys and
values, and H the size of a head.
"""

import math
from typing import Any

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, Shape, is_float
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike
from refnn.nn.probabilities import logsumexp, softmax
from refnn.ops.composites import MASKED_LOGIT
from refnn.ops.elementwise import widened


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Return `softmax(scale * query @ key.T + bias) @ value` for each head, in the query's shape.

    `query` is [B, T, N, H], and `key` and `value` [B, S, K, H], of one float dtype; B may be
    left out. Each N / K heads of the query share one of the key's. `scale` defaults to
    `1 / sqrt(H)`. `bias` and the boolean `mask` broadcast to [B, N, T, S]. Shapes or dtypes that
    don't fit raise ValueError.

    Query t sees key s if all of these allow it. One that sees none averages all the values.

    - `mask` is true there
    - with `is_causal`, s <= t
    - with `local_window_size` (left, right), or one size for both, t - left <= s <= t + right
    - s is below `key_value_seq_lengths` [B]. A query beyond `query_seq_lengths` [B] gives zeros.

    `return_residual` adds a second result, the logsumexp of the logits [B, T, N], which has no
    gradient. `implementation` changes nothing: the backend chooses the kernel.

    >>> same, values = jnp.zeros((2, 1, 1)), jnp.array([2.0, 4.0]).reshape(2, 1, 1)
    >>> dot_product_attention(same, same, values, is_causal=True).ravel()
    Array([2., 3.], dtype=float32)
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f'The implementation is None, "xla" or "cudnn", not {implementation!r}.')
    query = jnp.asarray(query)
    q, k, v = _by_head(query, jnp.asarray(key), jnp.asarray(value))
    shape = (*q.shape[:3], k.shape[2])
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale

    t, s = jnp.arange(shape[2]).reshape(1, 1, -1, 1), jnp.arange(shape[3])
    visible = _for_logits(True if mask is None else mask, shape, "mask")
    if visible.dtype != BOOL:
        raise ValueError(f"The mask must be boolean, not {visible.type}. To add it, use `bias`.")
    if is_causal:
        visible &= s <= t
    if local_window_size is not None:
        left, right = jnp.broadcast_to(local_window_size, 2)
        visible &= (t - left <= s) & (s <= t + right)
    if key_value_seq_lengths is not None:
        visible &= s < _lengths(key_value_seq_lengths, len(q), "key_value_seq_lengths")
    if query_seq_lengths is not None:
        present = t < _lengths(query_seq_lengths, len(q), "query_seq_lengths")
        visible &= present

    if bias is None and not return_residual and isinstance(scale, int | float) and k.size:
        result = ops.attention(q, k, v, visible, scale=float(scale))
    else:  # the composite takes no bias, and keeps its logits to itself
        logits = widened(q) @ widened(k).mT * scale
        if bias is not None:
            logits += _for_logits(bias, shape, "bias")
        logits = jnp.where(visible, logits, MASKED_LOGIT)
        result = (softmax(logits) @ widened(v)).astype(q.dtype)
    if query_seq_lengths is not None:
        result = jnp.where(present, result, 0)
    result = result.swapaxes(1, 2).reshape(query.shape)
    if not return_residual:
        return result
    residual = logsumexp(stop_gradient(logits), -1).astype(q.dtype)
    return result, residual.swapaxes(1, 2).reshape(query.shape[:-1])


def _with_four_axes(x: ArrayLike) -> Array:
    return jnp.array(x, copy=False, ndmin=4)


def _by_head(query: Array, key: Array, value: Array) -> tuple[Array, Array, Array]:
    """Return [B, N, T, H], and [B, N, S, H] twice: each head of the query gets its own keys."""
    given = f"{query.type}, {key.type} and {value.type}"
    q, k, v = map(_with_four_axes, (query, key, value))
    if not (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (len(q), q.shape[3]) == (len(k), k.shape[3])
    ):
        raise ShapeError(f"Attention takes [B, T, N, H], and [B, S, K, H] twice, not {given}.")
    if not (q.dtype == k.dtype == v.dtype and is_float(q.dtype)):
        raise ValueError(f"The query, key and value must have one float dtype, but are {given}.")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ShapeError(f"The query's heads must be a multiple of the key's, unlike in {given}.")
    group = q.shape[2] // k.shape[2]
    return q.swapaxes(1, 2), k.swapaxes(1, 2).repeat(group, 1), v.swapaxes(1, 2).repeat(group, 1)


def _for_logits(x: ArrayLike, shape: Shape, name: str) -> Array:
    array = _with_four_axes(x)
    if array.ndim > 4 or any(size not in (1, full) for size, full in zip(array.shape, shape)):
        raise ShapeError(f"The {name} {jnp.shape(x)} must broadcast to [B, N, T, S] = {shape}.")
    return array


def _lengths(x: ArrayLike, batch: int, name: str) -> Array:
    lengths = jnp.asarray(x)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise ShapeError(f"{name} must be {batch} integers, one a sequence, not {lengths.type}.")
    return lengths.reshape(batch, 1, 1, 1)
