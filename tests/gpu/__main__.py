"""Check the cupy backend: conformance, the tests in this folder, and on hardware the benchmark.

It runs from a bare checkout, with no tox and no network. It never passes by skipping.
"""

import argparse
import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

NEEDED = ["cupy", "ml_dtypes", "numpy", "pytest", "rich", "safetensors", "scipy"]
# On the emulated device each new kernel takes half a second to build, so by default it runs:
SUBSET = " or ".join(
    [
        "test_values and ordinary and not integers",  # every operation, in every float dtype
        "test_values and float32",  # and on edge values, odd shapes, strides and large arrays
        "test_values and integers and ordinary and (sum or max or min or pool or sort or scatter"
        " or gather or conv or matmul)",  # the kernels in .cu files, in every integer dtype
        "test_an_index_out_of_range_raises",
        "test_keys.py",
    ]
)
ORDERS = {"forward": 0, "reversed": 1, "seeded": 7}


def python(title, *arguments, **variables):
    print(f"\n== {title}", flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, **variables}
    return title, subprocess.call([sys.executable, *arguments], cwd=ROOT, env=environment)


def on_the_emulator(everything):
    emulate = "tests/emulator"
    yield python("The emulator's own tests", "-m", "pytest", "-q", emulate)
    # The emulated device, unlike a real one, survives a fork.
    workers = str(min(len(os.sched_getaffinity(0)), 8))
    conform = "refnn", "conform", "--backend", "cupy", "--workers", workers, "--timeout", "600"
    selection = () if everything else ("-k", SUBSET)
    for name, order in ORDERS.items():
        title = f"Conformance, threads in {name} order"
        yield python(title, emulate, *conform, *selection, EMULATOR_ORDER=str(order))
    others = "--ignore=tests/gpu/test_hardware.py"
    yield python("The GPU tests", emulate, "pytest", "-q", "tests/gpu", others)


def on_hardware():
    conform = "refnn", "conform", "--backend", "cupy", "--timeout", "600"
    yield python("Conformance", "-m", *conform)
    others = "--ignore=tests/gpu/test_emulated.py"
    yield python("The GPU tests", "-m", "pytest", "-q", "tests/gpu", others)
    yield python("The benchmark", "benchmarks/gpu.py")


def count_gpus():
    """Ask the driver itself, so that tox can find out before it installs gigabytes."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def main():
    parser = argparse.ArgumentParser("python tests/gpu", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--emulated", action="store_true", help="use the emulated device")
    mode.add_argument("--probe", action="store_true", help="only see that there is a GPU")
    parser.add_argument("--all", action="store_true", help="emulate every conformance case")
    options = parser.parse_args()
    if not options.emulated and not count_gpus():
        parser.exit(
            2,
            "There is no GPU here, or no NVIDIA driver: see that `nvidia-smi` lists one. Nothing "
            "was checked. Without a GPU, run `tox -e gpu-emulated`.\n",
        )
    if options.probe:
        return
    needed = NEEDED if options.emulated else [*NEEDED, "torch"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.exit(2, f"Install {', '.join(missing)} first: see docs/gpu.md.\n")
    steps = on_the_emulator(options.all) if options.emulated else on_hardware()
    if failed := [title for title, status in steps if status]:
        parser.exit(1, f"\nFAILED: {'; '.join(failed)}\n")
    print("\nPASSED on", "the emulated device" if options.emulated else "hardware")


main()
