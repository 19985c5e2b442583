"""A thread starts with no scope open, and so would hide its work from a tape in another thread.

The interpreters that differentiate are therefore listed here while they are open. The plain
interpreter hands them any operation on a value that they follow, whichever thread calls it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from typing import TYPE_CHECKING

from refnn.core.scope import Scope

if TYPE_CHECKING:
    from refnn.core.array import Array
    from refnn.core.interpreter import Observer

OPEN: list[Observer] = []  # in any thread, oldest first
ENTERED: Scope[list[Observer]] = Scope("entered", [])  # those that the running code is under
entered = ENTERED.get


def elsewhere() -> list[Observer]:
    """List the open interpreters that the running code is not under, innermost first."""
    return [observer for observer in OPEN[::-1] if observer not in entered()]


def follower(arrays: Sequence[Array]) -> Observer | None:
    """Return the innermost of those that follows any of these arrays."""
    return next((other for other in elsewhere() if any(map(other.follows, arrays))), None)


def joined(observer: Observer) -> AbstractContextManager[object]:
    """Count as being under `observer` and those outside it, so that none sees a call twice."""
    return ENTERED.set([*entered(), *observer.outside, observer])


def _start_without_scopes(thread: threading.Thread) -> None:
    """Start a thread that inherits the context variables of other libraries, and none of ours."""
    inherited = Context()
    for variable, value in copy_context().items():
        if not variable.name.startswith("refnn."):
            inherited.run(variable.set, value)
    inherited.run(_start, thread)


# On free-threaded Python a thread inherits its starter's context, so a pool would keep a block's
# scopes for ever. Once it runs, that can't be told from a context that was handed to it on purpose.
_start = threading.Thread.start
if getattr(sys.flags, "thread_inherit_context", False):
    threading.Thread.start = _start_without_scopes  # type: ignore[method-assign, assignment]
