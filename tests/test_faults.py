"""`tox -e faults` is slow, so this sees to it that the seams of its faults are still there."""

import pytest
from faults.semantic import FAULTS, NO_FAULT, planted
from faults.semantic.seams import Fault

import refnn as hk
from refnn.conformance.plugin import CASES
from refnn.modules import module, naming


@pytest.mark.parametrize("fault", FAULTS)
def test_a_semantic_fault_still_has_its_seam(fault):
    with planted(fault):
        assert (CASES / FAULTS[fault].cases).exists()


@pytest.mark.parametrize(
    ("fault", "name"), [("acronyms aren't split", "rnncell"), (NO_FAULT, "rnn_cell")]
)
def test_a_fault_holds_for_its_block_alone(fault, name):
    class RNNCell(hk.Module):
        pass

    real = naming.snake_case
    with planted(fault), hk.new_context():
        assert RNNCell().name == name
    assert naming.snake_case is module.snake_case is real


@pytest.mark.parametrize(
    ("interceptor", "seam", "error"),
    [
        (lambda take, keys, num: (), (hk.PRNGSequence, "gone"), AttributeError),
        (lambda take, keys, num: (), (hk.PRNGSequence.take,), LookupError),
        (lambda take, keys: (), (hk.PRNGSequence, "take"), TypeError),
        (lambda take, keys, num, gone: (), (hk.PRNGSequence, "take"), TypeError),
    ],
)
def test_a_seam_that_has_changed_is_refused(interceptor, seam, error, monkeypatch):
    monkeypatch.setitem(FAULTS, "stale", Fault("test_keys.py", interceptor, seam))
    with pytest.raises(error), planted("stale"):
        pass
