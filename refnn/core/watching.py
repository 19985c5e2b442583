"""A watcher is shown the steps of a run that are larger than an operation, and may wrap each.

The libraries `announce` such steps: a module's method, a getter, a stack layer, a variable's read.
While anyone watches, tapes and traces also keep the `Site` of each operation, so that work done
later, in a backward pass or a replay, can be blamed on the line that asked for it.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

from refnn.core.scope import Scope

F = TypeVar("F", bound=Callable[..., Any])

# `watcher(function, kind, subject)` returns the function to run in place of `function`.
Watcher = Callable[[Callable[..., Any], str, Any], Callable[..., Any]]

# A cached program would announce nothing, hence "inline".
WATCHERS: Scope[tuple[Watcher, ...] | None] = Scope("watchers", None, under_jit="inline")


def watch(watcher: Watcher) -> AbstractContextManager[object]:
    """Show `watcher` every step that is announced in a `with` block."""
    return WATCHERS.set((watcher, *(WATCHERS.get() or ())))


def announce(function: F, kind: str, subject: Any) -> F:
    """Return `function`, wrapped by whoever is watching.

    >>> with watch(lambda function, kind, subject: print(kind, subject) or function):
    ...     announce(abs, "step", "one")(-1)
    step one
    1
    """
    for watcher in WATCHERS.get() or ():
        function = cast(F, watcher(function, kind, subject))
    return function


class Site(NamedTuple):
    """Where an operation comes from: the user's line, and the path of the module or layer."""

    file: str = ""
    line: int = 0
    path: str = ""
    backward: bool = False  # whether this is the gradient of what stands there

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f", in {self.path}" if self.path else "")


# A watcher keeps the path up to date. The line is that of whatever is being replayed.
SITE = Scope("site", Site())


def current_site() -> Site:
    """Return the site of an operation that is called now."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _replay.__code__:
        if _is_users(frame.f_globals.get("__name__", "")):
            return SITE.get()._replace(file=frame.f_code.co_filename, line=frame.f_lineno)
        frame = frame.f_back
    return SITE.get()


def at(site: Site | None, function: F) -> F:
    """Return `function`, such that its operations come from `site`, if there is one."""
    if site is None:
        return function
    return cast(F, lambda *args, **kwargs: _replay(site, function, args, kwargs))


def as_gradient(function: F) -> F:
    """Return `function`, such that its operations count as the gradient of the present site."""
    return at(current_site()._replace(backward=True), function) if WATCHERS.get() else function


def _replay(site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with SITE.set(site):
        return function(*args, **kwargs)


def _is_users(module: str) -> bool:
    ours = module.partition(".")[0] in ("refnn", "contextlib", "functools", "threading")
    return not ours or module.startswith("refnn.conformance.cases.")
