"""The catalog of the composition cases has every layer, and those cases notice a faulty one."""

import pytest

import refnn
from refnn import conformance
from refnn.conformance.cases.catalog import NAMES

# Base classes compute nothing, and the numbered ResNets only choose ResNet's arguments.
EXEMPT = {"Module", "RNNCore", *(f"ResNet{depth}" for depth in refnn.nets.ResNet.CONFIGS)}


def test_every_exported_module_is_in_the_catalog():
    exported = {name: getattr(home, name) for home in (refnn, refnn.nets) for name in home.__all__}
    layers = {n for n, x in exported.items() if isinstance(x, type) and issubclass(x, refnn.Module)}
    missing = layers - EXEMPT - {name.split()[0] for name in NAMES}
    assert not missing, "Give each of these a line in conformance/cases/catalog.py"


@pytest.mark.parametrize(
    ("fault", "clause"),
    [
        (lambda y: y + refnn.lax.stop_gradient(y) / 1000, "COMPOSE-5"),
        (lambda y: y + y.max() * 0, "COMPOSE-6"),
        (lambda y: y.astype("float32"), "COMPOSE-7"),
    ],
    ids=["a lost gradient", "needs a row", "forgets its dtype"],
)
def test_a_faulty_layer_fails(monkeypatch, fault, clause):
    right = refnn.Bias
    monkeypatch.setattr(refnn, "Bias", lambda: lambda x: fault(right()(x)))
    report = conformance.run("reference", k=f"test_composition.py and {clause} and Bias", workers=0)
    assert any(not case.ok for case in report.cases)
