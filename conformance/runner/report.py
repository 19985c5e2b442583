"""A report is the outcome of each case on each target, and all that is needed to repeat the run."""

import json
import platform
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from importlib.metadata import version
from xml.etree import ElementTree

from refnn.conformance.clauses import SPEC_VERSION
from refnn.conformance.runner.results import OUTCOMES, Result, printable
from refnn.ops import catalog
from refnn.version import __version__


@dataclass(frozen=True)
class Report:
    """What `run` found.

    `targets` describes each backend or adapter that was checked, and `unavailable` says of each
    backend that was left out why it can't run here.
    """

    seed: int
    targets: dict[str, str]
    unavailable: dict[str, str]
    environment: dict[str, str]
    cases: tuple[Result, ...]

    @property
    def ok(self) -> bool:
        """Whether every target conforms."""
        return all(case.ok for case in self.cases)

    @property
    def summary(self) -> dict[str, int]:
        """How many cases had each outcome."""
        counts = Counter(case.outcome for case in self.cases)
        return {outcome: counts[outcome] for outcome in OUTCOMES}

    @property
    def failures(self) -> list[Result]:
        """The cases that fail the run, in the order that best points at the fault.

        One wrong kernel also breaks every composite, gradient and model that uses it. So operation
        cases come first, one for each operation before any has a second; primitives come before
        composites; and the operation that fails the largest share of its cases leads.
        """
        by_operation: dict[tuple[str, ...], list[Result]] = defaultdict(list)
        for case in self.cases:
            by_operation[case.target, *case.operations].append(case)
        primitives = {name for name, operation in catalog().items() if operation.definition is None}
        ranked = []
        for group in by_operation.values():
            failures = [case for case in group if not case.ok]
            for place, case in enumerate(failures):
                rank = (
                    case.outcome != "failed",
                    not case.operations,
                    place,
                    primitives.isdisjoint(case.operations),
                    -len(failures) / len(group),
                )
                ranked.append((rank, case))
        return [case for _, case in sorted(ranked, key=lambda pair: pair[0])]

    def to_html(self) -> str:
        """The report as one web page, which needs no other file."""
        from refnn.conformance.runner.html import render  # Jinja is slow to import

        return render(self)

    def to_json(self) -> str:
        """The report as a JSON document. It has no timings, so one seed gives one text."""
        head = {"version": __version__, "spec_version": SPEC_VERSION, "summary": self.summary}
        body = asdict(self)
        for case in body["cases"]:
            del case["seconds"]
        return json.dumps(head | body, indent=1) + "\n"

    def to_junit(self) -> str:
        """The report as JUnit XML, with a test suite for each target."""
        root = ElementTree.Element("testsuites", name="refnn conformance")
        root.extend(self._junit_suite(target) for target in self.targets)
        ElementTree.indent(root)
        document = ElementTree.tostring(root, encoding="unicode")
        return f'<?xml version="1.0" encoding="utf-8"?>\n{printable(document)}\n'

    def _junit_suite(self, target: str) -> ElementTree.Element:
        cases = [case for case in self.cases if case.target == target]
        suite = ElementTree.Element(
            "testsuite",
            name=target,
            tests=str(len(cases)),
            failures=str(sum(not case.ok for case in cases)),
            errors="0",
            skipped=str(sum(case.ok and case.outcome != "passed" for case in cases)),
            time=f"{sum(case.seconds for case in cases):.3f}",
        )
        properties = ElementTree.SubElement(suite, "properties")
        for name, value in {"seed": str(self.seed), **self.environment}.items():
            ElementTree.SubElement(properties, "property", name=name, value=value)
        suite.extend(map(_junit_case, cases))
        return suite


def _junit_case(case: Result) -> ElementTree.Element:
    element = ElementTree.Element(
        "testcase",
        classname=f"{case.target}.{case.chapter}",
        name=case.id,
        time=f"{case.seconds:.3f}",
    )
    if case.outcome != "passed":
        verdict = ElementTree.SubElement(
            element,
            "skipped" if case.ok else "failure",
            type=case.outcome,
            message=case.message.partition("\n")[0],
        )
        verdict.text = "\n".join(filter(None, [", ".join(case.clauses), case.message, case.rerun]))
    return element


def versions() -> dict[str, str]:
    """The versions of refnn and of all that its results depend on."""
    libraries = {name: version(name) for name in ("numpy", "scipy", "ml_dtypes", "pytest", "rich")}
    system = {"python": platform.python_version(), "platform": platform.platform()}
    return {"refnn": __version__, **libraries, **system}
