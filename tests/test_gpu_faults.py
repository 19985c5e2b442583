"""Each reason why the cupy backend can't run has its own message. These need no CuPy."""

import importlib.machinery
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from refnn.backends import BackendUnavailableError
from refnn.backends.cupy import CupyBackend

ROOT = Path(__file__).parent.parent


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


def fake_cupy(version="14.2.0", status=0, driver=13000):
    def count():
        if status:
            raise CUDARuntimeError(status)
        return 1

    def no_nvrtc():
        raise RuntimeError("Failure finding libnvrtc.so")

    runtime = types.SimpleNamespace(
        getDeviceCount=count, driverGetVersion=lambda: driver, CUDARuntimeError=CUDARuntimeError
    )
    return types.SimpleNamespace(
        __spec__=importlib.machinery.ModuleSpec("cupy", None),
        __version__=version,
        cuda=types.SimpleNamespace(
            runtime=runtime, nvrtc=types.SimpleNamespace(getVersion=no_nvrtc)
        ),
    )


@pytest.mark.parametrize(
    ("cupy", "device", "message"),
    [
        (None, 0, r"CuPy is not installed. Run `pip install 'refnn\[cuda13\]'`"),
        (fake_cupy("13.6.0"), 0, "CuPy 13.6.0 is older than 14.2"),
        (fake_cupy(status=35, driver=0), 0, "There is no NVIDIA driver"),
        (fake_cupy(status=35, driver=12040), 0, "supports CUDA 12, which is too old"),
        (fake_cupy(status=100), 0, "driver finds no GPU.* CUDA_VISIBLE_DEVICES"),
        (fake_cupy(status=999), 0, "CUDA can't start"),
        (fake_cupy(), 1, "There is no GPU 1: the driver finds 1"),
        (fake_cupy(), 0, "can't find NVIDIA's library NVRTC"),
    ],
)
def test_each_fault_says_what_to_do(cupy, device, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(np, "__version__", "2.1.2")
    with pytest.raises(BackendUnavailableError, match=message):
        CupyBackend(device)


def python(*arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "REFNN_BACKEND": "cupy", "COLUMNS": "300"}
    options = {"cwd": ROOT, "env": os.environ | hidden, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], **options)


def test_without_a_gpu_nothing_runs_on_the_cpu_instead():
    done = python("-c", "import refnn; print(refnn.numpy.ones(2))")
    assert (done.returncode, done.stdout) == (1, "")
    reason = done.stderr.rpartition("BackendUnavailableError: ")[2].strip()
    assert f"Can't run here: {reason}" in python("-m", "refnn", "info").stdout


def test_without_a_gpu_the_hardware_checks_fail():
    done = python("tests/gpu")
    assert (done.returncode, done.stdout) == (2, "")
    assert "There is no GPU here" in done.stderr
