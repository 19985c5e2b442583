"""Trax pickles a dict of flat lists. From 2021 the weights are in a second file beside it."""

import errno
import os
import re
from typing import Any

from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers.allowlist import unpickle
from refnn.checkpoint.importers.arrays import as_value, read_records
from refnn.checkpoint.importers.sources import opened
from refnn.core.array import Array, ShapeDtypeStruct
from refnn.core.dtypes import as_dtype


def load_trax(path: FileName) -> dict[str, Any]:
    """Return a dict of `flat_weights`, `flat_state` and whatever else Trax saved.

    The first two are lists in the layers' depth-first order; `Layer.init_from_file` puts them into
    a model. Nothing in the file is run. One that can't be read raises ValueError, which says why,
    and FileNotFoundError if its weights were in a second file that is missing.
    """
    path = file_name(path)
    with opened(path, "a Trax checkpoint", FileType.PICKLE) as source:
        contents = unpickle(source)
    if not is_trax(contents):
        raise ValueError(
            f"{path} is not a Trax checkpoint: it has no `flat_weights`. Read it with `load_haiku`."
        )
    return {"flat_weights": [], "flat_state": []} | with_weights(path, contents)[0]


def is_trax(contents: Any) -> bool:
    return isinstance(contents, dict) and "flat_weights" in contents


def with_weights(path: str, contents: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the pickle's contents with the weights in place, and the files that were read."""
    weights, paths = contents["flat_weights"], [path]
    if isinstance(weights, int):  # how hard the second file was compressed
        paths.append(_companion(path))
        with opened(paths[1], "a file of Trax's weights", FileType.NPY) as source:
            weights = read_records(source)
    for flat in weights, contents.get("flat_state", []):
        if not isinstance(flat, list | tuple):
            raise ValueError(f"{path} is not a Trax checkpoint: its weights or state are no list.")
    return contents | {"flat_weights": list(map(_from_bits, weights))}, paths


def _companion(path: str) -> str:
    stem = re.sub(r"(?i)(\.pkl)?(\.gz)?$", "", path, count=1)
    usual = f"{stem}.weights.npy.gz"
    for candidate in usual, f"{stem}.weights.npy", f"{stem}.WEIGHTS.NPY.GZ", f"{path}.npy":
        if os.path.exists(candidate):
            return candidate
    reason = f"The companion file that holds the weights of {path} is missing. Put it beside that"
    raise FileNotFoundError(errno.ENOENT, reason, usual)


def _from_bits(weight: Any) -> Any:
    if isinstance(weight, Array) and weight.dtype == "uint16":
        return as_value(weight.numpy().view(as_dtype("bfloat16")))
    return weight


def as_text(signature: Any) -> str:
    """Spell a shape and a dtype as a refnn checkpoint stores them: "int32 128 12"."""
    return " ".join(map(str, [signature.dtype, *signature.shape]))


def from_text(text: str) -> ShapeDtypeStruct:
    dtype, *sizes = text.split()
    return ShapeDtypeStruct(map(int, sizes), dtype)
