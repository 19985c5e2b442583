"""Attention layers. T is the number of queries, and S that of keys."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from refnn import nn
from refnn import numpy as jnp
from refnn.checkpoint.models.layer import Layer, Run, tensors_in
from refnn.checkpoint.models.layers.activations import masked_softmax
from refnn.checkpoint.models.layers.dense import MayBeInt8
from refnn.checkpoint.models.layers.noise import dropped
from refnn.core.array import Array
from refnn.core.typing import PyTree
from refnn.nn.attention import attend, mask_for
from refnn.numpy.shapes import as_axes


def _lags(queries: Array, keys: Array) -> Array:
    """Return `[1, T, S]`: how many steps each query comes after each key."""
    return jnp.arange(queries.shape[1])[None, :, None] - jnp.arange(keys.shape[1])


def _all_of(masks: Sequence[Array | None]) -> Array | None:
    given = [mask.astype(bool) for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_and, given) if given else None


class Attention(Layer, kinds="(Additive)?Attention"):
    """One head, and no projections. It takes [query, value], or [query, value, key]."""

    use_scale: bool = False
    score_mode: Literal["dot", "concat"] = "dot"
    dropout: float = 0.0
    causal: bool = False

    KEEPS_MASK = True

    def weight_names(self) -> list[str]:
        return ["scale"] * self.use_scale + ["concat_score_weight"] * (self.score_mode == "concat")

    def call(
        self,
        run: Run,
        inputs: Sequence[Array],
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> PyTree:
        query, value, key = inputs[0], inputs[1], inputs[-1]
        scale = run.weight("scale") if self.use_scale else 1
        if self.site.kind == "AdditiveAttention":
            logits = jnp.sum(scale * jnp.tanh(query[..., None, :] + key[..., None, :, :]), -1)
        elif self.score_mode == "concat":
            pairs = jnp.tanh(scale * (query[..., None, :] + key[..., None, :, :]))
            logits = run.weight("concat_score_weight") * jnp.sum(pairs, -1)
        else:
            logits = query @ key.mT * scale
        of_queries, of_values = [*run.masks, None][:2]
        causal = (
            jnp.tril(jnp.ones(logits.shape[-2:], bool)) if use_causal_mask or self.causal else None
        )
        visible = _all_of([None if of_values is None else of_values[..., None, :], causal])
        weights = masked_softmax(logits, visible, self.site.version >= (3, 16))
        weights = dropped(run, self.dropout, weights)
        y = weights @ value
        y = y if of_queries is None else jnp.where(of_queries[..., None], y, 0)
        return [y, weights] if return_attention_scores else y


class MultiHeadAttention(MayBeInt8, kinds="MultiHeadAttention"):
    num_heads: int
    key_dim: int
    value_dim: int | None = None
    num_key_value_heads: int | None = None
    dropout: float = 0.0
    use_bias: bool = True
    use_gate: bool = False
    output_shape: int | Sequence[int] | None = None
    attention_axes: int | Sequence[int] | None = None
    sliding_window: int | None = None
    softmax_robust_masking: bool = False

    INERT = "query_shape key_shape value_shape flash_attention"

    def weight_names(self) -> list[str]:
        parts = ["query", "key", *["gate"] * self.use_gate, "value", "output"]
        return [f"{part}_{x}" for part in parts for x in ["kernel", *["bias"] * self.use_bias]]

    def call(
        self,
        run: Run,
        query: Array,
        value: Array,
        key: Array | None = None,
        query_mask: Array | None = None,
        value_mask: Array | None = None,
        key_mask: Array | None = None,
        attention_mask: Array | None = None,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> PyTree:
        masks = [attention_mask]
        # Keras takes the masks off the inputs, and so from any layer that reads those later.
        takes_masks = self.site.version >= (3, 8) and self.site.kind == "MultiHeadAttention"
        stated = {
            "query": None if takes_masks else query_mask,
            "value": value_mask,
            "key": key_mask,
        }
        for name, mask in stated.items():
            if (mask := _all_of(run.masks_of(name)) if mask is None else mask) is not None:
                masks.append(jnp.expand_dims(mask, -1 if name == "query" else -2))
        # Along one sequence, causality needs no mask.
        causal = use_causal_mask and query.ndim == 3 and self.attention_axes in (None, 1, [1], (1,))
        if use_causal_mask and not causal:
            masks.append(_lags(query, value) >= 0)
        if self.sliding_window is not None:
            masks.append(abs(_lags(query, value)) < self.sliding_window)
        run.output_masks = run.masks_of("query")
        if takes_masks:
            for tensor in tensors_in([run.tensors.get(name) for name in stated]):
                tensor.mask = None

        heads, shared = self.num_heads, self.num_key_value_heads or self.num_heads
        size = self.value_dim or self.key_dim
        q = self._project(run, "query", query, (heads, self.key_dim))
        k = self._project(run, "key", value if key is None else key, (shared, self.key_dim))
        v = self._project(run, "value", value, (shared, size))
        if shared != heads:
            k, v = (jnp.repeat(x, heads // shared, -2) for x in (k, v))
        y, weights = self._attend(run, q, k, v, _all_of(masks), causal, return_attention_scores)
        if self.use_gate:
            y = y * nn.sigmoid(self._project(run, "gate", query, (heads, size)))
        wanted = self.output_shape or query.shape[-1]
        y = self._project(run, "output", y, [wanted] if isinstance(wanted, int) else wanted, 2)
        return [y, weights] if return_attention_scores else y

    def _project(self, run: Run, name: str, x: Array, shape: Sequence[int], axes: int = 1) -> Array:
        """Map the last `axes` of `x` to `shape`."""
        old, new = "ab"[:axes], "cdefghij"[: len(shape)]
        equation = f"...{old},{old}{new}->...{new}"
        y = self.contract(run, equation, x, f"{name}_kernel", (*x.shape[-axes:], *shape))
        return y + run.weight(f"{name}_bias", shape) if self.use_bias else y

    def _attend(
        self,
        run: Run,
        q: Array,
        k: Array,
        v: Array,
        visible: Array | None,
        causal: bool,
        scores: bool,
    ) -> tuple[Array, Array | None]:
        """Each is `[batch, ..., heads, size]`. Axes that aren't attended over join the batch."""
        axes = tuple(range(1, q.ndim - 2))
        axes = axes if self.attention_axes is None else as_axes(self.attention_axes, q.ndim - 1)
        n, last = len(axes), range(-len(axes) - 1, -1)
        q, k, v = (jnp.moveaxis(x, axes, last) for x in (q, k, v))
        leading, of_queries, of_keys = q.shape[: -n - 1], q.shape[-n - 1 : -1], k.shape[-n - 1 : -1]
        shape = (*leading, *of_queries, *of_keys)  # of the scores
        q, k, v = (
            x.reshape(-1, leading[-1], math.prod(x.shape[-n - 1 : -1]), x.shape[-1])
            for x in (q, k, v)
        )
        if visible is not None:
            visible = visible[..., *[None] * (len(shape) - visible.ndim), *[slice(None)] * 2 * n]
            if len(shape) > 4:
                visible = jnp.broadcast_to(visible, shape).reshape(*q.shape[:3], -1)

        # Versions differ on a query that sees no key. Their fused attention takes the mean value.
        is_fused = self.site.version >= (3, 7) and len(shape) == 4 and not (self.dropout or scores)
        scale = 1 / math.sqrt(self.key_dim)
        if is_fused or (visible is None and not scores and not (run.training and self.dropout)):
            y, weights = attend(q, k, v, visible, scale=scale, causal=causal), None
        else:
            visible = mask_for(q, k, visible, causal) if causal else visible
            logits, is_strict = q * scale @ k.mT, self.site.version >= (3, 10)
            weights = masked_softmax(logits, visible, is_strict, self.softmax_robust_masking)
            y = dropped(run, self.dropout, weights) @ v
        y = jnp.moveaxis(y.reshape(*leading, *of_queries, -1), last, axes)
        return y, None if weights is None else weights.reshape(shape).astype(y.dtype)


class GroupedQueryAttention(MultiHeadAttention, kinds="Group(ed)?QueryAttention"):
    RENAMED: ClassVar = {"head_dim": "key_dim", "num_query_heads": "num_heads"}
