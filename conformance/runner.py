"""The runner collects the cases once, with pytest, and runs them on each backend in turn.

pytest runs in this process, so that a backend can be any object, but is sealed off from the
caller's configuration, plugins and scopes: the verdict depends on the arguments alone.
"""

import contextvars
import io
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

from refnn.backends import Backend, BackendUnavailableError, get, names
from refnn.backends.registry import BUILT_IN
from refnn.conformance import plugin
from refnn.conformance.adapters import Adapter, own_adapter
from refnn.conformance.clauses import read_clauses
from refnn.conformance.plugin import CASES, SUBJECT, MissingKernel, Subject, case_id, marked
from refnn.conformance.report import Outcome, Report, Result, versions

Progress = Callable[[Result, int], object]

_UNUSED_PLUGINS = (
    "cacheprovider",
    "doctest",
    "faulthandler",
    "junitxml",
    "logging",
    "stepwise",
    "threadexception",
    "unraisableexception",
)


class UsageError(ValueError):
    """The run that was asked for can't be made."""


def run(
    backends: Iterable[str | Backend] | str | Backend | None = None,
    *,
    adapter: Adapter | None = None,
    k: str = "",
    seed: int = 0,
    strict: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Run the conformance cases, as `refnn conform` does, and print nothing.

    Args:
        backends: Names, "module:attribute" strings or instances. By default, all that can run.
        adapter: The framework that the cases are given. By default, refnn.
        k: A case's id, a clause's id, or else an expression as for pytest's `-k`.
        seed: Seeds the cases' random inputs.
        strict: Whether a primitive with no kernel fails the run. On a built-in backend it does.
        progress: Called after each case with its result and the number of cases for each backend.

    Raises:
        ValueError: A backend is unknown, the seed is negative, or `k` selects no case.
        BackendUnavailableError: A backend that was named can't run on this machine.
    """
    if not isinstance(seed, int) or seed < 0:
        raise UsageError(f"The seed must be an integer from 0 up, not {seed!r}.")
    if isinstance(backends, str | Backend):
        backends = [backends]
    runnable, unavailable = _survey() if backends is None else (backends, {})
    framework = adapter or own_adapter()
    targets: dict[str, _Target] = {}
    for given in runnable:
        backend = _find(given)
        if all(backend is not target.subject.backend for target in targets.values()):
            name = _unique(backend.name, targets)
            built_in = backend.name in BUILT_IN and backend is get(backend.name)
            # An instance or an adapter can't be named in a command.
            argument = given if isinstance(given, str) and adapter is None else None
            subject = Subject(backend, framework, seed)
            targets[name] = _Target(name, subject, strict or built_in, argument)
    if not targets:
        raise UsageError("There is no backend to check. Name one, or pass None for all.")

    session = _Session(list(targets.values()), k, progress)
    contextvars.Context().run(_run_pytest, session)
    if not session.results:
        raise UsageError(f"No case matches {k!r}. Give a case's id, a clause's id or a word.")
    descriptions = {name: target.subject.backend.describe() for name, target in targets.items()}
    return Report(seed, descriptions, unavailable, versions(), tuple(session.results))


def _survey() -> tuple[list[str], dict[str, str]]:
    """The registered backends that can run here, and why the others can't."""
    runnable, unavailable = [], {}
    for name in names():
        try:
            _find(name)
        except BackendUnavailableError as error:
            unavailable[name] = str(error)
        else:
            runnable.append(name)
    return runnable, unavailable


def _find(given: str | Backend) -> Backend:
    try:
        return get(given)
    except BackendUnavailableError:
        raise
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from error
    except Exception as error:  # the backend's own module or constructor is at fault
        raise BackendUnavailableError(f"Loading {given} raised {_explain(error)}") from error


def _unique(name: str, taken: Iterable[str]) -> str:
    """A subclass inherits its parent's name, yet needs a column of its own."""
    return _unique(name + "'", taken) if name in taken else name


@dataclass(frozen=True)
class _Target:
    name: str
    subject: Subject
    strict: bool
    argument: str | None  # what to write after --backend

    def command(self, case: str, outcome: Outcome) -> str:
        if self.argument is None:
            return ""
        words = ["refnn", "conform", "--backend", self.argument, "--seed", str(self.subject.seed)]
        if outcome == "not_implemented":
            words.append("--strict")
        return shlex.join([*words, "-k", case])


class _Session:
    """The pytest hooks that select the cases, run them and note their outcomes."""

    def __init__(self, targets: list[_Target], k: str, progress: Progress | None) -> None:
        self.targets, self.k, self.progress = targets, k, progress
        self.results: list[Result] = []
        self._chapters = {clause.id: clause.chapter for clause in read_clauses()}
        self._broken_files: list[tuple[pytest.Collector, pytest.CallInfo[object]]] = []
        self._phases: list[pytest.CallInfo[object]] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        # As a substring, GET-1 would select GET-10 too, so an id is matched whole.
        exact = [item for item in items if self.k in (case_id(item), *marked(item, "clause"))]
        if exact:
            items[:] = exact
            return
        config.option.keyword = self.k
        for item in items:
            item.extra_keyword_matches.update([case_id(item), *marked(item, "clause")])

    def pytest_exception_interact(
        self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[object]
    ) -> None:
        if isinstance(node, pytest.Collector):
            self._broken_files.append((node, call))

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = session.items
        total = len(self._broken_files) + len(items)
        for target in self.targets:
            session.config.stash[SUBJECT] = target.subject
            for file, call in self._broken_files:
                self._note(target, file, [call], total)
            # After the last item pytest drops every fixture, so the next target gets its own.
            for item, following in zip(items, [*items[1:], None]):
                self._phases = []
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                self._note(target, item, self._phases, total)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[object]) -> None:
        self._phases.append(call)

    def _note(
        self,
        target: _Target,
        node: pytest.Item | pytest.Collector,
        phases: list[pytest.CallInfo[object]],
        total: int,
    ) -> None:
        outcome, message = _judge(next((p.excinfo.value for p in phases if p.excinfo), None))
        ok = outcome != "failed" and not (outcome == "not_implemented" and target.strict)
        clauses = marked(node, "clause")
        chapters = [self._chapters[clause] for clause in clauses if clause in self._chapters]
        result = Result(
            id=case_id(node),
            chapter=chapters[0] if chapters else node.path.stem.removeprefix("test_"),
            clauses=clauses,
            operations=marked(node, "operation"),
            target=target.name,
            outcome=outcome,
            ok=ok,
            message=message,
            rerun="" if ok else target.command(case_id(node), outcome),
            seconds=round(sum(phase.duration for phase in phases), 6),
        )
        self.results.append(result)
        if self.progress:
            self.progress(result, total)


def _judge(error: BaseException | None) -> tuple[Outcome, str]:
    """The outcome of a case that ended with `error`, and the reason for it."""
    if error is None:
        return "passed", ""
    if isinstance(error, pytest.skip.Exception):
        return "not_implemented" if isinstance(error, MissingKernel) else "skipped", str(error)
    return "failed", _explain(error)


def _explain(error: BaseException) -> str:
    """The error's message, the line of the case, and the line that raised if that is another."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [frame for frame in frames if Path(frame.filename).parent == CASES][:1]
    if isinstance(error, AssertionError) and str(error):
        reason = str(error)
    else:
        reason = "".join(traceback.format_exception_only(error)).strip()
        places += [frame for frame in frames[-1:] if frame not in places]
    lines = [f"at {Path(frame.filename).name}:{frame.lineno}: {frame.line}" for frame in places]
    return "\n".join([reason, *lines])


def _run_pytest(session: _Session) -> None:
    # Where `k` names a file, the others needn't be imported.
    file = re.fullmatch(r"(test_\w+\.py)(::\S+)?", session.k)
    start = CASES / file[1] if file and (CASES / file[1]).exists() else CASES
    arguments = [
        str(start),
        *("-c", os.devnull, f"--rootdir={CASES}", f"--confcutdir={CASES}", "--noconftest"),
        *(f"-pno:{name}" for name in _UNUSED_PLUGINS),
        *("--import-mode=importlib", "--strict-markers", "--capture=sys"),
        # A warning fails a case, unless it is only a newer pytest's advice to us.
        *("-Werror", "-Wignore::pytest.PytestDeprecationWarning"),
        *("-qq", "--tb=no", "--no-summary", "--color=no"),
    ]
    output = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(output):
        for variable in [name for name in os.environ if name.startswith("PYTEST_")]:
            patch.delenv(variable)
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.setattr(sys, "dont_write_bytecode", True)  # leave the installation as it is
        status = pytest.main(arguments, plugins=[plugin, session])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status == pytest.ExitCode.USAGE_ERROR:
        raise UsageError(output.getvalue().strip().removeprefix("ERROR: "))
    if status == pytest.ExitCode.INTERNAL_ERROR:
        raise RuntimeError(f"pytest could not run the cases:\n{output.getvalue()}")
