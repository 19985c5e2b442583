"""Optimizers and activations: the wording of errors, and that they reach the fusable composites."""

import pickle

import numpy as np
import pytest

import refnn
from refnn import nn, optim

X = np.ones((2, 3), np.float32)
PARAMS = {"layer": {"w": X, "b": X[0]}}


def operations(f, *args):
    return [step.op.name for step in refnn.make_program(f)(*args).equations]


def update(optimizer, gradients=PARAMS):
    return optimizer.update(gradients, optimizer.init(PARAMS))


@pytest.mark.parametrize(
    ("mistake", "repair"),
    [
        (lambda: update(optim.adamw(0.1)), r"update\(gradients, state, params\)"),
        (lambda: optim.adam(0.1).update(optim.adam(0.1).init(PARAMS), PARAMS), "The order is"),
        (lambda: optim.adam(0.1).update(X, optim.sgd(0.1).init(X)), "ScaleByAdamState"),
        (
            lambda: update(optim.adam(0.1), {"layer": {"w": X.T, "b": X[0]}}),
            r"updates\['layer'\]\['w'\] has the shape \(3, 2\), but its parameter has \(2, 3\)",
        ),
        (lambda: optim.apply_updates(PARAMS, update(optim.sgd(0.1))), "same structure"),
        (lambda: optim.clip_by_global_norm(-1), "zero or more"),
        (lambda: optim.chain(optim.adam), r"adam\(1e-3\)"),
        (lambda: optim.adam("0.1"), "a number or a schedule"),
        (lambda: optim.scale_by_schedule(0.1), "use `scale`"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 9, 5), "counts the warm-up"),
        (lambda: optim.softmax_cross_entropy(X, [0, 1]), "with_integer_labels"),
        (lambda: optim.softmax_cross_entropy_with_integer_labels(X, X), "one-hot"),
        (lambda: optim.softmax_cross_entropy_with_integer_labels([0, 1], X), "first argument"),
        (lambda: optim.softmax_cross_entropy_with_integer_labels(X, [[0], [1]]), r"shape \(2,\)"),
        (lambda: nn.softmax(X, where=X), "mask != 0"),
        (lambda: nn.one_hot([0], -1), "negative"),
    ],
)
def test_errors_name_the_repair(mistake, repair):
    with pytest.raises((TypeError, ValueError), match=repair):
        mistake()


def test_adam_is_one_composite_a_leaf_and_corrects_once_a_step():
    optimizer = optim.adam(0.1)
    names = operations(optimizer.update, PARAMS, optimizer.init(PARAMS))
    assert (names.count("adam_update"), names.count("power")) == (2, 2)


@pytest.mark.parametrize("name", ["relu", "gelu", "softmax"])
def test_an_activation_is_its_composite(name):
    assert operations(getattr(nn, name), X) == [name]


def test_cross_entropy_is_its_composite():
    loss = optim.softmax_cross_entropy_with_integer_labels
    assert operations(loss, X, np.int32([0, 1])) == ["softmax_cross_entropy"]


def test_a_pickled_state_resumes():
    optimizer = optim.adamw(optim.linear_schedule(1, 0, 4), mask={"layer": {"w": True, "b": False}})
    _, state = optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)
    restored = pickle.loads(pickle.dumps(refnn.device_get(state)))
    straight, resumed = (optimizer.update(PARAMS, s, PARAMS) for s in (state, restored))
    assert resumed[1][0].count == 2
    assert all(refnn.tree.leaves(refnn.tree.map(np.array_equal, straight, resumed)))
