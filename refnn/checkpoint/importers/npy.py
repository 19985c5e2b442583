"""NumPy's own formats: what `np.save` and `np.savez` write."""

import math
import zipfile

from numpy.lib import format as npy

from refnn.checkpoint.importers.allowlist import unpickle
from refnn.checkpoint.importers.arrays import as_value, laid_out, stored_dtype
from refnn.checkpoint.importers.sources import Source, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.core.typing import PyTree


def read_record(source: Source) -> PyTree:
    """Read what one call of `np.save` wrote. For a dict or a ragged list, that is a pickle."""
    major, _ = npy.read_magic(source)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(source)
    if dtype.kind == "O":
        return unpickle(source)
    dtype = stored_dtype(str(dtype) if dtype.names else dtype.str)
    data = source.read(math.prod(shape) * dtype.itemsize)
    return as_value(laid_out(data, dtype, shape, fortran))


def read_records(source: Source) -> list[PyTree]:
    """Read records that stand end to end."""
    records = []
    while source.left:
        records.append(read_record(source))
    return records


def read_objects(source: Source) -> PyTree:
    """Read a saved container, or a tuple for several, as `unpickle` does."""
    records = read_records(source)
    return records[0] if len(records) == 1 else tuple(records)


def read_npz(archive: zipfile.ZipFile, limit: int) -> dict[str, PyTree]:
    """Read what `np.savez` wrote."""
    if odd := [name for name in archive.namelist() if not name.endswith(".npy")]:
        raise Unreadable(
            f"is a zip archive, but no .npz file: it holds {quoted(odd[0])}. Read a .keras file "
            "with `load_keras`, and unpack any other archive."
        )
    arrays = {}
    for member in archive.infolist():
        with archive.open(member) as file:
            source = Source(file, member.file_size, limit)
            arrays[member.filename.removesuffix(".npy")] = read_record(source)
            source.read(source.left)  # the checksum is compared at the end
    return arrays
