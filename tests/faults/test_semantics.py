"""The semantic cases catch every faulty change to refnn's source."""

import json
import re
import subprocess
import sys

import pytest
import semantic_faults
from semantic_faults import FAULTS

# A fault that does this has a slip of its own, and that it fails shows nothing.
SLIP = re.compile(r"NameError|UnboundLocalError|SyntaxError|ImportError|Crashed|Hung")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_case_catches(fault, tmp_path):
    report = tmp_path / "report.json"
    options = ["-k", FAULTS[fault][0], "--fail-fast", "--workers", "1", "--json", report]
    command = [sys.executable, semantic_faults.__file__, fault, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert report.exists(), done.stderr
    case = json.loads(report.read_text())["cases"][-1]
    assert case["outcome"] == "failed", "It survives. Add a case that shows it."
    assert case["clauses"] and not SLIP.search(case["message"]), case["message"]
    print(f"caught by {case['id']}")
