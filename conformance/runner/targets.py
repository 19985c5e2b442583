"""A target is what a column of the report is about: a backend, or an adapter's framework.

Loading one runs a stranger's code, which may crash, or start threads that a fork would lose. So
the runner keeps only what the user wrote, and what a worker has learned by loading it.
"""

import functools
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from refnn.backends import Backend, BackendUnavailableError, get, names
from refnn.backends.registry import BUILT_IN
from refnn.conformance import adapters
from refnn.conformance.adapters import Adapter
from refnn.conformance.clauses import chapters
from refnn.conformance.plugin import Subject
from refnn.conformance.runner.errors import UsageError, suggestion
from refnn.conformance.runner.suite import Case, explain, located
from refnn.conformance.runner.workers import Lost

T = TypeVar("T")

# Calls a function where it can do no harm.
Apart = Callable[[Callable[[], Any]], Any]


class Facts(NamedTuple):
    """What is learned by loading a backend or an adapter."""

    name: str
    description: str
    built_in: bool = False
    chapters: tuple[str, ...] = ()
    versions: tuple[tuple[str, str], ...] = ()
    known: str | None = None


@dataclass(frozen=True, eq=False)
class Target:
    facts: Facts
    backend: str | Backend
    adapter: str | Adapter | None = None
    arguments: dict[str, object] = field(default_factory=dict)  # by which the user chose it
    aliases: tuple[str, ...] = ()  # other names that a known file may give it

    @property
    def name(self) -> str:
        return self.facts.name

    def takes(self, case: Case) -> bool:
        """Say whether a case would test this target, and not just refnn."""
        if self.adapter is None:
            return True
        return case.is_semantic and case.chapter in (self.facts.chapters or [case.chapter])

    def load(self, seed: int) -> Subject:
        with loading(self.name):
            return Subject(get(self.backend), adapters.get(self.adapter or "refnn"), seed)

    def command(self, *options: str) -> str:
        """The shell command that checks this target. An instance can't be named in one."""
        words = [word for pair in self.arguments.items() for word in pair]
        texts = [word for word in words if isinstance(word, str)]
        return shlex.join(["refnn", "conform", *texts, *options]) if texts == words else ""


def find_targets(
    backends: Iterable[str | Backend] | None, adapter: str | Adapter | None, apart: Apart
) -> tuple[list[Target], dict[str, str]]:
    """Return the targets of a run, and why the registered backends that aren't can't run."""
    targets: list[Target] = []
    unavailable = {}
    if backends is None and adapter is not None:
        facts = _learn(_adapter_facts, adapter, apart)
        return [Target(facts, "cpu", adapter, {"--adapter": adapter})], {}
    for given in names() if backends is None else backends:
        if any(given == target.backend for target in targets):
            continue
        try:
            facts = _learn(_backend_facts, given, apart)
        except (BackendUnavailableError, UsageError) as error:
            if backends is not None:
                raise
            unavailable[str(given)] = str(error)
            continue
        while any(facts.name == target.name for target in targets):
            # A subclass inherits its parent's name, yet needs a column of its own.
            facts = facts._replace(name=facts.name + "'")
        targets.append(Target(facts, given, arguments={"--backend": given}))
    if not targets:
        raise UsageError("There is no backend to check. Name one, or pass None for all.")
    if adapter is not None:
        facts = _learn(_adapter_facts, adapter, apart)
        targets = [_through(target, adapter, facts) for target in targets]
    return targets, unavailable


def _through(target: Target, adapter: str | Adapter, facts: Facts) -> Target:
    """A framework that is built on refnn may be checked on each backend."""
    return replace(
        target,
        facts=facts._replace(name=f"{facts.name} on {target.name}"),
        adapter=adapter,
        arguments=target.arguments | {"--adapter": adapter},
        aliases=(facts.name, target.name),
    )


def _learn(facts: Callable[[T], Facts], given: T, apart: Apart) -> Facts:
    answer = apart(functools.partial(_facts_or_error, facts, given))
    if isinstance(answer, Lost):
        reason = located(answer.reason, answer.frames)
        raise BackendUnavailableError(f"Loading {given} failed. {reason}")
    if isinstance(answer, Facts):
        return answer
    raise answer


def _facts_or_error(facts: Callable[[T], Facts], given: T) -> Facts | Exception:
    try:
        with loading(given):
            return facts(given)
    except (BackendUnavailableError, UsageError) as error:
        return error


@contextmanager
def loading(given: object) -> Iterator[None]:
    """Turn whatever goes wrong while a target loads into one of two errors, with plain text."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BackendUnavailableError as error:
        raise BackendUnavailableError(str(error)) from error  # a subclass might not travel
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from error
    except Exception as error:  # the target's own module or constructor is at fault
        raise BackendUnavailableError(f"Loading {given} raised {explain(error)}") from error


def _backend_facts(given: str | Backend) -> Facts:
    backend = get(given)
    built_in = backend.name in BUILT_IN and backend is get(backend.name)
    return Facts(str(backend.name), str(backend.describe()), built_in)


def _adapter_facts(given: str | Adapter) -> Facts:
    adapter = adapters.get(given)
    for kind, listed, right in [
        ("namespace", adapter.namespaces, [*adapters.NAMESPACES]),
        ("chapter", adapter.chapters, [*chapters()]),
    ]:
        for name in listed:
            if name not in right:
                raise UsageError(
                    f"The adapter {adapter.name} names a {kind} {name!r}."
                    f"{suggestion(name, right)} The {kind}s are {', '.join(right)}."
                )
    return Facts(
        str(adapter.name),
        f"An adapter with the namespaces {', '.join(adapter.namespaces)}",
        chapters=tuple(adapter.chapters),
        versions=tuple((str(name), str(version)) for name, version in adapter.versions.items()),
        known=None if adapter.known is None else str(adapter.known),
    )
