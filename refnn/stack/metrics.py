"""A loss or a metric is one more layer: it takes a model's output and the targets off the stack.

Each gives one number, a mean over the batch. The weighted ones take a third input, which is often
0 at padding and 1 elsewhere.
"""

import math
from typing import Any

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.stack.base import Fn, Layer
from refnn.stack.basic import ArgMax, one_hot
from refnn.stack.combinators import Serial

_ARG_MAX = ArgMax()


def CategoryAccuracy() -> Layer:
    """How often the largest of the logits `[..., classes]` is at the label `[...]`.

    >>> CategoryAccuracy()((jnp.array([[0.1, 0.9], [0.8, 0.2]]), jnp.array([1, 1])))
    Array(0.5, dtype=float32)
    """
    return Fn(
        "CategoryAccuracy", lambda logits, labels: _hits(jnp.argmax(logits, -1), labels).mean()
    )


def WeightedCategoryAccuracy() -> Layer:
    """`CategoryAccuracy`, weighted."""

    def accuracy(logits: Any, labels: Any, weights: Any) -> Array:
        return _weighted_mean(_hits(jnp.argmax(logits, -1), labels), weights)

    return Fn("WeightedCategoryAccuracy", accuracy)


def CategoryCrossEntropy(label_smoothing: float | None = None) -> Layer:
    """The cross-entropy of logits `[..., classes]` and labels `[...]`.

    `label_smoothing`, from 0 to 1, is the share of each target that is spread over all classes.
    """

    def loss(logits: Any, labels: Any) -> Array:
        return _cross_entropy(nn.log_softmax(logits), labels, label_smoothing).mean()

    return Fn("CategoryCrossEntropy", loss)


def WeightedCategoryCrossEntropy(
    label_smoothing: float | None = None, cutoff: float = 0.0
) -> Layer:
    """`CategoryCrossEntropy`, weighted. Only what each loss has above `cutoff` counts."""

    def loss(logits: Any, labels: Any, weights: Any) -> Array:
        losses = _cross_entropy(nn.log_softmax(logits), labels, label_smoothing)
        return _weighted_mean(
            jnp.maximum(losses, cutoff) - cutoff if cutoff > 0 else losses, weights
        )

    return Fn("WeightedCategoryCrossEntropy", loss)


def BinaryCrossEntropy() -> Layer:
    """The cross-entropy of `sigmoid(logits)` and targets between 0 and 1."""

    def loss(logits: Any, targets: Any) -> Array:
        yes, no = nn.log_sigmoid(logits), nn.log_sigmoid(jnp.negative(logits))
        return -jnp.mean(yes * targets + no * jnp.subtract(1, targets))

    return Fn("BinaryCrossEntropy", loss)


def L2Loss() -> Layer:
    """The weighted mean of `(outputs - targets)**2`. All three inputs must have one shape."""

    def loss(outputs: Any, targets: Any, weights: Any) -> Array:
        shapes = [jnp.shape(x) for x in (outputs, targets, weights)]
        if len(set(shapes)) > 1:
            raise ShapeError(f"The outputs, targets and weights must have one shape, not {shapes}.")
        return _weighted_mean(jnp.square(jnp.subtract(outputs, targets)), weights)

    return Fn("L2Loss", loss)


def CrossEntropyLoss() -> Layer:
    """`WeightedCategoryCrossEntropy` of log-probabilities, which it doesn't normalize again."""
    losses = Fn("_CrossEntropy", lambda outputs, labels: _cross_entropy(outputs, labels, None))
    return _weighted("CrossEntropyLoss", losses)


def Accuracy(classifier: Layer = _ARG_MAX) -> Layer:
    """The weighted share of the labels that `classifier` makes of the model's output."""
    return _weighted("Accuracy", classifier, Fn("_Accuracy", _hits))


def _weighted(name: str, *layers: Layer) -> Layer:
    return Serial(*layers, Fn("_WeightedMean", _weighted_mean), name=name, sublayers_to_print=[])


def _weighted_mean(values: Any, weights: Any) -> Array:
    return jnp.sum(jnp.multiply(values, weights)) / jnp.sum(weights)


def _hits(guesses: Any, labels: Any) -> Array:
    _check_labels(labels, jnp.shape(guesses))
    return jnp.equal(guesses, labels).astype(jnp.float32)


def _cross_entropy(log_probabilities: Any, labels: Any, smoothing: float | None) -> Array:
    *rows, classes = jnp.shape(log_probabilities)
    _check_labels(labels, tuple(rows))
    targets = one_hot(labels, classes)
    if smoothing:
        if not 0 <= smoothing <= 1:
            raise ValueError(f"`label_smoothing` is a share, from 0 to 1, not {smoothing}.")
        targets = targets * (1 - smoothing) + smoothing / classes
    return -jnp.sum(targets * log_probabilities, axis=-1)


def _check_labels(labels: Any, shape: Shape) -> None:
    """Labels may broadcast, but not the outputs: `[N, 1]` against `[N]` would score every pair."""
    if math.prod(jnp.broadcast_shapes(jnp.shape(labels), shape)) != math.prod(shape):
        raise ShapeError(
            f"The outputs need labels of shape {shape}, not {jnp.shape(labels)}. Reshape them."
        )
