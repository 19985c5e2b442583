"""A replica is a thread used as a coroutine: one of them, or their caller, runs at any time.

Each starts from a copy of the caller's scopes, so all of them write to the caller's trace and are
seen by its tapes. They deal with one another in a single place, `collective`.
"""

import contextvars
import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from refnn import tree
from refnn.core.array import Array, read_variables
from refnn.core.interpreter import current
from refnn.core.scope import Scope
from refnn.core.typing import Function
from refnn.distribute.peers import ALONE, Peers
from refnn.transforms.custom import custom_vjp

T = TypeVar("T")
R = TypeVar("R")

# Seconds between looks. A signal that comes just before a wait begins doesn't end that wait, and an
# exception that lands in a finalizer is lost.
_POLL_INTERVAL = 0.1


class _Collective(NamedTuple):
    function: Function
    value: Any


class _Returned(NamedTuple):
    value: Any


class _Stop(BaseException):
    """Unwinds a replica whose run is over, past any `except Exception`."""


class Replica:
    """Runs `function` in a thread of its own, but only while the caller waits in `resume`."""

    def __init__(self, index: int, function: Callable[[], object]) -> None:
        self.index = index
        self.interpreter = current()  # the caller's
        self._function = function
        self._replies: SimpleQueue[object] = SimpleQueue()
        self._reports: SimpleQueue[_Collective | _Returned | BaseException] = SimpleQueue()
        self._busy = self._stopped = False
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._main,),
            name=f"refnn replica {index}",
            daemon=True,
        )

    # In the replica's thread.

    def _main(self) -> None:
        with suppress(_Stop), _run.set(_Run(peers(), self)):
            self._wait()
            report: _Returned | BaseException
            try:
                report = _Returned(self._function())
            except BaseException as error:
                report = error
            self._busy = False
            self._reports.put(report)

    def _wait(self) -> object:
        reply = None if self._stopped else self._replies.get()
        if self._stopped:
            raise _Stop
        self._busy = True
        return reply

    def submit(self, collective: _Collective) -> Any:
        """Hand the turn back, and wait for the collective's result."""
        self._busy = False
        self._reports.put(collective)
        return self._wait()

    # In the caller's thread.

    def resume(self, reply: object) -> _Collective | _Returned:
        """Let the replica run to its next collective, or its end. What it raises is raised here."""
        self._replies.put(reply)
        report = None
        while report is None:
            with suppress(Empty):
                report = self._reports.get(timeout=_POLL_INTERVAL)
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
            self.thread.join(_POLL_INTERVAL)


class _Run(NamedTuple):
    peers: Peers
    replica: Replica | None  # None in the scheduler, where collectives are computed


# A cached program would read the copies of the replica that traced it, hence "inline".
_run: Scope[_Run | None] = Scope("run", None, under_jit="inline")


def current_replica() -> Replica | None:
    """Return the replica that is running, if one is."""
    run = _run.get()
    return run and run.replica


def peers() -> Peers:
    """Return the processes that share this `run`. Outside one, each does the same work alone."""
    run = _run.get()
    return run.peers if run else ALONE


def schedule(functions: Sequence[Callable[[], T]], peers: Peers = ALONE) -> list[T]:
    """Run each function as a replica, in turn from one collective to the next, to their results."""
    with _run.set(_Run(peers, None)), ExitStack() as threads:
        replicas = [Replica(index, function) for index, function in enumerate(functions)]
        for replica in replicas:
            threads.callback(replica.stop)
            replica.thread.start()
        reply = None
        while True:
            reports = [replica.resume(reply) for replica in replicas]
            if len(set(map(_describe, reports))) > 1:
                found = "; ".join(f"replica {i} {_describe(r)}" for i, r in enumerate(reports))
                raise RuntimeError(
                    f"The replicas are out of step: {found}. Each must apply gradients, and make "
                    "and write mirrored variables, as often as the others and in the same order."
                )
            values = [report.value for report in reports]
            if isinstance(reports[0], _Returned):
                return values
            reply = reports[0].function(values)


def _describe(report: _Collective | _Returned) -> str:
    if isinstance(report, _Returned):
        return "returned"
    return f"waits in {getattr(report.function, '__qualname__', 'a collective')}"


def collective(function: Callable[[list[T]], R], value: T) -> R:
    """Wait for the other replicas, and return `function([each replica's value])` to all of them.

    The first replica's `function` runs once, outside any replica, in the scopes that `run` was
    called in. So it writes to every copy of a variable. Outside `run` this is `function([value])`.
    In a traced body it raises RuntimeError, as does a replica's own gradient through the result.

    >>> schedule([lambda: collective(sum, 1), lambda: collective(sum, 2) + 10])
    [3, 13]
    """
    replica = current_replica()
    if replica is None:
        return function([value])
    if current().bottom is not replica.interpreter.bottom:
        raise RuntimeError(
            "Replicas can't wait for one another inside a traced body, such as that of scan, cond, "
            "while_loop, vmap or remat. Apply gradients and write mirrored variables after it, or "
            "put the whole `strategy.run` inside it."
        )
    result: R = replica.submit(_Collective(function, value))
    if result is None or current() is replica.interpreter:
        return result
    # A tape that the replica opened hasn't seen `function`, and would take the result for constant.
    inputs = [x for x in tree.leaves(read_variables(value)) if isinstance(x, Array)]
    if not any(map(current().differentiates, inputs)):
        return result
    return cast(R, tree.map(lambda y: _opaque(y, inputs) if isinstance(y, Array) else y, result))


def _refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "A gradient that is taken inside one replica can't pass through what the replicas computed "
        "together. Put the tape, or `grad`, around `strategy.run`."
    )


_opaque = custom_vjp(lambda result, inputs: result)
_opaque.defvjp(lambda result, inputs: (result, None), _refuse_gradient)
