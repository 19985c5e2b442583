"""Which source implements a clause is found by running its cases, so the answer can't go stale."""

import inspect
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType, FrameType

from refnn import backends
from refnn.backends.reference import KERNELS
from refnn.conformance.adapters import own_adapter
from refnn.conformance.clauses import Clause
from refnn.conformance.plugin import Subject
from refnn.conformance.runner.suite import Case, Suite
from refnn.ops import catalog

MAX_CASES = 30

# Nearly every case makes arrays and trees on its way to what it is about.
_COMMONPLACE = ("refnn.numpy", "refnn.core.array", "refnn.core.operators", "refnn.tree")


def implementation(suite: Suite, clause: Clause, cases: Sequence[Case]) -> list[CodeType]:
    """Return the functions of refnn that are behind a clause, the most telling first."""
    words = re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", clause.text)))
    names = {word: len(words) - words.index(word) for word in words}  # the earlier, the weightier
    operations = [*dict.fromkeys(name for case in cases for name in case.operations)]
    if named := [name for name in names if name in operations]:
        return [*dict.fromkeys(map(_meaning, named))]

    scores: dict[CodeType, float] = defaultdict(float)
    for case in cases[:: -(-len(cases) // MAX_CASES) or 1]:
        for code, (module, direct) in _functions_run(suite, case).items():
            weight = names.get(code.co_qualname.removesuffix(".__init__").rpartition(".")[2], 0)
            score = direct + (2 + weight / len(words) if weight else 0)
            scores[code] += score / (10 if module.startswith(_COMMONPLACE) and not weight else 1)
    found = sorted((code for code in scores if scores[code]), key=lambda code: -scores[code])
    return found or [*dict.fromkeys(map(_meaning, operations))]


def _meaning(name: str) -> CodeType:
    """A composite's definition, or a primitive's reference kernel, or else its class."""
    op = catalog()[name]
    meaning = inspect.unwrap(op.definition or KERNELS[name])
    code: CodeType = getattr(meaning, "__code__", type(op).__init__.__code__)
    return code


def _functions_run(suite: Suite, case: Case) -> dict[CodeType, tuple[str, bool]]:
    """Each public function that ran, with its module, and whether the case itself called it."""
    found: dict[CodeType, tuple[str, bool]] = {}

    def module(frame: FrameType | None) -> str:
        return str(frame.f_globals.get("__name__")) if frame else ""

    def profile(frame: FrameType, event: str, _: object) -> None:
        code, home = frame.f_code, module(frame)
        ours = home.startswith("refnn.") and not home.startswith("refnn.conformance")
        written = (
            code.co_flags & inspect.CO_NEWLOCALS and "<" not in code.co_name + code.co_filename
        )
        if event == "call" and ours and written and not re.match("_[a-z]", code.co_name):
            direct = module(frame.f_back).startswith("refnn.conformance.cases.")
            found[code] = (home, direct or found.get(code, ("", False))[1])

    before = sys.getprofile(), threading.getprofile()
    sys.setprofile(profile)
    threading.setprofile(profile)
    try:
        [*suite.run([case], Subject(backends.get("reference"), own_adapter(), seed=0))]
    finally:
        sys.setprofile(before[0])
        threading.setprofile(before[1])
    return found
