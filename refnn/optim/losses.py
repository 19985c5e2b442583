"""A loss gives one number for each example; averaging them is left to the caller.

16-bit floats are computed in float32 and rounded once. Predictions that aren't floats raise
TypeError, and shapes that don't fit raise ValueError.
"""

import functools
import math

from refnn import nn, ops
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dialect import dialect
from refnn.core.dtypes import Shape, is_float
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.nn.probabilities import Axis
from refnn.numpy.shapes import as_axes
from refnn.ops.clamping import known_inside
from refnn.ops.elementwise import to_dtype, widened
from refnn.ops.shapes import to_shape


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`-sum(labels * log_softmax(logits))` over `axis`, for labels that are probabilities.

    `where` keeps some of the classes or, if it lacks their axis, some of the examples.
    """
    logits, labels = _floats(logits, "logits"), jnp.asarray(labels)
    _check_fit(logits, labels, "For class numbers, use softmax_cross_entropy_with_integer_labels.")
    where = None if where is None else _with_class_axis(where, logits, axis)
    terms = weighted(labels, -nn.log_softmax(widened(logits), axis, where))
    return to_dtype(jnp.sum(terms, axis, where=where), jnp.result_type(logits, labels))


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`-log_softmax(logits)` at each label, for logits [..., C] and integer labels [...].

    Several axes count as one, in row-major order. `where` is as in `softmax_cross_entropy`.
    A negative label counts from the end. One out of range raises IndexError, and a float TypeError.

    >>> softmax_cross_entropy_with_integer_labels(jnp.zeros((1, 2)), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """
    logits, labels = _floats(logits, "logits"), jnp.asarray(labels)
    if labels.dtype.kind not in "iu":
        raise TypeError(
            f"labels must be integers, not {labels.type}. Convert class numbers with "
            "`.astype(int)`, or use softmax_cross_entropy for one-hot labels."
        )
    if axis is None:
        raise ValueError("axis must name the axis of the classes, or a tuple of them, not None.")
    axes = as_axes(axis, logits.ndim)
    order, batch, table = _as_table(logits.shape, axes)
    if labels.shape != batch:
        raise ShapeError(
            f"Logits {logits.type} with classes along axis {axis} need labels of shape {batch}, "
            f"not {labels.shape}. Give one class number for each example."
        )

    def as_rows(x: Array) -> Array:
        return to_shape(x.transpose(order) if order else x, table)

    rows, labels = as_rows(logits), to_shape(labels, table[:1])
    if where is None and (dialect.get().index_checks or known_inside(labels, rows.shape[1])):
        return to_shape(ops.softmax_cross_entropy(rows, labels), batch)
    mask = True if where is None else _with_class_axis(where, logits, axes)
    kept = as_rows(jnp.broadcast_to(mask, logits.shape))
    picked = jnp.take_along_axis(rows, labels[:, None], 1)[:, 0]
    losses = nn.logsumexp(widened(rows), 1, where=kept) - picked
    return to_shape(to_dtype(jnp.where(kept.any(1), losses, 0), logits.dtype), batch)


@functools.lru_cache(maxsize=64)
def _as_table(shape: Shape, axes: Shape) -> tuple[Shape | None, Shape, Shape]:
    """Return the order that puts the `axes` last, unless they are; the other sizes; and [N, C]."""
    others = [i for i in range(len(shape)) if i not in axes]
    order, batch = (*others, *axes), tuple(shape[i] for i in others)
    table = math.prod(batch), math.prod(shape[i] for i in axes)
    return None if list(order) == sorted(order) else order, batch, table


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The cross-entropy of `sigmoid(logits)` with labels between 0 and 1, element by element."""
    logits = _floats(logits, "logits")
    wide = widened(logits)
    labels = jnp.asarray(labels, wide.dtype)
    _check_fit(logits, labels, "Reshape one of them to the other's shape.")
    if_true, if_false = jnp.logaddexp(-wide, 0), jnp.logaddexp(wide, 0)
    return to_dtype(weighted(labels, if_true) + weighted(1 - labels, if_false), logits.dtype)


def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """Half the squared error, element by element. The targets, 0 by default, don't broadcast."""
    predictions = _floats(predictions, "predictions")
    error, dtype = widened(predictions), predictions.dtype
    if targets is not None:
        if jnp.shape(targets) != error.shape:
            raise ShapeError(
                f"predictions have the shape {error.shape} and targets {jnp.shape(targets)}. "
                "Reshape one of them to the other's shape."
            )
        error, dtype = error - targets, jnp.result_type(predictions, jnp.asarray(targets))
    return to_dtype(0.5 * error * error, dtype)


def weighted(probability: Array, cost: Array) -> Array:
    """Their product, in which what never happens costs nothing, even if its cost is infinite."""
    return probability * jnp.where((probability == 0) & jnp.isinf(cost), 0, cost)


def _floats(x: ArrayLike, name: str) -> Array:
    array = jnp.asarray(x)
    if not is_float(array.dtype):
        raise TypeError(f"{name} must be floats, not {array.type}. They are the first argument.")
    return array


def _check_fit(logits: Array, labels: Array, repair: str) -> None:
    """One may broadcast to the other. If both stretch, as [N, 1] and [N] do, it is a mistake."""
    try:
        fits = jnp.broadcast_shapes(logits.shape, labels.shape) in (logits.shape, labels.shape)
    except ValueError:
        fits = False
    if not fits:
        raise ShapeError(f"The labels {labels.type} don't fit the logits {logits.type}. {repair}")


def _with_class_axis(where: ArrayLike, logits: Array, axis: Axis) -> ArrayLike:
    if axis is None or jnp.ndim(where) == logits.ndim:
        return where
    return jnp.expand_dims(where, axis)
