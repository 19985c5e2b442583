"""What the benchmarks share. Every target is a ratio to a baseline measured in the same run."""

import multiprocessing
import os
import time
import tracemalloc
from collections.abc import Callable, Iterable
from multiprocessing.pool import Pool
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

Run = Callable[[], Any]


class Row(NamedTuple):
    what: str
    unit: str
    baseline: float
    measured: float
    limit: float | None  # the most that measured / baseline may be


def fresh_processes() -> Pool:
    """A pool that runs each task in a new process, on one thread. BLAS reads that when it loads."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    return multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)


def milliseconds(run: Run) -> float:
    """The best of several runs, after one that traces and compiles."""
    run()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def taking_turns(*runs: Run, turns: int = 3) -> list[float]:
    """Each one's best time. They alternate, so that a slow spell of the machine hits them all."""
    return list(map(min, zip(*[list(map(milliseconds, runs)) for _ in range(turns)])))


def megabytes(run: Run) -> float:
    """The peak of a first run, so that the buffers which `jit` plans are counted."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def report(rows: Iterable[Row]) -> int:
    """Print the rows, and return the exit status: 1 if any misses its target."""
    table, missed = Table("", "Baseline", "Measured", "Ratio", "At most", box=None), False
    for what, unit, baseline, measured, limit in rows:
        ratio = measured / baseline
        over = limit is not None and ratio > limit
        missed |= over
        figures = f"{baseline:.3g} {unit}", f"{measured:.3g} {unit}", f"{ratio:.2f}"
        table.add_row(what, *figures, f"{limit:.3g}" if limit else "", style="red" * over)
    Console(width=110).print(table)
    return int(missed)
