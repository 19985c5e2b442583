"""Whole networks of stack layers against what Trax made of them."""

import numpy as np
import pytest

from refnn.conformance import vectors
from refnn.conformance.cases.stack_models import MODELS, Run, by_path, outline
from refnn.conformance.clauses import clause
from refnn.conformance.compare import assert_within, ulps

every_model = pytest.mark.parametrize("name", list(MODELS))
decoders = pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].decodes])


@pytest.fixture
def recorded(name):
    return vectors.load(f"stack_{name}")


@pytest.fixture(params=["eager", "jit"])
def run(request, name, recorded, tl, jax):
    wrap = jax.jit if request.param == "jit" else lambda f: f
    return Run(MODELS[name], tl, jax, recorded["x"], wrap)


def refilled(tree, path, recorded):
    """`tree` with the recorded arrays in place of its own."""
    if isinstance(tree, tuple | list):
        return tuple(refilled(child, f"{path}:{i}", recorded) for i, child in enumerate(tree))
    return recorded[path]


def recorded_weights(run, recorded):
    return refilled(run.initialized("train").weights, "weights", recorded)


def paired(part, tree, recorded):
    """Each array of `tree` with its path and its recording, once the nesting is seen to agree."""
    assert outline(tree) == recorded[f"outline of {part}"].tobytes().decode()
    return [(path, x, recorded[path]) for path, x in by_path(tree, part).items()]


def assert_within_rounding(name, part, tree, recorded):
    """The bound is half an epsilon a rounding, times the largest float in the array's tuple."""
    triples = paired(part, tree, recorded)
    floats = {path: x for path, _, x in triples if x.dtype.kind == "f"}
    for path, actual, expected in triples:
        siblings = [x for at, x in floats.items() if at.split(":")[:-1] == path.split(":")[:-1]]
        scale = max(np.abs(x).max() for x in siblings) if path in floats else 0
        assert_within(actual, expected, MODELS[name].roundings * 2.0**-24 * scale, path)


@clause("TL-24")
@every_model
def test_initial_weights_and_state(name, recorded, tl, jax):
    network = Run(MODELS[name], tl, jax, recorded["x"]).initialized("train")
    for path, actual, expected in paired("weights", network.weights, recorded):
        assert_within(actual, expected, ulps(expected, np.float32, 8), path)
    for path, actual, expected in paired("initial_state", network.state, recorded):
        assert_within(actual, expected, 0, path)


@clause("TL-25")
@every_model
def test_training_and_evaluation(name, run, recorded):
    weights = recorded_weights(run, recorded)
    results = run.train(weights, recorded["labels"])
    for part in ("outputs", "state", "gradients"):
        assert_within_rounding(name, part, results[part], recorded)
    logits = run.evaluate(weights, refilled(results["state"], "state", recorded))
    assert_within_rounding(name, "evaluation", logits, recorded)


@clause("TL-26")
@decoders
def test_decoding(name, run, recorded):
    assert_within_rounding(name, "decoding", run.decode(recorded_weights(run, recorded)), recorded)
