"""Whole models against what Haiku and Optax made of them."""

import numpy as np
import pytest

from refnn.conformance import vectors
from refnn.conformance.cases.models import (
    ADAM_EPS,
    LEARNING_RATE,
    MODELS,
    STEPS,
    Framework,
    Training,
    flatten,
    unflatten,
)
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_within, ulps


@pytest.fixture(scope="module", params=list(MODELS))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def recorded(name):
    return unflatten(vectors.load(f"model_{name}"))


@pytest.fixture(scope="module", params=["eager", "jit"])
def training(request, name, hk, jax, jnp, optax):
    return Training(MODELS[name], Framework(hk, jax, jnp, optax), jit=request.param == "jit")


@pytest.fixture(scope="module")
def steps(training, recorded):
    """For each step: what the subject makes of the recording's last step, and what Haiku made."""
    moments, pairs = training.optimizer.init(recorded["step_0"]["params"]), []
    for step in range(1, STEPS + 1):
        before, expected = recorded[f"step_{step - 1}"], recorded[f"step_{step}"]
        actual, moments = training.step(before, moments, training.key(step), recorded["batch"])
        pairs.append((actual, expected))
    return pairs


def rounding_bounds(name, expected):
    """For each array: half an epsilon a rounding, times the largest float of its module."""
    floats = {key: x for key, x in flatten(expected).items() if x.dtype.kind == "f"}
    largest = {}
    for key, x in floats.items():
        module = key.rpartition(":")[0]
        largest[module] = max(largest.get(module, 0), float(np.abs(x).max()))
    relative = MODELS[name].roundings * 2.0**-24
    return {key: relative * largest[key.rpartition(":")[0]] for key in floats}


def assert_all_within(actual, expected, bounds, what):
    """The names and dtypes must be the same. An array with no bound must be exact."""
    actual, expected = flatten(actual), flatten(expected)
    assert {key: np.dtype(x.dtype) for key, x in actual.items()} == {
        key: x.dtype for key, x in expected.items()
    }
    for key in expected:
        assert_within(actual[key], expected[key], bounds.get(key, 0), f"{what}, {key}")


def assert_within_rounding(name, actual, expected, part, what):
    actual, expected = actual[part], expected.get(part, {})
    assert_all_within(actual, expected, rounding_bounds(name, expected), f"{part} of {what}")


@clause("MODEL-1")
def test_initial_weights_and_state(name, training, recorded):
    actual, expected = training.init(training.key(0), recorded["batch"]["x"]), recorded["step_0"]
    bounds = {key: ulps(x, x.dtype, 8) for key, x in flatten(expected["params"]).items()}
    assert_all_within(actual["params"], expected["params"], bounds, "initial params")
    assert_within_rounding(name, actual, expected, "state", "init")


@clause("MODEL-2")
@pytest.mark.parametrize("part", ["outputs", "state", "gradients"])
def test_training_pass(name, steps, part):
    for step, (actual, expected) in enumerate(steps, start=1):
        assert_within_rounding(name, actual, expected, part, f"step {step}")


@clause("MODEL-3")
def test_adam_steps(name, steps):
    slack = {}  # how far any gradient so far may be from the recorded one
    for step, (actual, expected) in enumerate(steps, start=1):
        gradients, params, bounds = flatten(expected["gradients"]), flatten(expected["params"]), {}
        for key, bound in rounding_bounds(name, gradients).items():
            slack[key] = max(slack.get(key, 0), bound)
            direction = 3 * slack[key] / (np.abs(gradients[key]) / 2 + ADAM_EPS) + 2.0**-14
            bounds[key] = LEARNING_RATE * direction + ulps(params[key], np.float32, 1)
        assert_all_within(actual["params"], params, bounds, f"params after step {step}")


@clause("MODEL-4")
def test_evaluation(name, training, recorded):
    logits = training.evaluate(recorded[f"step_{STEPS}"], recorded["batch"]["x"])
    actual, expected = {"logits": logits}, {"logits": recorded["evaluation"]}
    assert_all_within(actual, expected, rounding_bounds(name, expected), "evaluation")


@clause("MODEL-5")
def test_training_from_the_seed_alone(name, training, recorded):
    _, *history = training.run(recorded["batch"])
    for step, actual in enumerate(history, start=1):
        expected = recorded[f"step_{step}"]["outputs"]
        bound = rounding_bounds(name, expected)["loss"]
        assert_within(actual["outputs"]["loss"], expected["loss"], bound, f"loss of step {step}")
