"""These tests need a GPU or the emulated device, and fail without one: run `python tests/gpu`."""

import sys
from pathlib import Path

import pytest

import refnn

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests")]


@pytest.fixture(autouse=True)
def backend():
    with refnn.use_backend("cupy"):
        yield refnn.backends.get("cupy")


@pytest.fixture(params=["mlp-small", "mlp", "cnn", "transformer"])
def small_workload(request):
    """Each of the benchmark's models, scaled down."""
    from workloads import WORKLOADS

    work = WORKLOADS[request.param]
    return work._replace(batch=work.batch // 8, extent=work.extent // 7, width=work.width // 8)
