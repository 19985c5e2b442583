"""The safetensors library does the reading and writing. This file turns its errors into answers."""

import errno
import inspect
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from refnn.checkpoint.atomic import replacing
from refnn.checkpoint.filetypes import diagnose
from refnn.checkpoint.layout import KEY, Tensor, Unreadable, by_name, decode
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, as_dtype
from refnn.core.placement import current_backend
from refnn.tree import Tree

FileName = str | os.PathLike[str]

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def file_name(path: FileName) -> str:
    """Return `path` as a string, or raise TypeError."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"Expected the path of a checkpoint, but got {type(path).__name__}. The path is the "
            "first argument: `save(path, tree)`, `load(path)`."
        )
    return os.fsdecode(path)


def write(path: str, tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    """Replace the file at `path` with a safetensors file, or raise OSError and leave it alone."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, metadata)
            with _safe_open(temporary):  # old releases write headers that are too long to read
                pass
        except SafetensorError as error:
            if code := re.search(r"(?:os error|code:) (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
            raise OSError(errno.EIO, f"safetensors can't write this ({error})") from error


@dataclass(frozen=True)
class Contents:
    """An open checkpoint. `tree` has a Tensor for each array, so it can be checked unread."""

    tree: Tree
    _file: Any

    def read(self, leaf: Any) -> Any:
        """Return a leaf of `tree` as a value. An array gets memory of its own."""
        if not isinstance(leaf, Tensor):
            return leaf
        try:
            data = self._file.get_tensor(leaf.name)
        except (ValueError, OverflowError) as error:  # a shape that NumPy can't have
            raise Unreadable(f"is corrupt: {leaf.name!r:.80} can't be read ({error}).") from error
        backend = current_backend()
        return Array(leaf.type, backend, backend.from_host(data))


@contextmanager
def opened(path: str, or_plain: bool = False) -> Iterator[Contents]:
    """Open a checkpoint. Any other file raises ValueError, which says what it is.

    With `or_plain`, another program's safetensors file opens too, as a dict by name.
    """
    from safetensors import SafetensorError

    open(path, "rb").close()  # Python's errors name the file and the cause; the library's don't
    try:
        with _safe_open(path) as file:
            names = file.keys()
            types = {name: _type(file.get_slice(name)) for name in names}
            metadata = file.metadata() or {}
            plain = or_plain and KEY not in metadata
            yield Contents(by_name(types) if plain else decode(metadata, types), file)
    except SafetensorError as error:
        raise ValueError(f"{path} {diagnose(path, str(error))}") from None
    except Unreadable as error:
        raise ValueError(f"{path} {error}") from None


def _safe_open(path: str) -> Any:
    from safetensors import safe_open

    # Without "pread" the file is mapped, and its pages count as our memory until it is closed.
    options: dict[str, Any] = {}
    if "backend" in inspect.signature(safe_open).parameters:
        options["backend"] = "pread"
    return safe_open(path, "numpy", **options)


def _type(tensor: Any) -> ArrayType | None:
    """Return None for a dtype that arrays lack. Naming bfloat16 teaches it to the library."""
    dtype = _DTYPES.get(tensor.get_dtype())
    return None if dtype is None else ArrayType(tuple(tensor.get_shape()), as_dtype(dtype))
