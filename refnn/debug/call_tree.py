"""A call tree records the intercepted steps of a run, each with those that it led to."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refnn.core.interpreter import current
from refnn.core.scope import Scope
from refnn.core.typing import Function, PyTree
from refnn.debug.watchers import watch
from refnn.modules.context import Context
from refnn.modules.frame import FRAME
from refnn.modules.hooks import PARAMETER_CREATORS, STATE_CREATORS
from refnn.stack.assertions import AssertShape

UNFINISHED = object()


@dataclasses.dataclass(eq=False)
class Event:
    """One call of an intercepted function, with those that happened during it."""

    kind: str
    subject: Any = None  # a hook's context, a layer, a variable, and so on, as `kind` says
    args: tuple[PyTree, ...] = ()
    kwargs: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    traced: bool = False  # whether it ran without data, in a trace begun during the run
    for_shapes: bool = False  # whether it ran only so that stack layers could make their weights
    context: Context | None = None  # the one in force: a lifted function has its own
    result: PyTree = UNFINISHED
    children: list[Event] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator[Event]:
        """Yield this event and all within it, in the order in which they began."""
        yield self
        for child in self.children:
            yield from child.walk()


@contextmanager
def recording() -> Iterator[Event]:
    """Yield a root, which gains the events of a `with` block."""
    root, bottom = Event("run"), current().bottom
    running = Scope("event", root)

    def watcher(function: Function, kind: str, subject: object) -> Function:
        def recorded(*args: object, **kwargs: object) -> object:
            traced = current().bottom is not bottom
            for_shapes = kind == "layer init" or running.get().for_shapes
            frame = FRAME.get()
            context = frame.context if frame else None
            event = Event(kind, subject, args, kwargs, traced, for_shapes, context)
            running.get().children.append(event)
            with running.set(event):
                event.result = function(*args, **kwargs)
            return event.result

        # Of what interceptors surround, only an initializer is news. Nor is a check of shapes.
        idle = kind == "innermost" and subject not in (PARAMETER_CREATORS, STATE_CREATORS)
        return function if idle or isinstance(subject, AssertShape) else recorded

    with watch(watcher):
        yield root
