"""One float32 training step under `jit`, against PyTorch's eager one. Needs torch."""

import multiprocessing
import os
import sys
from collections.abc import Callable

from measure import Row, milliseconds, report
from workloads import NAMES, Step, refnn_step, torch_step

TARGETS = {"mlp-small": 0.5, "mlp": 1.15}
TURNS = 3


def _time(make_step: Callable[[str], Step], name: str) -> float:
    return milliseconds(make_step(name))


def race(name: str) -> Row:
    """The contenders take turns, each time in a fresh process."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        turns = [
            [pool.apply(_time, (f, name)) for f in (torch_step, refnn_step)] for _ in range(TURNS)
        ]
    theirs, ours = map(min, zip(*turns))
    return Row(f"{name}, refnn against PyTorch", "ms", theirs, ours, TARGETS.get(name))


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    sys.exit(report(map(race, sys.argv[1:] or NAMES)))
