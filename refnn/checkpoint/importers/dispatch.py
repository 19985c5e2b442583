"""Reads a file of any format that refnn knows, told by its content."""

from typing import NamedTuple

from refnn.checkpoint import files
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers import keras, sources, trax
from refnn.checkpoint.importers.allowlist import unpickle
from refnn.checkpoint.importers.arrays import read_records
from refnn.checkpoint.importers.haiku import read_flattened
from refnn.checkpoint.nodes import rebuild
from refnn.tree import Tree

_KINDS = FileType.SAFETENSORS, FileType.PICKLE, FileType.ZIP, FileType.HDF5, FileType.NPY


class Loaded(NamedTuple):
    format: str
    tree: Tree
    paths: list[str]  # the file, and any companion


def load_any(path: str, types_only: bool = False) -> Loaded:
    """With `types_only`, a format that allows it leaves each array unread, as a Tensor."""
    with sources.opened(path, "a checkpoint", *_KINDS) as source:
        match source.kind:
            case FileType.HDF5:
                return Loaded("Keras HDF5", keras.read_hdf5(path, source.limit), [path])
            case FileType.NPY:
                return Loaded("NumPy records", read_records(source), [path])
            case FileType.ZIP:
                members = sources.archive(source)
                if keras.WEIGHTS_MEMBER in members.namelist():
                    return Loaded(
                        "Keras archive", keras.read_archive(members, source.limit), [path]
                    )
                return Loaded("NumPy archive", read_flattened(members, source.limit), [path])
            case FileType.PICKLE:
                tree = unpickle(source)
    if source.kind is FileType.PICKLE:
        if trax.is_trax(tree):
            return Loaded("Trax checkpoint", *trax.with_weights(path, tree))
        return Loaded("pickle", tree, [path])
    with files.opened(path, or_plain=True) as contents:
        tree = (
            contents.tree if types_only else rebuild(contents.tree, lambda _, x: contents.read(x))
        )
    return Loaded("safetensors", tree, [path])
