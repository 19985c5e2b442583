"""The runner deals the cases out to workers, and turns their verdicts into a report."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from refnn.backends import Backend
from refnn.conformance.adapters import Adapter
from refnn.conformance.runner import known as known_files
from refnn.conformance.runner.errors import UsageError, suggestion
from refnn.conformance.runner.known import Entry
from refnn.conformance.runner.report import Report, Result, versions
from refnn.conformance.runner.suite import Case, Suite, Verdict, located, with_suite
from refnn.conformance.runner.targets import Target, find_targets
from refnn.conformance.runner.workers import Lost, Work, apart, distribute, usual_count
from refnn.ops import catalog

Progress = Callable[[Result, int], object]
File = str | os.PathLike[str]

TIMEOUT = 60.0
MAX_HINTS = 5  # since each is a search through all the ids
BATCH = 200  # cases of one file that run in a row, and share its fixtures


def run(
    backends: Iterable[str | Backend] | str | Backend | None = None,
    *,
    adapter: str | Adapter | None = None,
    k: str = "",
    seed: int = 0,
    strict: bool = False,
    known: Iterable[File] | File = (),
    workers: int | None = None,
    timeout: float = TIMEOUT,
    fail_fast: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Run the conformance cases, as `refnn conform` does, and print nothing.

    Args:
        backends: Names, "module:attribute" strings or instances. By default, all that can run.
        adapter: A framework to give the semantic cases to, in the same three forms.
        k: A case's id, a clause's id, a pattern with `*`, or an expression as for pytest's `-k`.
        seed: Seeds the cases' random inputs.
        strict: Whether what is not implemented fails the run. On a built-in backend it does.
        known: TOML files that list the cases that are expected to fail.
        workers: How many processes run the cases. With 0 they run in this one, where a crash or
            a hang ends the run. The default is one for each core, or 0 if this process has
            imported CuPy, JAX, TensorFlow or PyTorch, which don't survive a fork.
        timeout: The seconds after which a case counts as hung.
        fail_fast: Whether to stop at the first case that fails the run.
        progress: Called after each case with its result and the number of cases for its target.

    Raises:
        ValueError: A name is unknown, a number or a known file is wrong, or `k` selects no case.
        BackendUnavailableError: A backend or adapter that was named can't run on this machine.

    >>> run("cpu", k="test_scopes.py").ok
    True
    """
    workers = usual_count() if workers is None else workers
    _check_numbers(seed, workers, timeout)
    if isinstance(backends, str | Backend):
        backends = [backends]
    files = [os.fspath(x) for x in ([known] if isinstance(known, str | os.PathLike) else known)]
    entries = [entry for file in files for entry in known_files.read(file)]
    targets, unavailable = find_targets(backends, adapter, lambda f: apart(f, workers, timeout))
    if targets[0].facts.known:
        entries += known_files.read(targets[0].facts.known)

    plan = _Plan(targets, k, seed, strict, files, entries, workers, timeout, fail_fast, progress)
    results = with_suite(plan.carry_out, k, whole=bool(entries))
    descriptions = {target.name: target.facts.description for target in targets}
    environment = versions() | dict(targets[0].facts.versions)
    return Report(seed, descriptions, unavailable, environment, tuple(results))


def _check_numbers(seed: int, workers: int, timeout: float) -> None:
    for name, number in [("seed", seed), ("number of workers", workers)]:
        if not isinstance(number, int) or number < 0:
            raise UsageError(f"The {name} must be an integer from 0 up, not {number!r}.")
    if not 0 < timeout <= math.inf:
        raise UsageError(f"The time limit must be above 0 seconds, not {timeout!r}.")
    if workers and not hasattr(os, "fork"):
        raise UsageError("This system can't fork, so the number of workers must be 0.")


class _Task(NamedTuple):
    place: int  # in the report
    target: Target
    case: Case
    listing: Entry | None


@dataclass
class _Plan:
    targets: list[Target]
    k: str
    seed: int
    strict: bool
    files: list[str]
    entries: list[Entry]
    workers: int
    timeout: float
    fail_fast: bool
    progress: Progress | None

    def carry_out(self, suite: Suite) -> list[Result]:
        tasks: list[_Task] = []
        stale: list[Result] = []
        totals = {}
        for target in self.targets:
            listings, unmatched = self._listings(suite, target)
            chosen = [case for case in suite.selected if target.takes(case)]
            if not chosen:
                raise UsageError(self._why_no_case(suite, target))
            tasks += [
                _Task(place, target, case, listings.get(case.id))
                for place, case in enumerate(chosen, len(tasks))
            ]
            stale += unmatched
            totals[target] = len(chosen)

        results = {}
        load = functools.partial(self._load, suite)
        with closing(distribute(load, _batches(tasks), self.workers, self.timeout)) as answers:
            for task, answer in answers:
                if isinstance(answer, Lost):
                    answer = Verdict("failed", located(answer.reason, answer.frames))
                result = results[task.place] = self._result(task, answer)
                if self.progress:
                    self.progress(result, totals[task.target])
                if self.fail_fast and not result.ok:
                    break
        return [*stale, *(results[place] for place in sorted(results))]

    def _load(self, suite: Suite) -> Work[_Task, Verdict]:
        subjects = {target: target.load(self.seed) for target in self.targets}
        return lambda batch: suite.attempt([task.case for task in batch], subjects[batch[0].target])

    def _listings(self, suite: Suite, target: Target) -> tuple[dict[str, Entry], list[Result]]:
        """The first entry that lists each case, and a failure for each pattern that lists none."""
        clauses = {case.id: case.clauses for case in suite.cases if target.takes(case)}
        listings: dict[str, Entry] = {}
        unmatched: list[Result] = []
        for entry in self.entries:
            if entry.target not in (None, target.name, *target.aliases, *target.arguments.values()):
                continue
            for pattern in entry.cases:
                found = known_files.matching(pattern, clauses)
                listings.update({id: entry for id in found if id not in listings})
                if not found:
                    message = f"No case of {target.name} matches this pattern."
                    near = suggestion(pattern, clauses) if len(unmatched) < MAX_HINTS else ""
                    message += near or " Mend it, or take it off the list."
                    id = f"{entry.file}: {pattern}"
                    unmatched.append(
                        Result(id, "known files", (), (), target.name, "failed", False, message)
                    )
        return listings, unmatched

    def _why_no_case(self, suite: Suite, target: Target) -> str:
        if suite.selected:
            which = f"that matches {self.k!r} " if self.k else ""
            return f"No case {which}is a semantic one in the chapters of {target.name}."
        names = {*catalog(), *(name for case in suite.cases for name in (case.id, *case.clauses))}
        repair = suggestion(self.k, names) or " Give a case's id, a clause's id or a word."
        return f"No case matches {self.k!r}.{repair}"

    def _result(self, task: _Task, verdict: Verdict) -> Result:
        _, target, case, listing = task
        outcome, message = verdict.outcome, verdict.message
        if listing:
            outcome, message = listing.apply(outcome, message)
        strict = self.strict or target.facts.built_in
        ok = outcome != "failed" and not (outcome == "not_implemented" and strict)
        options = ["--seed", str(self.seed), *(w for file in self.files for w in ("--known", file))]
        options += ["--strict"] * (outcome == "not_implemented")
        rerun = "" if ok else target.command(*options, "-k", case.id)
        about = (case.id, case.chapter, case.clauses, case.operations, target.name)
        return Result(*about, outcome, ok, message, rerun, verdict.bound_used, verdict.seconds)


def _batches(tasks: list[_Task]) -> Iterator[Sequence[_Task]]:
    for _, group in itertools.groupby(tasks, lambda task: (task.target, task.case.node.path)):
        row = list(group)
        yield from (row[start : start + BATCH] for start in range(0, len(row), BATCH))
