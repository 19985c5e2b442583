"""Every format stores an array as a dtype, a shape and bytes. Here they become a value."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refnn.backends.dtypes import DTYPES, ArrayType, DType
from refnn.checkpoint.importers.sources import corrupt, quoted
from refnn.checkpoint.layout import Unreadable
from refnn.core.array import Array
from refnn.core.dtypes import as_dtype
from refnn.core.placement import current_backend
from refnn.core.typing import PyTree

MAX_STRINGS = 2**20  # in one array


def stored_dtype(code: str) -> DType:
    """Return the dtype for a code such as "<f4", if it is a number's or a string's."""
    if re.fullmatch(r"[<>|=]?V2", code):  # all that NumPy knows of bfloat16
        return as_dtype("bfloat16")
    dtype = np.dtype(code) if re.fullmatch(r"[<>|=]?[biufSU][1-9]\d*", code) else None
    if dtype is None or not (dtype.name in DTYPES or dtype.kind in "SU"):
        raise Unreadable(f"holds an array of the dtype {quoted(code)}, which arrays can't have.")
    return dtype


def laid_out(data: bytes, dtype: DType, shape: Sequence[int], fortran: bool) -> NDArray[Any]:
    """View `data` as an array."""
    if min(shape, default=0) < 0:
        raise corrupt("an array has a negative size")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def as_value(data: NDArray[Any]) -> PyTree:
    """Return an Array of the same dtype, which takes the memory over. Strings become Python's."""
    if data.dtype.kind in "SU":
        if math.prod(size or 1 for size in data.shape) > MAX_STRINGS:
            raise Unreadable(f"holds an array of strings past the limit of {MAX_STRINGS:,}.")
        return data.tolist()
    dtype, backend = as_dtype(data.dtype), current_backend()
    data = np.require(data, dtype, ["C_CONTIGUOUS", "ALIGNED"])
    return Array(ArrayType(data.shape, dtype), backend, backend.from_host(data))
