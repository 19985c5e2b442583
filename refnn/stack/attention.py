"""Attention as a network of small layers: projections, heads, and one that does the averaging.

The nesting is Trax's, since it decides each projection's key and its place among the weights.
"""

import math

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import PyTree
from refnn.layers.basic import dropout as drop
from refnn.nn.attention import attend, mask_for
from refnn.ops.composites import MASKED_LOGIT
from refnn.ops.elementwise import widened
from refnn.stack.assertions import assert_shape, seeded_as_checked
from refnn.stack.base import Layer
from refnn.stack.basic import Dense
from refnn.stack.branching import Branch, Parallel
from refnn.stack.combinators import Select, Serial
from refnn.stack.control import Cache
from refnn.stack.routing import unary
from refnn.stack.sequences import positions

__all__ = [
    "Attention", "AttentionQKV", "PureAttention", "CausalAttention", "ConfigurableAttention",
    "DotProductCausalAttention", "SplitIntoHeads", "MergeHeads",
]  # fmt: skip


@assert_shape("btd,b11t->btd,b11t")
def Attention(d_feature: int, n_heads: int = 1, dropout: float = 0.0, mode: str = "train") -> Layer:
    """Self-attention: from `x [B, T, d_feature]` and a `PaddingMask` to a new x and that mask."""
    return Serial(Select([0, 0, 0]), AttentionQKV(d_feature, n_heads, dropout, mode))


@assert_shape("btq,bsk,bsv,b1xs->btd,b1xs")
def AttentionQKV(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    mode: str = "train",
    cache_KV_in_predict: bool = False,
    q_sparsity: None = None,
    result_sparsity: None = None,
) -> Layer:
    """`PureAttention`, with a `Dense(d_feature)` on the queries, keys, values and result.

    With `cache_KV_in_predict`, mode "predict" projects the keys and values once and keeps them.
    There are no sparse projections: either sparsity raises NotImplementedError.
    """
    if q_sparsity is not None or result_sparsity is not None:
        raise NotImplementedError("refnn has no sparse projections. Leave both sparsities as None.")
    cached = cache_KV_in_predict and mode == "predict"
    q = Dense(d_feature)
    k, v = (Cache(Dense(d_feature)) if cached else Dense(d_feature) for _ in range(2))
    return Serial(Parallel(q, k, v), PureAttention(n_heads, dropout, mode), Dense(d_feature))


@assert_shape("btd->btd")
def CausalAttention(
    d_feature: int,
    n_heads: int = 1,
    dropout: float = 0.0,
    max_inference_length: int = 2048,
    use_dconv: bool = False,
    mode: str = "train",
) -> Layer:
    """Self-attention on `[B, T, d_feature]`, in which no position sees a later one.

    In mode "predict" each call continues the sequence, up to `max_inference_length` positions,
    and the state keeps the keys and values so far. `n_heads` must divide `d_feature`, or it raises
    ValueError. `use_dconv` raises NotImplementedError.
    """
    _check_heads(d_feature, n_heads)
    if use_dconv:
        raise NotImplementedError("refnn's attention has no convolutions. Leave `use_dconv` off.")
    q, k, v, final = (Dense(d_feature) for _ in range(4))
    attend = DotProductCausalAttention(dropout, max_inference_length, mode)
    return ConfigurableAttention(q, k, v, final, attend, n_heads)


@assert_shape("btd->btd")
def ConfigurableAttention(
    q_layer: Layer,
    k_layer: Layer,
    v_layer: Layer,
    final_layer: Layer,
    qkv_attention_layer: Layer,
    n_heads: int = 1,
) -> Layer:
    """Self-attention from parts: three projections, attention in each head, and a last layer."""
    projections = [[layer, SplitIntoHeads(n_heads)] for layer in (q_layer, k_layer, v_layer)]
    return Serial(Branch(*projections), qkv_attention_layer, MergeHeads(n_heads), final_layer)


@assert_shape("btd->...th")
def SplitIntoHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
    """From `[B, T, d]` to `[B * heads, T, d / heads]`, or unmerged `[B, heads, T, d / heads]`."""
    split = _split_into_heads if merged_batch_and_head else _to_heads
    return unary("SplitIntoHeads", split, n_heads=n_heads)


def _split_into_heads(x: Array, n_heads: int) -> Array:
    heads = _to_heads(x, n_heads)
    return heads.reshape(len(x) * n_heads, *heads.shape[2:])


@assert_shape("...th->btd")
def MergeHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
    """Undo `SplitIntoHeads`."""
    if not merged_batch_and_head:
        return unary("MergeHeads", _from_heads)
    return unary("MergeHeads", _merge_heads, n_heads=n_heads)


def _merge_heads(x: Array, n_heads: int) -> Array:
    return _from_heads(x.reshape(len(x) // n_heads, n_heads, *x.shape[1:]))


class _Attending(Layer):
    def __init__(
        self, dropout: float, mode: str, n_in: int, n_out: int = 1, name: str | None = None
    ) -> None:
        super().__init__(n_in, n_out, name)
        self._dropout, self._mode = dropout, mode

    def _attend(self, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        """Attention on `[..., positions, size]`, with three axes or four. No mask means causal."""
        dtype, scale = jnp.result_type(q, k, v, 1.0), 1 / math.sqrt(q.shape[-1])
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        rate = self._dropout if self._mode == "train" else 0
        if not rate and self._mode != "viz":
            shape = *q.shape[:-1], v.shape[-1]
            q, k, v = (jnp.array(x, copy=False, ndmin=4) for x in (q, k, v))
            mask = None if mask is None else jnp.array(mask, copy=False, ndmin=4)
            return attend(q, k, v, mask, scale=scale, causal=mask is None).reshape(shape)
        # The composite keeps its weights to itself.
        mask = mask_for(q, k, mask, causal=mask is None)
        weights = nn.softmax(jnp.where(mask, widened(q) @ widened(k).mT * scale, MASKED_LOGIT))
        if self._mode == "viz":
            self.state = weights
        return (drop(self.rng, rate, weights) @ widened(v)).astype(dtype)


@seeded_as_checked
class PureAttention(_Attending):
    """Attention with no weights: from `(q, k, v, mask)` to `(result, mask)`.

    q is `[B, T, d]`, k and v are `[B, S, d]`, and `n_heads` must divide d. A query sees the keys
    where the mask, `[B, 1, T, S]` or `[B, 1, 1, S]`, isn't zero. In mode "train" the attention
    weights get dropout, and in mode "viz" they become the state.
    """

    def __init__(self, n_heads: int = 1, dropout: float = 0.0, mode: str = "train") -> None:
        super().__init__(dropout, mode, n_in=4, n_out=2)
        self._n_heads = n_heads

    def forward(self, inputs: PyTree) -> tuple[Array, PyTree]:
        *sequences, mask = inputs
        q, k, v = (_to_heads(jnp.asarray(x), self._n_heads) for x in sequences)
        return _from_heads(self._attend(q, k, v, jnp.asarray(mask, bool))), mask


@seeded_as_checked
class DotProductCausalAttention(_Attending):
    """The middle of `CausalAttention`, which takes q, k and v as `[B * heads, T, size]`.

    In mode "predict" its state is the keys and values so far, and their count.
    """

    def __init__(
        self, dropout: float = 0.0, max_inference_length: int = 2048, mode: str = "train"
    ) -> None:
        super().__init__(dropout, mode, n_in=3)
        self._capacity = max_inference_length

    def init_weights_and_state(self, input_signature: PyTree) -> None:
        if self._mode == "predict":
            _, k, _ = input_signature
            empty = jnp.zeros((k.shape[0], self._capacity, k.shape[2]), k.dtype)
            self.state = empty, empty, jnp.zeros((), jnp.int32)

    def forward(self, inputs: PyTree) -> Array:
        q, k, v = map(jnp.asarray, inputs)
        if self._mode != "predict":
            return self._attend(q, k, v, None)
        keys, values, count = map(jnp.asarray, self.state)
        if len(keys) != len(k):
            raise ShapeError(
                f"The cache has {len(keys)} rows, one for each head of each sequence, and the "
                f"input has {len(k)}. Call `init` with the batch size that you will decode."
            )
        now = positions(count, q.shape[1], keys.shape[1], "max_inference_length")
        k, v = keys.at[:, now].set(k), values.at[:, now].set(v)
        self.state = k, v, count + len(now)
        return self._attend(q, k, v, jnp.arange(k.shape[1]) <= now[:, None])


def _check_heads(width: int, n_heads: int) -> None:
    if n_heads < 1 or width % n_heads:
        raise ValueError(f"{width} features can't be shared equally among {n_heads} heads.")


def _to_heads(x: Array, n_heads: int) -> Array:
    """From `[B, T, d]` to `[B, heads, T, d / heads]`."""
    if x.ndim != 3:
        raise ShapeError(f"A batch of sequences is [batch, time, features], not {x.shape}.")
    batch, length, width = x.shape
    _check_heads(width, n_heads)
    return x.reshape(batch, length, n_heads, width // n_heads).swapaxes(1, 2)


def _from_heads(x: Array) -> Array:
    batch, n_heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, n_heads * size)
