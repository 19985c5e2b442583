"""These tests need a GPU or the emulated device, and fail without one: run `python tests/gpu`."""

import os
import sys
from pathlib import Path

import pytest

import refnn

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests")]

# A file of the tests that earlier processes began. A new one takes over after each failure.
BEGUN = os.environ.get("GPU_TESTS_BEGUN")


def pytest_collection_modifyitems(items):
    begun = Path(BEGUN).read_text("utf-8").splitlines() if BEGUN else []
    items[:] = [item for item in items if item.nodeid not in begun]


def pytest_runtest_logstart(nodeid):
    if BEGUN:
        with open(BEGUN, "a", encoding="utf-8") as file:
            print(nodeid, file=file)


@pytest.fixture(autouse=True)
def backend():
    with refnn.use_backend("cupy"):
        yield (gpu := refnn.backends.get("cupy"))
    gpu.synchronize(None)  # so that a fault which is reported late fails the test that made it


@pytest.fixture(params=["mlp-small", "mlp", "cnn", "transformer"])
def small_workload(request):
    """Each of the benchmark's models, scaled down."""
    from workloads import WORKLOADS

    work = WORKLOADS[request.param]
    return work._replace(batch=work.batch // 8, extent=work.extent // 7, width=work.width // 8)
