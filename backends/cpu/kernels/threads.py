"""Threads for what BLAS doesn't share out by itself, as many as the user allows BLAS.

NumPy releases the GIL inside a long call, so a kernel can hand out pieces of its arrays. It must
cut them without regard to the number of threads, so that its bits don't depend on that. Only a
matrix product is cut by that number, as BLAS itself would cut it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

_claims: dict[threading.Lock, None] = {}  # on the threads, in order. Each is held while it lasts.
_granted = contextvars.ContextVar("threads", default=0)  # by `instead_of_blas`
granted = _granted.get
_helpers: list[_Helper] = []
_tasks: list[Task] = []  # that the program under `instead_of_blas` has started
_restores: list[Callable[[], None]] = []  # of the user's limit, while BLAS is held to one thread


@functools.cache
def _blas() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _limits() -> list[int]:
    try:
        return [library.num_threads or 1 for library in _blas().lib_controllers] or [1]
    except ImportError:  # a bare checkout may lack threadpoolctl, and is then only slower
        return [1]


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function` of each item. Meanwhile BLAS runs on the thread that calls it."""
    items = list(items)
    if (count := min(len(items), granted())) > 1:
        return _granting(0, _share, function, items, count)
    if len(items) < 2:
        return list(map(function, items))
    return _claiming(lambda count: _share(function, items, min(count, len(items))))


def instead_of_blas(function: Callable[..., R]) -> Callable[..., R]:
    """Hold BLAS to one thread throughout a call, whose maps get the threads that it had.

    After a product OpenBLAS's threads spin for many milliseconds, on the cores that a map needs.
    """

    def run(count: int, args: tuple[object, ...]) -> R:
        if count < 2:
            return function(*args)
        try:
            return _granting(count, function, *args)
        finally:  # after an error or Ctrl-C too, no thread goes on writing
            while _tasks:
                _tasks.pop().withdraw()

    return lambda *args: _claiming(lambda count: run(count, args))


def start(function: Callable[[], object]) -> Task:
    """Make the call in the background if `instead_of_blas` has granted threads, or else now."""
    if (count := granted()) < 2 or not (helpers := _started(count - 1)):
        function()
        return _DONE
    _tasks.append(task := Task(function))
    helpers[-1 - len(_tasks) % len(helpers)].offer(task)
    return task


def _granting(count: int, function: Callable[..., R], *args: object) -> R:
    context = contextvars.copy_context()
    context.run(_granted.set, count)
    return context.run(function, *args)


def _claiming(function: Callable[[int], R]) -> R:
    """Call `function` with the number of threads that it may use: 1, if they are in use."""
    claim = threading.Lock()
    with claim:  # unlike `finally`, this leaves Ctrl-C no moment at which to keep the claim
        try:
            _claims[claim] = None
            first = next(filter(type(claim).locked, _claims.copy()), None) is claim
            if first and (count := min(_limits())) > 1:
                return _without_blas_threads(lambda held: function(count if held else 1))
            return function(1)
        finally:
            _claims.pop(claim, None)


def _without_blas_threads(function: Callable[[bool], R]) -> R:
    """Call `function(held)`. BLAS keeps its threads if another thread has the say over them."""
    limiter = _blas().limit()  # its `with` restores the limit, and lets other threads set it again
    try:
        with limiter:
            _restores.append(limiter.restore_original_limits)
            _hold_blas()
            return function(max(_limits()) == 1)
    except KeyboardInterrupt:  # which may have cut the restoring short
        with limiter:
            raise
    finally:
        _restores.clear()


def _hold_blas() -> None:
    for library in _blas().lib_controllers:
        if library.num_threads != 1:
            library.set_num_threads(1)


def _share(function: Callable[[T], R], items: list[T], count: int) -> list[R]:
    if count < 2:
        return list(map(function, items))
    waiting, results = deque(enumerate(items)), dict[int, R]()

    def work() -> None:
        try:
            while waiting:
                try:
                    i, item = waiting.popleft()
                except IndexError:  # another thread took the last
                    return
                results[i] = function(item)
        finally:  # an error stops the others too
            waiting.clear()

    tasks = [Task(work) for _ in range(count - 1)]
    try:
        for helper, task in zip(_started(len(tasks)), tasks):
            helper.offer(task)
        work()
        for task in tasks:
            task.finish()
    except BaseException:  # after an error or Ctrl-C too, no thread goes on writing
        waiting.clear()
        for task in tasks:
            task.withdraw()
        raise
    return [results[i] for i in range(len(items))]


class Task:
    """A call that a helper makes, unless its result is needed before one gets to it."""

    def __init__(self, function: Callable[[], object] | None) -> None:
        self._function = function
        self._working = threading.Lock()
        self._error: BaseException | None = None

    def assist(self) -> None:
        with self._working:
            function, self._function = self._function, None
            try:
                if function:
                    _hold_blas()  # MKL and OpenMP keep a limit for each thread
                    _granted.set(0)
                    function()
            except BaseException as error:
                self._error = error

    def withdraw(self) -> Callable[[], object] | None:
        """Wait for the helper that is making the call, or else take the call back."""
        with self._working:
            function, self._function = self._function, None
        return function

    def finish(self) -> None:
        if function := self.withdraw():
            _granting(0, function)  # on one thread, as a helper would, for the same bits
        if self._error:
            raise self._error


_DONE = Task(None)


class _Helper(threading.Thread):
    """Runs jobs until it is given None. Ctrl-C can leave a `ThreadPoolExecutor` locked for good."""

    def __init__(self) -> None:
        super().__init__(name="cpu kernels of refnn", daemon=True)
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def offer(self, task: Task) -> None:
        self.jobs.put(functools.partial(contextvars.copy_context().run, task.assist))

    def run(self) -> None:
        while job := self.jobs.get():
            job()
            del job  # and with it the arrays


def _started(count: int) -> list[_Helper]:
    _end_threads_at_a_fork()
    with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
        for _ in range(len(_helpers), count):
            (helper := _Helper()).start()
            _helpers.append(helper)
    return _helpers[:count]


@functools.cache
def _end_threads_at_a_fork() -> None:
    """A child would inherit the helpers without their threads. The next map starts others."""

    def end_threads() -> None:
        while _helpers:
            (helper := _helpers.pop()).jobs.put(None)
            helper.join()

    def abandon_map() -> None:  # which another thread may have been in
        _claims.clear()
        _helpers.clear()
        _tasks.clear()
        while _restores:
            _restores.pop()()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=end_threads, after_in_child=abandon_map)
