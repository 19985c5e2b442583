"""On GPU 0: a jitted training step against PyTorch's eager one, and kernels against the card's
memory bandwidth. Needs CuPy and torch.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from measure import Row, fresh_processes, milliseconds, report
from workloads import WORKLOADS, Step, Workload, refnn_step, torch_step

import refnn
from refnn import numpy as jnp
from refnn.ops import catalog

TURNS, REPEATS = 3, 20
MATRIX = (2**16, 2**10)  # several times the size of any GPU's cache
SHARE_OF_BANDWIDTH = 0.7
_MEMORY_KILOHERTZ, _MEMORY_BUS_BITS = 36, 37  # from cudaDeviceAttr


def _time(make_step: Callable[[Workload], Step], work: Workload, backend: str) -> float:
    with refnn.use_backend(backend):
        return milliseconds(make_step(work))


def steps(workloads: dict[str, Workload], device: str = "cuda") -> Iterator[Row]:
    """Each step ends by reading its loss. The two take turns, each time in a fresh process."""
    contenders = (functools.partial(torch_step, device=device), "cpu"), (refnn_step, "cupy")
    with fresh_processes() as pool:
        for name, work in workloads.items():
            for what, size in [(name, work), (f"{name} x10", work._replace(batch=10 * work.batch))]:
                turns = [
                    [pool.apply(_time, (step, size, backend)) for step, backend in contenders]
                    for _ in range(TURNS)
                ]
                theirs, ours = map(min, zip(*turns))
                yield Row(f"{what}, refnn against PyTorch", "ms", theirs, ours, 1)


def bandwidths(shape: tuple[int, int]) -> Iterator[Row]:
    """The baseline is the time that the bytes which must move would take at the card's peak."""
    import cupy

    attribute = cupy.cuda.runtime.deviceGetAttribute
    bytes_per_ms = 2 * attribute(_MEMORY_KILOHERTZ, 0) * attribute(_MEMORY_BUS_BITS, 0) / 8
    for dtype in ("float32", "bfloat16"):
        for name, args, params in _calls(shape, dtype):
            call = functools.partial(catalog()[name].results, *args, **params)
            moved = sum(x.nbytes for x in [*args, *call()])
            moved += args[0].nbytes * (name == "batch_norm")  # it reads x for the mean, and again
            taken = milliseconds(functools.partial(_repeat, call)) / REPEATS
            what = f"{name} in {dtype}, against peak bandwidth"
            yield Row(what, "ms", moved / bytes_per_ms, taken, 1 / SHARE_OF_BANDWIDTH)


def _repeat(call: Callable[[], Any]) -> None:
    for _ in range(REPEATS):
        results = call()
    results[0].block_until_ready()


def _calls(shape: tuple[int, int], dtype: str) -> list[tuple[str, list[Any], dict[str, Any]]]:
    rng = np.random.default_rng(0)
    x, y, z = (jnp.asarray(rng.random(shape, np.float32), dtype) for _ in range(3))
    row, labels, half = x[0], jnp.asarray(rng.integers(shape[1], size=shape[0])), jnp.asarray(0.5)
    return [
        ("add", [x, y], {}),
        ("cast", [x], {"dtype": np.dtype(np.float16)}),
        ("gelu", [x], {}),
        ("dropout", [x, refnn.random.PRNGKey(0)], {"rate": 0.1}),
        ("adam_update", [x, y, z, half, half], {"b1": 0.9, "b2": 0.99, "eps": 1e-8, "eps_root": 0}),
        ("sum", [x], {"axes": (0,), "keepdims": False}),
        ("softmax", [x], {}),
        ("softmax_cross_entropy", [x, labels], {}),
        ("layer_norm", [x, row, row], {"eps": 1e-5}),
        ("batch_norm", [x, row, row], {"eps": 1e-5}),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=[*WORKLOADS, "bandwidth"], help="default: all")
    part = parser.parse_args().part
    try:
        print(refnn.backends.get("cupy").describe())
    except refnn.backends.BackendUnavailableError as error:
        print(f"This benchmark needs a GPU. {error}", file=sys.stderr)
        return 2
    rows = list(steps({name: work for name, work in WORKLOADS.items() if part in (name, None)}))
    with refnn.use_backend("cupy"):
        return report([*rows, *(bandwidths(MATRIX) if part in ("bandwidth", None) else ())])


if __name__ == "__main__":
    sys.exit(main())
