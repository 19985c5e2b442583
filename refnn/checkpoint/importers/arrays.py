"""Every format stores an array as a dtype, a shape and bytes. Here they become a value."""

import math
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from refnn.checkpoint.importers.sources import Source, corrupt, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.core.array import Array
from refnn.core.dtypes import NAMES, ArrayType, DType, as_dtype
from refnn.core.placement import current_backend

MAX_STRINGS = 2**20  # in one array


def stored_dtype(code: str) -> DType:
    """Return the dtype for a code such as "<f4", if it is a number's or a string's."""
    if re.fullmatch(r"[<>|=]?V2", code):  # all that NumPy knows of bfloat16
        return as_dtype("bfloat16")
    if re.fullmatch(r"[<>|=]?O\d*", code):
        raise Unreadable(
            "holds an array of Python objects (dtype object), which is refused. `np.save` and "
            "`np.savez` make one of a dict: save each array under a key `module//name` instead."
        )
    dtype = np.dtype(code) if re.fullmatch(r"[<>|=]?[biufSU][1-9]\d*", code) else None
    if dtype is None or not (dtype.name in NAMES or dtype.kind in "SU"):
        raise Unreadable(f"holds an array of the dtype {quoted(code)}, which arrays can't have.")
    return dtype


def laid_out(data: bytes, dtype: DType, shape: Sequence[int], fortran: bool) -> NDArray[Any]:
    """View `data` as an array."""
    if min(shape, default=0) < 0:
        raise corrupt("an array has a negative size")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def as_value(data: NDArray[Any]) -> Any:
    """Return an Array of the same dtype, which takes the memory over. Strings become Python's."""
    if data.dtype.kind in "SU":
        if math.prod(size or 1 for size in data.shape) > MAX_STRINGS:
            raise Unreadable(f"holds an array of strings past the limit of {MAX_STRINGS:,}.")
        return data.tolist()
    dtype, backend = as_dtype(data.dtype), current_backend()
    data = np.require(data, dtype, ["C_CONTIGUOUS", "ALIGNED"])
    return Array(ArrayType(data.shape, dtype), backend, backend.from_host(data))


def read_record(source: Source) -> Any:
    """Read what one call of `np.save` wrote."""
    major, _ = npy.read_magic(source)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(source)
    dtype = stored_dtype(str(dtype) if dtype.names else dtype.str)
    data = source.read(math.prod(shape) * dtype.itemsize)
    return as_value(laid_out(data, dtype, shape, fortran))


def read_records(source: Source) -> list[Any]:
    """Read records that stand end to end."""
    records = []
    while source.left:
        records.append(read_record(source))
    return records


def read_npz(archive: zipfile.ZipFile, limit: int) -> dict[str, Any]:
    """Read what `np.savez` wrote."""
    if odd := [name for name in archive.namelist() if not name.endswith(".npy")]:
        raise Unreadable(
            f"is a zip archive, but no .npz file: it holds {quoted(odd[0])}. Read a .keras file "
            "with `load_keras`. PyTorch's files can't be read; unpack any other archive."
        )
    arrays = {}
    for member in archive.infolist():
        with archive.open(member) as file:
            source = Source(file, member.file_size, limit)
            arrays[member.filename.removesuffix(".npy")] = read_record(source)
            source.read(source.left)  # the checksum is compared at the end
    return arrays
