"""Haiku has no format of its own. People pickle their parameters, or flatten their names."""

from refnn.checkpoint import files
from refnn.checkpoint.files import FileName, file_name
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers.allowlist import unpickle
from refnn.checkpoint.importers.npy import read_npz, read_objects
from refnn.checkpoint.importers.sources import archive, corrupt, opened, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.checkpoint.nodes import MAX_DEPTH
from refnn.core.typing import PyTree

_TYPES = FileType.PICKLE, FileType.ZIP, FileType.NPY_OBJECTS, FileType.SAFETENSORS, FileType.JSON


def load_haiku(path: FileName) -> PyTree:
    """Return what a pickle, an .npz or a safetensors file holds, in Arrays and plain containers.

    A pickle may be gzipped, or be what `np.save` makes of a dict. Flat keys are split at `//`, as
    in `mlp/~/linear_0//w`, or if no key has that, at their last `/`. Nothing in the file is run.
    One that can't be read raises ValueError, which says why.

    >>> import tempfile
    >>> import numpy as np
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/params.npz", **{"mlp/linear/b": np.ones(2, "float32")})
    ...     load_haiku(f"{folder}/params.npz")
    {'mlp/linear': {'b': Array([1., 1.], dtype=float32)}}
    """
    with opened(file_name(path), "a pickle, an .npz or a safetensors file", *_TYPES) as source:
        match source.kind:
            case FileType.PICKLE:
                return unpickle(source)
            case FileType.NPY_OBJECTS:
                return read_objects(source)
            case FileType.ZIP:
                return unflatten(read_npz(archive(source), source.limit))
    with files.opened(file_name(path)) as contents:
        tree = contents.read_all()
        return unflatten(tree) if contents.static is None else tree


def unflatten(flat: dict[str, PyTree]) -> dict[str, PyTree]:
    """Nest values by their keys: a level for each `//`, or else one for `module/name`."""
    root: dict[str, PyTree] = {}
    doubled = any("//" in key for key in flat)
    for key, value in flat.items():
        *modules, name = key.split("//") if doubled else key.rsplit("/", 1)
        # The key of a dict names a module already, and one that has a value is no module.
        if modules and not doubled and (isinstance(value, dict) or modules[0] in flat):
            modules, name = [], key
        if len(modules) >= MAX_DEPTH:
            raise Unreadable(f"is nested deeper than the limit of {MAX_DEPTH} levels.")
        bundle = root
        for module in modules:
            bundle = bundle.setdefault(module, {}) if isinstance(bundle, dict) else bundle
        if not isinstance(bundle, dict) or name in bundle:
            raise corrupt(f"{quoted(key)} makes one name stand for both an array and a module")
        bundle[name] = value
    return root
