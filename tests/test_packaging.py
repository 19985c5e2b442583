"""A wheel holds the whole package, and works far from the repository."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
INSTALLED_AS = {"refnn": "refnn", "backends": "refnn/backends", "conformance": "refnn/conformance"}


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_under(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the repository, so that nothing left by an earlier build can help."""
    copy = tmp_path_factory.mktemp("source")
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns(".*"))
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def installation(source, tmp_path_factory):
    """The contents of a wheel, built by way of the source archive."""
    python("-m", "build", "--no-isolation", cwd=source)
    folder = tmp_path_factory.mktemp("site packages")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder


def test_the_wheel_holds_every_source_spec_and_vector_file(source, installation):
    expected = {
        f"{installed}/{file}"
        for folder, installed in INSTALLED_AS.items()
        for file in files_under(source / folder)
        if "__pycache__" not in file
    }
    assert {file for file in files_under(installation) if ".dist-info/" not in file} == expected


def test_the_wheel_runs_from_another_folder_and_leaves_no_cache(installation, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(installation)}
    options = {"cwd": tmp_path, "env": environment}
    where = python("-B", "-c", "import refnn.conformance as c; print(c.__file__)", **options)
    assert Path(where.strip()).is_relative_to(installation)
    before = files_under(installation)
    assert "PASSED" in python("-B", "-m", "refnn", "conform", "-k", "test_models.py", **options)
    assert files_under(installation) == before
    assert files_under(tmp_path) == set()


def test_importing_refnn_loads_numpy_only():
    loaded = set(python("-c", "import sys, refnn; print(*sys.modules)").split())
    assert "numpy" in loaded
    assert loaded.isdisjoint({"scipy", "ml_dtypes", "pytest", "rich"})
