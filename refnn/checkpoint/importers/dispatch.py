"""Reads a file of any format that refnn knows, told by its content."""

from typing import NamedTuple

from refnn.checkpoint import files
from refnn.checkpoint.filetypes import FileType
from refnn.checkpoint.importers import gguf, haiku, keras, npy, sources, trax
from refnn.checkpoint.importers.allowlist import unpickle
from refnn.core.typing import PyTree

OWN_FORMAT = "refnn checkpoint"
_TYPES = (
    *(FileType.SAFETENSORS, FileType.JSON, FileType.PICKLE, FileType.ZIP, FileType.HDF5),
    *(FileType.NPY, FileType.NPY_OBJECTS, FileType.GGUF),
)


class Loaded(NamedTuple):
    format: str
    tree: PyTree
    paths: list[str]  # the file, and any companions


def load_any(path: str, types_only: bool = False, slots: bool = True) -> Loaded:
    """With `types_only`, a format that allows it leaves each array unread, as a Tensor.

    Without `slots`, the files of Trax's optimizers aren't opened.
    """
    with sources.opened(path, "a checkpoint", *_TYPES) as source:
        match source.kind:
            case FileType.HDF5:
                return Loaded("Keras HDF5", keras.read_weights(path, source), [path])
            case FileType.NPY:
                return Loaded("NumPy records", npy.read_records(source), [path])
            case FileType.NPY_OBJECTS:
                return Loaded("NumPy objects", npy.read_objects(source), [path])
            case FileType.ZIP:
                members = sources.archive(source)
                if keras.WEIGHTS_MEMBER in members.namelist():
                    return Loaded("Keras archive", keras.read_weights(path, source), [path])
                tree = haiku.unflatten(npy.read_npz(members, source.limit))
                return Loaded("NumPy archive", tree, [path])
            case FileType.PICKLE:
                tree = unpickle(source)
    if source.kind is FileType.GGUF:
        return Loaded("GGUF", gguf.read_gguf(path), [path])
    if source.kind is FileType.PICKLE:
        if trax.is_trax(tree):
            return Loaded("Trax checkpoint", *trax.with_companions(path, tree, slots))
        return Loaded("pickle", tree, [path])
    with files.opened(path) as contents:
        name = "safetensors" if contents.static is None else OWN_FORMAT
        return Loaded(name, contents.tree if types_only else contents.read_all(), contents.paths)
