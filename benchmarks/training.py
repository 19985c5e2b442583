"""One training step under `jit`: against PyTorch's eager one, and in bfloat16. Needs torch."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence

from measure import Row, fresh_processes, milliseconds, report
from workloads import WORKLOADS, Step, Workload, refnn_step, torch_step

MakeStep = Callable[[Workload], Step]

TARGETS = {"mlp-small": 0.5, "mlp": 1.15}
TURNS = 3


def _time(make_step: MakeStep, name: str) -> float:
    return milliseconds(make_step(WORKLOADS[name]))


def race(name: str, *contenders: MakeStep) -> list[float]:
    """Return each one's best time. They take turns, each time in a fresh process."""
    with fresh_processes() as pool:
        turns = [[pool.apply(_time, (step, name)) for step in contenders] for _ in range(TURNS)]
    return list(map(min, zip(*turns)))


def rows(names: Sequence[str]) -> Iterator[Row]:
    for name in names:
        theirs, ours = race(name, torch_step, refnn_step)
        yield Row(f"{name}, refnn against PyTorch", "ms", theirs, ours, TARGETS.get(name))
    if "mlp" in names:
        mixed = functools.partial(refnn_step, policy="p=f32,c=bf16,o=f32")
        full, half = race("mlp", refnn_step, mixed)
        yield Row("mlp, bfloat16 against float32", "ms", full, half, 2)


if __name__ == "__main__":
    sys.exit(report(rows(sys.argv[1:] or list(WORKLOADS))))
