"""The operation cases catch every faulty kernel."""

import re

import pytest
from kernel_faults import FAULTS, REFERENCE

from refnn import backends
from refnn.conformance.adapters import own_adapter
from refnn.conformance.plugin import Subject
from refnn.conformance.runner.suite import Collection

# A fault that merely raises has a slip of its own, and that it fails shows nothing.
COMPARED = re.compile(
    r"out of bounds|: got .*(not|expected) |type rule says|changed an argument|DID NOT RAISE"
)
OPERATIONS = Collection("test_operations.py", whole=False)


class Faulty(backends.Backend):
    """The reference, with one kernel replaced."""

    name = "faulty"

    def __init__(self, op, kernel):
        self.kernel = lambda name: kernel if name == op else REFERENCE.kernel(name)


def first_catch(suite, op, kernel):
    subject = Subject(Faulty(op, kernel), own_adapter(), seed=0)
    for case in suite.cases:
        if op in case.operations:
            (verdict,) = suite.run([case], subject)
            if verdict.outcome == "failed" and COMPARED.search(verdict.message):
                return case.id
    return None


@pytest.fixture(scope="module")
def catches(request):
    """The case that catches each selected fault. Collecting the cases once saves minutes."""
    items = [item for item in request.session.items if item.function is test_a_case_catches]
    names = [item.callspec.params["fault"] for item in items]
    catch_all = lambda suite: {name: first_catch(suite, *FAULTS[name]) for name in names}
    return OPERATIONS.use(catch_all)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_case_catches(fault, catches):
    assert catches[fault], "It survives. Add a sample that shows it to the operation's recipe."
    print(f"caught by {catches[fault]}")


def test_a_right_kernel_is_not_caught():
    catch = lambda suite: first_catch(suite, "exp", REFERENCE.kernel("exp"))
    assert OPERATIONS.use(catch) is None
