"""Trax pickles a dict of flat lists. From 2021 the long ones are in files beside it."""

import errno
import itertools
import os
import re

from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers.allowlist import unpickle
from refnn.checkpoint.importers.arrays import as_value
from refnn.checkpoint.importers.npy import read_records
from refnn.checkpoint.importers.sources import opened
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype
from refnn.core.typing import PyTree
from refnn.transforms.abstract import ShapeDtypeStruct


def load_trax(path: FileName) -> dict[str, PyTree]:
    """Return a dict of `flat_weights`, `flat_state` and whatever else Trax saved.

    The first two are lists in the layers' depth-first order; `Layer.init_from_file` puts them into
    a model. Nothing in the file is run. One that can't be read raises ValueError, which says why,
    and FileNotFoundError if its weights were in a second file that is missing. The optimizers'
    slots are a list for each task in `slots_per_task`, which is left out if their files are gone.
    """
    path = file_name(path)
    with opened(path, "a Trax checkpoint", FileType.PICKLE) as source:
        contents = unpickle(source)
    if not is_trax(contents):
        raise ValueError(
            f"{path} is not a Trax checkpoint: it has no `flat_weights`. Read it with `load_haiku`."
        )
    return {"flat_weights": [], "flat_state": []} | with_companions(path, contents)[0]


def is_trax(contents: object) -> bool:
    return isinstance(contents, dict) and "flat_weights" in contents


def with_companions(
    path: str, contents: dict[str, PyTree], slots: bool = True
) -> tuple[dict[str, PyTree], list[str]]:
    """Return the pickle's contents with the arrays in place, and the files that were read.

    An integer stands for arrays that are in another file, and says how hard that was compressed.
    """
    contents, paths = dict(contents), [path]
    stem = re.sub(r"(?i)(\.pkl)?(\.gz)?$", "", path, count=1)

    def read(companion: str, *may_be: None) -> list[PyTree]:
        paths.append(companion)
        with opened(companion, "a file of Trax's arrays", FileType.NPY, *may_be) as source:
            return list(map(_from_bits, read_records(source)))

    if isinstance(contents["flat_weights"], int):
        found = _existing(stem, "weights") or f"{path}.npy"
        if not os.path.exists(found):
            reason = f"The companion file with the weights of {path} is missing. Put it beside that"
            raise FileNotFoundError(errno.ENOENT, reason, f"{stem}.weights.npy.gz")
        contents["flat_weights"] = read(found)
    if slots and isinstance(contents.get("slots_per_task"), int):
        # The file of an optimizer without slots is empty, and so of no type.
        files = (_existing(stem, f"opt_slots{i}") for i in itertools.count())
        contents["slots_per_task"] = [read(x, None) for x in itertools.takewhile(bool, files)]
        if not contents["slots_per_task"]:  # published models seldom come with them
            del contents["slots_per_task"]
    for flat in contents["flat_weights"], contents.get("flat_state", []):
        if not isinstance(flat, list | tuple):
            raise ValueError(f"{path} is not a Trax checkpoint: its weights or state are no list.")
    return contents | {"flat_weights": list(map(_from_bits, contents["flat_weights"]))}, paths


def _existing(stem: str, part: str) -> str:
    """Return the name of a companion file, or "" if there is none."""
    endings = f"{part}.npy.gz", f"{part}.npy", f"{part}.npy.gz".upper()
    return next(filter(os.path.exists, (f"{stem}.{ending}" for ending in endings)), "")


def _from_bits(weight: PyTree) -> PyTree:
    if isinstance(weight, Array) and weight.dtype == "uint16":
        return as_value(weight.numpy().view(as_dtype("bfloat16")))
    return weight


def as_text(signature: ShapeDtypeStruct) -> str:
    """Spell a shape and a dtype as a refnn checkpoint stores them: "int32 128 12"."""
    return " ".join(map(str, [signature.dtype, *signature.shape]))


def from_text(text: str) -> ShapeDtypeStruct:
    dtype, *sizes = text.split()
    return ShapeDtypeStruct(map(int, sizes), dtype)
