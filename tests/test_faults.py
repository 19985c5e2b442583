"""`tox -e faults` is slow, so this sees to it that its changes to the source still apply."""

import pytest
from faults.semantic_faults import FAULTS, mutated


@pytest.mark.parametrize("fault", FAULTS)
def test_a_semantic_fault_still_applies(fault):
    path, text = mutated(fault)
    compile(text, path, "exec")
