"""A scope is a value that holds for a `with` block, in this thread or task only.

Everything in refnn that is "in force" is one: the backend, the context, each stack of
interceptors, the interpreter. They stand on `contextvars`, so a new thread starts from the
defaults, and an asyncio task from a copy of its creator's values.
"""

from collections.abc import Callable
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")

# A cached program must not outlive the scopes that gave it its meaning, so `jit` consults these.
KEYED: list[Callable[[], object]] = []
INLINING: list[Callable[[], object]] = []


class Scope(Generic[T]):
    """A dynamically scoped value.

    `jit` caches a compiled program, and `under_jit` says how the value bears on that: "key" makes
    it part of the cache key, and "inline" has `jit` just call its function while it is not None.

    >>> volume = Scope("volume", "quiet")
    >>> with volume.set("loud"):
    ...     volume.get()
    'loud'
    >>> volume.get()
    'quiet'
    """

    def __init__(
        self, name: str, default: T, under_jit: Literal["key", "inline"] | None = None
    ) -> None:
        self._variable = ContextVar(f"refnn.{name}", default=default)
        self.get = self._variable.get
        self.assign = self._variable.set  # holds from now on, or until a surrounding `set` ends
        if under_jit:
            (KEYED if under_jit == "key" else INLINING).append(self.get)

    def set(self, value: T) -> "_Holding[T]":
        """Hold `value` for a `with` block. The previous value returns however the block ends."""
        return _Holding(self._variable, value)


class _Holding(ContextDecorator, Generic[T]):
    """What `contextmanager` would make, at a third of the cost: every module call enters one."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value
        self._token: Any = None

    def __enter__(self) -> T:
        if self._token is not None:
            raise RuntimeError("A block can be entered only once. Call its function again.")
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)

    def _recreate_cm(self) -> "_Holding[T]":  # as a decorator, each call gets its own
        return _Holding(self._variable, self._value)
