"""One contender in a race, in a process of its own. It times a burst of steps when asked."""

import functools
import json
import os
import resource
import statistics
import subprocess
import sys
import time

from workloads import Workload, haiku_step, refnn_step, torch_step

MAKERS = {
    "refnn": refnn_step,
    "refnn eager": functools.partial(refnn_step, jit=False),
    "refnn bfloat16": functools.partial(refnn_step, policy="p=f32,c=bf16,o=f32"),
    "PyTorch": torch_step,
    "PyTorch tuned": functools.partial(torch_step, tuned=True),
    "Haiku": haiku_step,
}


class Contender:
    """Knows its `start` in seconds, its peak `memory` in MiB by then, and its fifth `loss`."""

    def __init__(self, name: str, work: Workload, one_thread: bool = True) -> None:
        # A forced core type slows NumPy's BLAS, so no setting of the caller's is passed on.
        blas = ("OPENBLAS_", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
        env = {key: value for key, value in os.environ.items() if not key.startswith(blas)}
        if one_thread:
            env.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
        self.name, began = name, time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, __file__, json.dumps([name, work, one_thread])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        )
        self.memory = self._reply()
        self.start = time.perf_counter() - began
        self.loss = self._reply()

    def milliseconds(self) -> float:
        """The median of a burst of steps."""
        print(file=self._process.stdin, flush=True)
        return self._reply()

    def close(self) -> None:
        self._process.communicate()

    def _reply(self) -> float:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self.name} stopped; its error is above. `tox -e bench` installs the peers.")
        return float(line)


def race(contenders: list[Contender], turns: int) -> dict[str, float]:
    """Each one's best burst. They take turns, so that a slow spell of the machine hits them all."""
    bursts = [[one.milliseconds() for one in contenders] for _ in range(turns)]
    for one in contenders:
        one.close()
    return {one.name: min(times) for one, times in zip(contenders, zip(*bursts))}


def serve(name: str, work: list[int], one_thread: bool) -> None:
    if one_thread and hasattr(os, "sched_setaffinity"):  # the only limit that XLA keeps to
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    step = MAKERS[name](Workload(*work))
    step()
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, flush=True)
    print([step() for _ in range(4)][-1], flush=True)
    for _ in sys.stdin:
        times: list[float] = []
        while sum(times) < 0.2 or len(times) < 3:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        print(1e3 * statistics.median(times), flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
