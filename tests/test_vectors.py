"""Vectors come back as they were saved, and the model cases notice a model that is wrong."""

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


@pytest.mark.parametrize(
    ("name", "change", "clause"),
    [
        ("BatchNorm", lambda right: lambda *a, **k: right(*a, **k, eps=1e-4), "MODEL-2"),
        ("adam", lambda right: lambda *a, **k: right(*a, **k, b2=0.99), "MODEL-3"),
    ],
    ids=["batch norm's eps", "adam's b2"],
)
def test_the_bounds_are_tight_enough_to_catch(monkeypatch, name, change, clause):
    home = refnn if hasattr(refnn, name) else refnn.optim
    monkeypatch.setattr(home, name, change(getattr(home, name)))
    report = conformance.run("reference", k=clause)
    assert any("out of bounds" in case.message for case in report.cases if not case.ok)
