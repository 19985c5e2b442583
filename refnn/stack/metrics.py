"""A loss or a metric is one more layer: it takes a model's output and the targets off the stack.

Each gives one number, a mean over the batch. The weighted ones take a third input, which is often
0 at padding and 1 elsewhere. 16-bit floats are computed in float32.
"""

import math
from collections.abc import Callable
from functools import partial

from refnn import nn
from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.dtypes import Shape
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike
from refnn.numpy.promotion import as_float
from refnn.ops.elementwise import to_dtype, widened
from refnn.optim.losses import sigmoid_binary_cross_entropy, weighted
from refnn.stack.base import Layer
from refnn.stack.basic import ArgMax, LogSoftmax, one_hot
from refnn.stack.combinators import Fn, Serial

__all__ = [
    "CategoryAccuracy", "WeightedCategoryAccuracy", "CategoryCrossEntropy",
    "WeightedCategoryCrossEntropy", "BinaryCrossEntropy", "L2Loss", "CrossEntropyLoss", "Accuracy",
    "SmoothL1Loss", "CrossEntropyLossWithLogSoftmax", "BinaryCrossEntropyLoss", "WeightedSum",
    "CrossEntropySum", "BinaryCrossEntropySum", "MaskedSequenceAccuracy", "SequenceAccuracy",
    "MacroAveragedFScore", "WeightedFScore",
]  # fmt: skip

_ARG_MAX = ArgMax()


def CategoryAccuracy() -> Layer:
    """How often the largest of the logits `[..., classes]` is at the label `[...]`.

    >>> CategoryAccuracy()((jnp.array([[0.1, 0.9], [0.8, 0.2]]), jnp.array([1, 1])))
    Array(0.5, dtype=float32)
    """
    return Fn("CategoryAccuracy", _accuracy)


def WeightedCategoryAccuracy() -> Layer:
    """`CategoryAccuracy`, weighted."""
    return Fn("WeightedCategoryAccuracy", _weighted_accuracy)


def CategoryCrossEntropy(label_smoothing: float | None = None) -> Layer:
    """The cross-entropy of logits `[..., classes]` and labels `[...]`.

    `label_smoothing`, from 0 to 1, is the share of each target that is spread over all classes.
    """
    return Fn("CategoryCrossEntropy", partial(_category_loss, label_smoothing))


def WeightedCategoryCrossEntropy(
    label_smoothing: float | None = None, cutoff: float = 0.0
) -> Layer:
    """`CategoryCrossEntropy`, weighted. Only what each loss has above `cutoff` counts."""
    return Fn("WeightedCategoryCrossEntropy", partial(_weighted_loss, label_smoothing, cutoff))


def BinaryCrossEntropy() -> Layer:
    """The cross-entropy of `sigmoid(logits)` and targets between 0 and 1."""
    return Fn("BinaryCrossEntropy", _binary_loss)


def L2Loss() -> Layer:
    """The weighted mean of `(outputs - targets)**2`. All three inputs must have one shape."""
    return Fn("L2Loss", partial(_regression_loss, jnp.square))


def SmoothL1Loss() -> Layer:
    """`L2Loss` with Huber's function of each error: `e**2 / 2` up to 1, and then `|e| - 1/2`."""
    return Fn("SmoothL1Loss", partial(_regression_loss, _huber))


def CrossEntropyLoss() -> Layer:
    """`WeightedCategoryCrossEntropy` of log-probabilities, which it doesn't normalize again."""
    return _with_mean("CrossEntropyLoss", _CrossEntropy())


def CrossEntropyLossWithLogSoftmax() -> Layer:
    """`CrossEntropyLoss` of logits."""
    return _with_mean("CrossEntropyLossWithLogSoftmax", LogSoftmax(), _CrossEntropy())


def BinaryCrossEntropyLoss() -> Layer:
    """The weighted cross-entropy of probabilities and targets between 0 and 1."""
    return _with_mean("BinaryCrossEntropyLoss", _BinaryCrossEntropy())


def WeightedSum() -> Layer:
    """The sum of values times their weights."""
    return Fn("WeightedSum", _weighted_sum)


def CrossEntropySum() -> Layer:
    """`CrossEntropyLoss`, not divided by the sum of the weights."""
    return _opaque("CrossEntropySum", _CrossEntropy(), WeightedSum())


def BinaryCrossEntropySum() -> Layer:
    """`BinaryCrossEntropyLoss`, not divided by the sum of the weights."""
    return _opaque("BinaryCrossEntropySum", _BinaryCrossEntropy(), WeightedSum())


def Accuracy(classifier: Layer = _ARG_MAX) -> Layer:
    """The weighted share of the labels that `classifier` makes of the model's output."""
    return _with_mean("Accuracy", classifier, Fn("_Accuracy", _hits))


def MaskedSequenceAccuracy() -> Layer:
    """The share of sequences whose largest logits are at the labels wherever the weight isn't 0."""
    return Fn("MaskedSequenceAccuracy", _sequence_accuracy)


def SequenceAccuracy(classifier: Layer = _ARG_MAX) -> Layer:
    """`MaskedSequenceAccuracy` of the labels that `classifier` makes of the model's output."""
    whole = Fn("_WeightedSequenceMean", _share_of_sequences)
    return _opaque("SequenceAccuracy", classifier, Fn("_Accuracy", _hits), whole)


def MacroAveragedFScore(beta: float = 1.0, initial_category_index: int = 0) -> Layer:
    """The mean F-score of the classes from `initial_category_index` on, for logits and labels.

    Recall counts `beta` times as much as precision. A class with no hit scores 0.
    """
    return Fn("MacroAveragedFScore", partial(_f_score, beta, initial_category_index, False))


def WeightedFScore(beta: float = 1.0, initial_category_index: int = 0) -> Layer:
    """`MacroAveragedFScore`, in which a class counts as often as it is the label."""
    return Fn("WeightedFScore", partial(_f_score, beta, initial_category_index, True))


def _opaque(name: str, *layers: Layer) -> Layer:
    return Serial(*layers, name=name, sublayers_to_print=[])


def _with_mean(name: str, *layers: Layer) -> Layer:
    return _opaque(name, *layers, Fn("_WeightedMean", _weighted_mean))


def _CrossEntropy() -> Layer:
    return Fn("_CrossEntropy", partial(_cross_entropy, None))


def _BinaryCrossEntropy() -> Layer:
    return Fn("_BinaryCrossEntropy", _binary_cross_entropy)


def _sequence_accuracy(logits: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> Array:
    return _share_of_sequences(_hits(jnp.argmax(logits, -1), labels), weights)


def _share_of_sequences(hits: Array, weights: ArrayLike) -> Array:
    _check_weights(weights, hits)
    fine = (hits != 0) | jnp.equal(weights, 0)
    return jnp.mean(jnp.all(fine, tuple(range(1, fine.ndim))).astype(jnp.float32))


def _f_score(beta: float, first: int, weighted: bool, logits: ArrayLike, labels: Array) -> Array:
    *rows, classes = jnp.shape(logits)
    _check_labels(labels, tuple(rows))
    guessed, true = (
        one_hot(jnp.broadcast_to(x, rows).ravel(), classes)[:, first:]
        for x in (jnp.argmax(logits, -1), labels)
    )
    hits, support = (guessed * true).sum(0), true.sum(0)
    scores = (1 + beta**2) * hits / jnp.where(hits > 0, beta**2 * support + guessed.sum(0), 1)
    return _weighted_mean(scores, support) if weighted else jnp.mean(scores)


def _accuracy(logits: ArrayLike, labels: ArrayLike) -> Array:
    return jnp.mean(_hits(jnp.argmax(logits, -1), labels))


def _weighted_accuracy(logits: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> Array:
    return _weighted_mean(_hits(jnp.argmax(logits, -1), labels), weights)


def _category_loss(smoothing: float | None, logits: ArrayLike, labels: ArrayLike) -> Array:
    return jnp.mean(_cross_entropy(smoothing, nn.log_softmax(_wide(logits)), labels))


def _weighted_loss(
    smoothing: float | None, cutoff: float, logits: ArrayLike, labels: ArrayLike, weights: ArrayLike
) -> Array:
    losses = _cross_entropy(smoothing, nn.log_softmax(_wide(logits)), labels)
    return _weighted_mean(jnp.maximum(losses, cutoff) - cutoff if cutoff > 0 else losses, weights)


def _binary_loss(logits: ArrayLike, targets: ArrayLike) -> Array:
    losses = sigmoid_binary_cross_entropy(_wide(logits), targets)
    return to_dtype(jnp.mean(losses), jnp.result_type(as_float(logits), targets))


def _binary_cross_entropy(probabilities: ArrayLike, targets: ArrayLike) -> Array:
    p, share = _wide(probabilities), _wide(targets)
    _check_labels(targets, p.shape)
    return -(weighted(share, jnp.log(p)) + weighted(1 - share, jnp.log1p(-p)))


def _huber(error: Array) -> Array:
    return jnp.where(abs(error) < 1, error * error / 2, abs(error) - 0.5)


def _regression_loss(
    penalty: Callable[[Array], Array], outputs: ArrayLike, targets: ArrayLike, weights: ArrayLike
) -> Array:
    shapes = [jnp.shape(x) for x in (outputs, targets, weights)]
    if len(set(shapes)) > 1:
        raise ShapeError(f"The outputs, targets and weights must have one shape, not {shapes}.")
    loss = _weighted_mean(penalty(_wide(outputs) - _wide(targets)), weights)
    return to_dtype(loss, jnp.result_type(outputs, targets, weights, 1.0))


def _weighted_mean(values: Array, weights: ArrayLike) -> Array:
    shares = _wide(weights)
    total = jnp.where(jnp.any(shares), jnp.sum(shares), 1)  # a batch may be all padding
    return _weighted_sum(values, shares) / total


def _weighted_sum(values: ArrayLike, weights: ArrayLike) -> Array:
    _check_weights(weights, values)
    return jnp.sum(weighted(_wide(weights), jnp.asarray(values)))


def _check_weights(weights: ArrayLike, values: ArrayLike) -> None:
    both = jnp.broadcast_shapes(jnp.shape(values), jnp.shape(weights))
    if math.prod(both) > max(jnp.size(values), jnp.size(weights)):  # both would stretch
        raise ShapeError(
            f"The values need weights of shape {jnp.shape(values)}, not {jnp.shape(weights)}. "
            "Reshape them."
        )


def _wide(x: ArrayLike) -> Array:
    return widened(as_float(x))


def _hits(guesses: ArrayLike, labels: ArrayLike) -> Array:
    _check_labels(labels, jnp.shape(guesses))
    return jnp.equal(guesses, widened(jnp.asarray(labels))).astype(jnp.float32)


def _cross_entropy(smoothing: float | None, log_probabilities: Array, labels: ArrayLike) -> Array:
    *rows, classes = jnp.shape(log_probabilities)
    _check_labels(labels, tuple(rows))
    targets = one_hot(widened(jnp.asarray(labels)), classes)
    if smoothing:
        if not 0 <= smoothing <= 1:
            raise ValueError(f"`label_smoothing` is a share, from 0 to 1, not {smoothing}.")
        targets = targets * (1 - smoothing) + smoothing / classes
    return -jnp.sum(weighted(targets, log_probabilities), axis=-1)


def _check_labels(labels: ArrayLike, shape: Shape) -> None:
    """Labels may broadcast, but not the outputs: `[N, 1]` against `[N]` would score every pair."""
    if math.prod(jnp.broadcast_shapes(jnp.shape(labels), shape)) != math.prod(shape):
        raise ShapeError(
            f"The outputs need labels of shape {shape}, not {jnp.shape(labels)}. Reshape them."
        )
