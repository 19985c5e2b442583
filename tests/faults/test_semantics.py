"""The semantic cases catch every faulty behaviour."""

import contextvars
import re
import subprocess
import sys

import pytest
import semantic_faults
from semantic import FAULTS, NO_FAULT, planted

from refnn import backends
from refnn.conformance.adapters import own_adapter
from refnn.conformance.plugin import Subject
from refnn.conformance.runner.suite import Collection

# A fault that raises in its own code has a slip, and that it fails shows nothing.
SLIP = re.compile(r"\nat (\w+_faults|seams)\.py:.*$")
FILES = sorted({fault.cases for fault in FAULTS.values()})


def first_failure(suite, cases):
    """Return the first case that fails and its message, or None."""
    subject = Subject(backends.get("reference"), own_adapter(), seed=0)
    for case in cases:
        # In a context of its own, since a fault may leave a scope open.
        (verdict,) = contextvars.copy_context().run(list, suite.run([case], subject))
        if verdict.outcome == "failed":
            return case, verdict.message
    return None


def catch(suite, fault):
    """Return the first failure under a fault, and that case's failure once the fault is gone."""
    with planted(fault):
        failure = first_failure(suite, suite.cases)
    return failure, failure and first_failure(suite, failure[:1])


@pytest.fixture(scope="module")
def catches(request):
    """What catches each selected fault. Collecting each file of cases once saves minutes."""
    items = [item for item in request.session.items if item.function is test_a_case_catches]
    names = [item.callspec.params["fault"] for item in items]

    def catch_all(file):
        own = [name for name in names if FAULTS[name].cases == file]
        each = lambda suite: {name: catch(suite, name) for name in own}
        return Collection(file, whole=False).use(each) if own else {}

    return {name: found for file in FILES for name, found in catch_all(file).items()}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_case_catches(fault, catches):
    failure, without_it = catches[fault]
    assert failure, "It survives. Add a case that shows it."
    case, message = failure
    assert not without_it, f"{case.id} fails with no fault too: {without_it[1]}"
    assert case.clauses and not SLIP.search(message), message
    print(f"caught by {case.id}\n{message}")


@pytest.mark.parametrize("file", FILES)
def test_wrappers_with_no_fault_are_not_caught(file):
    failure, _ = Collection(file, whole=False).use(lambda suite: catch(suite, NO_FAULT))
    assert not failure, f"{failure[0].id}: {failure[1]}"


@pytest.mark.parametrize(("fault", "status"), [("getters run in reverse", 1), (NO_FAULT, 0)])
def test_a_fault_can_be_tried_by_hand(fault, status):
    command = [sys.executable, semantic_faults.__file__, fault, "-k", "test_interceptors.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "passed" in done.stdout, done.stdout + done.stderr
