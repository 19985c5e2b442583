"""Vectors are arrays recorded from another framework, so that cases can run without it.

Each set is one safetensors file in this folder, whose metadata holds the version of the format and
of the programs that made it. The scripts in `recording/` write them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16", which safetensors asks for
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

FOLDER = Path(__file__).parent
FORMAT_VERSION = 1


def load(name: str) -> dict[str, NDArray[Any]]:
    """Return the arrays that were saved as `name`.

    Raises FileNotFoundError if there are none, and ValueError if this refnn can't read the file.
    """
    path = _path(name)
    if not path.is_file():
        known = ", ".join(sorted(found.stem for found in FOLDER.glob("*.safetensors")))
        raise FileNotFoundError(
            f"There are no vectors named {name!r}, only: {known}. The scripts in "
            "refnn.conformance.recording record them."
        )
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            _check_format(path, file.metadata() or {})
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore or record it again.") from error


def save(name: str, arrays: Mapping[str, ArrayLike], made_with: Mapping[str, str]) -> None:
    """Write `arrays` as `name`. `made_with` maps each program that made them to its version."""
    _path(name).write_bytes(tensor_file(arrays, **made_with, format_version=str(FORMAT_VERSION)))


def tensor_file(tensors: Mapping[str, ArrayLike], **metadata: str) -> bytes:
    """Return the contents of a safetensors file."""
    # safetensors copies memory as it lies, so a transposed array must be put in order first.
    ordered = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    return safetensors.numpy.save(ordered, metadata or None)


def _path(name: str) -> Path:
    return FOLDER / f"{name}.safetensors"


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    version = metadata.get("format_version", "")
    if not version.isdecimal():
        raise ValueError(f"{path} has no format version. Write vectors with `vectors.save`.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, and this refnn reads up to {FORMAT_VERSION}. "
            "Upgrade refnn, or record the vectors again."
        )
