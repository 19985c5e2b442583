"""Vectors come back as they were saved, and the model cases notice a model that is wrong."""

from functools import partial

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from ml_dtypes import bfloat16

import refnn
from refnn import conformance
from refnn.conformance import vectors
from refnn.conformance.compare import assert_identical


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "FOLDER", tmp_path)
    return tmp_path


def test_round_trip(folder):
    arrays = {
        "a/~/transposed": np.arange(6).reshape(2, 3).T,
        "scalar": np.float32(3),
        "short": np.array([1.5, np.nan], bfloat16),
        "empty": np.ones((0, 2), bool),
    }
    vectors.save("set", arrays, {"jax": "1.2"})
    loaded = vectors.load("set")
    assert loaded.keys() == arrays.keys()
    for name in arrays:
        assert_identical(loaded[name], arrays[name], name)
    with safetensors.safe_open(folder / "set.safetensors", "numpy") as file:
        assert file.metadata() == {"format_version": "1", "jax": "1.2"}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (safetensors.numpy.save({}, {"format_version": "2"}), "format 2.*Upgrade refnn"),
        (safetensors.numpy.save({"x": np.ones(1)}), "no format version"),
        (safetensors.numpy.save({"x": np.ones(1)}, {"format_version": "1"})[:-1], "damaged"),
    ],
    ids=["newer", "foreign", "truncated"],
)
def test_a_file_that_cannot_be_read(folder, contents, message):
    (folder / "set.safetensors").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        vectors.load("set")


def test_an_unknown_name():
    with pytest.raises(FileNotFoundError, match="'mlp'.*model_mlp"):
        vectors.load("mlp")


def assert_caught(backend, clause, model):
    report = conformance.run(
        [backend], k=f"test_models.py and {clause} and eager and {model}", workers=0
    )
    assert any("out of bounds" in case.message for case in report.cases if not case.ok)


@pytest.mark.parametrize(
    ("model", "clause", "home", "name", "wrong"),
    [
        ("mlp", "MODEL-2", refnn, "BatchNorm", {"eps": 1e-4}),
        ("cnn", "MODEL-2", refnn, "BatchNorm", {"eps": 1e-4}),
        ("transformer", "MODEL-2", refnn, "LayerNorm", {"eps": 1e-4}),
        ("resnet", "MODEL-2", refnn.nets, "ResNet", {"bn_config": {"eps": 1e-4}}),
        ("mlp", "MODEL-3", refnn.optim, "adam", {"b2": 0.99}),
    ],
)
def test_the_bounds_catch_a_wrong_constant(monkeypatch, model, clause, home, name, wrong):
    monkeypatch.setattr(home, name, partial(getattr(home, name), **wrong))
    assert_caught("reference", clause, model)


@pytest.mark.parametrize(
    ("model", "faulty"),
    [("cnn", "conv"), ("transformer", "exp"), ("lstm", "tanh"), ("resnet", "conv_weight_grad")],
)
def test_the_bounds_catch_a_kernel_that_is_a_thousandth_off(model, faulty):
    class Skewed(refnn.backends.Backend):
        name = "skewed"

        def kernel(self, op):
            right = refnn.backends.get("reference").kernel(op)
            return (
                (lambda *args, **params: right(*args, **params) * 1.001) if op == faulty else right
            )

    assert_caught(Skewed(), "MODEL-2", model)
