"""A watcher is shown the steps of a run that are larger than an operation, and may wrap each.

Every such step goes through an interceptor stack: a module's method, a parameter's getters, a
stack layer, a variable's read. So a watcher needs only to stand between the interceptors.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from refnn.core.interceptors import DEBUGGER, InterceptorStack
from refnn.core.typing import Function

# `watcher(function, kind, subject)` returns the function to run in place of `function`. The kind is
# a stack's name, "interceptor" for each of its interceptors, or "innermost" for what they surround.
Watcher: TypeAlias = Callable[[Function, str, Any], Function]


@dataclasses.dataclass(frozen=True)
class _Watchers:
    watchers: tuple[Watcher, ...]

    def __call__(self, stack: InterceptorStack, function: Function, context: object) -> Function:
        function = self._shown(function, "innermost", stack)
        for interceptor in reversed(stack.in_force):
            link = stack.link(interceptor, function, context)
            function = self._shown(link, "interceptor", interceptor)
        return self._shown(function, stack.name, context)

    def _shown(self, function: Function, kind: str, subject: object) -> Function:
        for watcher in self.watchers:
            function = watcher(function, kind, subject)
        return function


def watch(watcher: Watcher) -> AbstractContextManager[object]:
    """Show `watcher` every step that is intercepted in a `with` block."""
    others: tuple[Watcher, ...] = getattr(DEBUGGER.get(), "watchers", ())
    return DEBUGGER.set(_Watchers(others if watcher in others else (watcher, *others)))


def unwatched() -> AbstractContextManager[object]:
    return DEBUGGER.set(None)
