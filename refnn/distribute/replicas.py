"""A replica is a thread used as a coroutine: one of them, or their caller, runs at any time.

Each starts from a copy of the caller's scopes, so all of them write to the caller's trace and are
seen by its tapes. They deal with one another in a single place, `meet`.
"""

import contextvars
import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from refnn.core.interpreter import current
from refnn.core.scope import Scope

T = TypeVar("T")
R = TypeVar("R")

# Seconds between looks. A signal that comes just before a wait begins doesn't end that wait, and an
# exception that lands in a finalizer is lost.
_PATIENCE = 0.1


class _Meeting(NamedTuple):
    function: Callable[[list[Any]], Any]
    value: Any


class _Returned(NamedTuple):
    value: Any


class _Stop(BaseException):
    """Unwinds a replica whose run is over, past any `except Exception`."""


class Replica:
    """Runs `function` in a thread of its own, but only while the caller waits in `resume`."""

    def __init__(self, index: int, function: Callable[[], Any]) -> None:
        self.index = index
        self.bottom = current().bottom
        self._function = function
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._reports: SimpleQueue[_Meeting | _Returned | BaseException] = SimpleQueue()
        self._busy = self._stopped = False
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._main,),
            name=f"refnn replica {index}",
            daemon=True,
        )

    # In the replica's thread.

    def _main(self) -> None:
        with suppress(_Stop), _replica.set(self):
            self._wait()
            report: _Returned | BaseException
            try:
                report = _Returned(self._function())
            except BaseException as error:
                report = error
            self._busy = False
            self._reports.put(report)

    def _wait(self) -> Any:
        reply = None if self._stopped else self._replies.get()
        if self._stopped:
            raise _Stop
        self._busy = True
        return reply

    def attend(self, meeting: _Meeting) -> Any:
        """Hand the turn back, and wait for the meeting's result."""
        self._busy = False
        self._reports.put(meeting)
        return self._wait()

    # In the caller's thread.

    def resume(self, reply: Any) -> _Meeting | _Returned:
        """Let the replica run until it meets or returns. What it raises is raised here."""
        self._replies.put(reply)
        report = None
        while report is None:
            with suppress(Empty):
                report = self._reports.get(timeout=_PATIENCE)
        if isinstance(report, BaseException):
            report.add_note(f"Raised in replica {self.index}.")
            raise report
        return report

    def stop(self) -> None:
        """End the thread, wherever it is."""
        self._stopped = True
        self._replies.put(None)
        while self.thread.is_alive():
            if self._busy:  # Ctrl-C reaches only the main thread, so pass it on
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.thread.ident or 0), ctypes.py_object(_Stop)
                )
            self.thread.join(_PATIENCE)


# A cached program would read the copies of the replica that traced it, hence "inline".
_replica: Scope[Replica | None] = Scope("replica", None, under_jit="inline")
current_replica = _replica.get


def take_turns(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run each function as a replica, hold their meetings, and return their results."""
    replicas = [Replica(index, function) for index, function in enumerate(functions)]
    with ExitStack() as threads:
        for replica in replicas:
            threads.callback(replica.stop)
            replica.thread.start()
        reply = None
        while True:
            reports = [replica.resume(reply) for replica in replicas]
            if len(set(map(_describe, reports))) > 1:
                found = "; ".join(f"replica {i} {_describe(r)}" for i, r in enumerate(reports))
                raise RuntimeError(
                    f"The replicas did not all meet: {found}. Each must apply gradients, and make "
                    "and write mirrored variables, as often as the others and in the same order."
                )
            values = [report.value for report in reports]
            if isinstance(reports[0], _Returned):
                return values
            reply = reports[0].function(values)


def _describe(report: _Meeting | _Returned) -> str:
    if isinstance(report, _Returned):
        return "returned"
    return f"waits in {getattr(report.function, '__qualname__', 'a meeting')}"


def meet(function: Callable[[list[T]], R], value: T) -> R:
    """Wait for the other replicas, and return `function([each replica's value])` to all of them.

    The first replica's `function` runs once, outside any replica, in the scopes that `run` was
    called in. So it writes to every copy of a variable, and tapes opened inside the replicas don't
    see it. Outside `run` this is `function([value])`. In a traced body it raises RuntimeError.

    >>> take_turns([lambda: meet(sum, 1), lambda: meet(sum, 2) + 10])
    [3, 13]
    """
    replica = current_replica()
    if replica is None:
        return function([value])
    if current().bottom is not replica.bottom:
        raise RuntimeError(
            "Replicas can't meet inside a traced body, such as that of scan, cond, while_loop, "
            "vmap or remat. Apply gradients and write mirrored variables after it, or put the "
            "whole `strategy.run` inside it."
        )
    result: R = replica.attend(_Meeting(function, value))
    return result
