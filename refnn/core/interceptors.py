"""An interceptor stack lets code outside a function change what the function does.

Each interceptor is handed `next`, which runs the rest of the stack and then the real thing. It may
change the arguments or the result, call `next` several times, or not call it at all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar

from refnn.core.scope import Scope
from refnn.core.typing import Function

T = TypeVar("T")
Link: TypeAlias = Callable[[Function, Function, Any], Function]


def _with_next(interceptor: Function, next: Function, context: object) -> Function:
    return functools.partial(interceptor, next, context)


class InterceptorStack:
    """The interceptors of one kind that are in force, outermost first.

    Kinds differ only in how an interceptor is called: `link(interceptor, next, context)` returns
    the function that stands in for `next`. By default it calls `interceptor(next, context, ...)`.

    >>> getters = InterceptorStack("getters", lambda get, next, _: lambda x: get(next, x))
    >>> with getters.push(lambda next, x: next(x + 1)), getters.push(lambda next, x: next(x * 10)):
    ...     getters.around(str, context=None)(1)
    '20'
    """

    def __init__(self, name: str, link: Link = _with_next) -> None:
        self.name = name
        self._stack: Scope[tuple[Function, ...]] = Scope(name, (), under_jit="key")
        self.link = link
        self.installed: Scope[Function | None] = Scope(f"installed among {name}", None)

    def __bool__(self) -> bool:
        """Say whether `around` would do anything, so that a caller can spare itself the work."""
        return bool(self._stack.get() or DEBUGGER.get())

    @property
    def in_force(self) -> tuple[Function, ...]:
        return self._stack.get()

    @contextmanager
    def push(self, interceptor: Function) -> Iterator[None]:
        """Add `interceptor` as the innermost one, for a `with` block."""
        if not callable(interceptor):
            raise TypeError(f"An interceptor must be a function, but this is {interceptor!r}.")
        self._stack.assign((*self._stack.get(), interceptor))
        try:
            yield
        finally:  # not back to the old stack, which would undo an `install` made in the block
            self._stack.assign(self._stack.get()[:-1])

    def suspended(self) -> AbstractContextManager[object]:
        """Leave out every interceptor, for a `with` block."""
        return self._stack.set(())

    def install(self, interceptor: Function | None) -> None:
        """For a setting with no `with` block: be the outermost, until the next `install`."""
        pushed = self._stack.get()[0 if self.installed.get() is None else 1 :]
        self._stack.assign(pushed if interceptor is None else (interceptor, *pushed))
        self.installed.assign(interceptor)

    def around(self, function: Callable[..., T], context: object) -> Callable[..., T]:
        """Return `function` wrapped in every interceptor, each of which is shown `context`."""
        if debugger := DEBUGGER.get():
            return debugger(self, function, context)
        for interceptor in reversed(self._stack.get()):
            function = self.link(interceptor, function, context)
        return function


# A debugger links the interceptors itself, and so can stand between any two.
DEBUGGER: Scope[Callable[[InterceptorStack, Function, Any], Function] | None]
DEBUGGER = Scope("debugger", None, under_jit="inline")
