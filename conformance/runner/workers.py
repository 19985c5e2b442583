"""Code that may crash or hang runs in worker processes, so that it loses one task and no more.

A worker is a fork of this process. It needs nothing pickled, so a task may hold any object, and
it has the cases already collected, so one that dies is replaced in a moment.
"""

import faulthandler
import gc
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from traceback import FrameSummary
from typing import Any, TypeVar

Task = TypeVar("Task")
Answer = TypeVar("Answer")

# Answers each task of a batch in turn.
Work = Callable[[Sequence[Task]], Iterable[Answer]]

LOADING_SECONDS = 120.0  # the least that is allowed for importing a framework
SHORTEST_SECONDS = 5.0  # how far hangs may shorten the time limit

# Their threads and devices are not there in a fork, which then waits for them for ever.
_UNFORKABLE = ("cupy", "jax", "tensorflow", "torch")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_LOADED = "loaded"


@dataclass(frozen=True)
class Lost:
    """Stands for the answer to a task during which the worker crashed or hung."""

    reason: str
    frames: list[FrameSummary]  # where it was, the outermost first
    hung: bool


def usual_count() -> int:
    """One worker for each core, up to eight; or none where this process can't be forked."""
    if not hasattr(os, "fork") or any(name in sys.modules for name in _UNFORKABLE):
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


def distribute(
    load: Callable[[], Work[Task, Answer]],
    batches: Iterable[Sequence[Task]],
    count: int,
    timeout: float,
) -> Generator[tuple[Task, Answer | Lost], None, None]:
    """Yield every task with its answer, as `count` workers finish them.

    Each worker calls `load` once, and gives whole batches to the function that it returns. A task
    has `timeout` seconds. With a count of 0 all is done in this process, with no protection.
    """
    if count == 0:
        work = load()
        for batch in batches:
            yield from zip(batch, work(batch), strict=True)
        return

    tasks: list[Task] = []
    waiting: deque[range] = deque()  # workers have `tasks` too, so a batch travels as its indices
    for batch in batches:
        waiting.append(range(len(tasks), len(tasks) + len(batch)))
        tasks += batch
    workers: list[_Worker] = []
    try:
        while waiting or workers:
            while waiting and len(workers) < count:
                workers.append(_Worker(load, tasks, max(timeout, LOADING_SECONDS)))
                workers[-1].assign(waiting.popleft())
            for worker in _due(workers):
                answer = worker.receive(timeout)
                if answer is _LOADED:
                    continue
                index, worker.batch = worker.batch[0], worker.batch[1:]
                if isinstance(answer, Lost):
                    waiting.extendleft([worker.batch] if worker.batch else [])
                    if answer.hung:  # one kernel that hangs does so in hundreds of cases
                        timeout = max(timeout / 2, min(timeout, SHORTEST_SECONDS))
                if isinstance(answer, Lost) or not (worker.batch or waiting):
                    workers.remove(worker)
                    worker.stop()
                elif not worker.batch:
                    worker.assign(waiting.popleft())
                yield tasks[index], answer
    finally:
        for worker in workers:
            worker.stop()


def apart(function: Callable[[], Answer], count: int, timeout: float) -> Answer | Lost:
    """Call a function that loads a framework in a worker, so that this process never does."""
    seconds = max(timeout, LOADING_SECONDS)
    ((_, answer),) = distribute(lambda: lambda _: [function()], [[None]], count, seconds)
    return answer


def _due(workers: list["_Worker"]) -> list["_Worker"]:
    """Wait for the workers that have something to say, or have run out of time."""
    patience = min(worker.deadline for worker in workers) - time.monotonic()
    ready = wait([worker.connection for worker in workers], min(patience, 3600))
    now = time.monotonic()
    return [worker for worker in workers if worker.connection in ready or worker.deadline <= now]


class _Worker:
    def __init__(self, load: Callable[[], Work[Any, Any]], tasks: list[Any], loading: float):
        self.batch = range(0)  # the tasks that it has yet to answer
        self.deadline = time.monotonic() + loading
        self._loaded = False
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `stop` closes it
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, load, tasks)
        )
        # Python warns of any fork beside threads, such as the idle ones of NumPy's BLAS.
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()

    def assign(self, batch: range) -> None:
        self.batch = batch
        with suppress(OSError):  # if it is dead already, `receive` will say so
            self.connection.send(batch)

    def receive(self, timeout: float) -> Any:
        """Return the next answer, and allow `timeout` seconds for the one after it."""
        if not self.connection.poll():
            return self._lost(hung=True)
        try:
            answer = self.connection.recv()
        except (EOFError, OSError):
            return self._lost(hung=False)
        self.deadline = time.monotonic() + timeout
        loaded, self._loaded = self._loaded, True
        return answer if loaded else _LOADED

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self.connection.close()
        self._log.close()

    def _lost(self, hung: bool) -> Lost:
        if hung and self._process.pid:
            os.kill(self._process.pid, signal.SIGABRT)  # so that it says where it is
        self._process.join(SHORTEST_SECONDS)
        status = self._process.exitcode or 0
        if hung:
            reason = "Hung: there was no answer within the time limit (--timeout)."
        elif status < 0:
            reason = f"Crashed: signal {-status} ({signal.strsignal(-status)}) ended the process."
        else:
            reason = f"Crashed: the process exited with status {status}."
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2**16))
        printed, _, stack = self._log.read().decode(errors="replace").partition("Fatal Python err")
        frames = [FrameSummary(file, int(line), name) for file, line, name in _FRAME.findall(stack)]
        return Lost("\n".join([reason, *printed.strip().splitlines()[-5:]]), frames[::-1], hung)

    def _serve(
        self, connection: Connection, load: Callable[[], Work[Any, Any]], tasks: list[Any]
    ) -> None:
        """The life of the worker itself."""
        import resource  # only where there is `fork`

        self.connection.close()
        log = self._log.fileno()
        for stream in (1, 2):  # what compiled code prints
            os.dup2(log, stream)
        faulthandler.enable(log, all_threads=False)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # there may be hundreds of crashes
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
        with suppress(ImportError):  # a bare checkout may lack it, and is then only slower
            import threadpoolctl

            threadpoolctl.threadpool_limits(1, "blas")  # the other cores have workers of their own
        gc.freeze()  # or else each collection walks the parent's objects, and so copies them
        threading.Thread(target=_die_with_the_parent, daemon=True).start()

        work = load()
        connection.send(_LOADED)
        while True:
            batch = connection.recv()
            for answer in work(tasks[batch.start : batch.stop]):
                os.ftruncate(log, 0)
                connection.send(answer)


def _die_with_the_parent() -> None:
    """If the run is killed, nobody else is left to end a worker that hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
