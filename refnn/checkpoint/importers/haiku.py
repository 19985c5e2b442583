"""Haiku has no format of its own. People pickle their parameters, or flatten them for NumPy."""

import zipfile
from typing import Any

from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers.allowlist import unpickle
from refnn.checkpoint.importers.arrays import read_npz
from refnn.checkpoint.importers.sources import archive, corrupt, opened, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.nodes import MAX_DEPTH
from refnn.tree import Tree


def load_haiku(path: FileName) -> Tree:
    """Return what a pickle or an .npz file holds, with Arrays for arrays and dicts for mappings.

    A pickle may be gzipped. An .npz file's keys are split at `//`, as in `mlp/~/linear_0//w`.
    Nothing in the file is run. One that can't be read raises ValueError, which says why.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/params.npz", **{"linear//b": np.ones(2, "float32")})
    ...     load_haiku(f"{folder}/params.npz")
    {'linear': {'b': Array([1., 1.], dtype=float32)}}
    """
    with opened(
        file_name(path), "a pickle or an .npz file", FileType.PICKLE, FileType.ZIP
    ) as source:
        if source.kind is FileType.PICKLE:
            return unpickle(source)
        return read_flattened(archive(source), source.limit)


def read_flattened(npz: zipfile.ZipFile, limit: int) -> dict[str, Any]:
    """Read an .npz file into dicts, one level for each `//` in a key."""
    root: dict[str, Any] = {}
    for key, array in read_npz(npz, limit).items():
        *modules, name = key.split("//")
        if len(modules) >= MAX_DEPTH:
            raise Unreadable(f"is nested deeper than the limit of {MAX_DEPTH} levels.")
        bundle = root
        for module in modules:
            bundle = bundle.setdefault(module, {}) if isinstance(bundle, dict) else bundle
        if not isinstance(bundle, dict) or name in bundle:
            raise corrupt(f"{quoted(key)} makes one name stand for both an array and a module")
        bundle[name] = array
    return root
