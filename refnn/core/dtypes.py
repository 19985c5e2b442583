"""The dtypes, and which of them a mixture gives.

The rule is JAX's, not NumPy's: a float never widens because it met an integer, and a *weak* value
(a Python scalar, or what was computed from such scalars alone) takes on its partner's dtype.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from refnn.backends.dtypes import DTYPES
from refnn.backends.dtypes import ArrayType as ArrayType
from refnn.backends.dtypes import DType as DType
from refnn.backends.dtypes import Shape as Shape
from refnn.core.scope import Scope

BOOL, FLOAT32 = np.dtype(bool), np.dtype(np.float32)

x64 = Scope("x64", False, under_jit="key")


def enable_x64(new_val: bool = True) -> AbstractContextManager[bool]:
    """Within a `with` block, make the default dtypes 64 bits wide and keep 64-bit host data."""
    return x64.set(bool(new_val))


# Each dtype, and those just above it. A mixture gives the lowest one that is above all its parts.
# "int" and "float" stand for the weak types.
_LATTICE = {name: row.promotes_to for name, row in DTYPES.items()}
_LATTICE |= {"int": ("uint8", "int8"), "float": ("float16", "bfloat16")}
NAMES = tuple(DTYPES)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"  # NumPy gives bfloat16 no kind of its own


def accumulator(dtype: DType) -> DType:
    """Return the dtype in which to compute: 16-bit floats are for storage only."""
    return FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def narrow(dtype: DType) -> DType:
    """Return the dtype that host data has on entry: at most 32 bits, unless x64 is enabled."""
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize == 8 and not x64.get() else dtype


def as_dtype(spec: Any) -> DType:
    """Return the dtype that `spec` names. Python's `int` and `float` name the default ones."""
    if spec is int or spec is float:
        return narrow(np.dtype(spec))
    if spec is None:
        raise TypeError("None is not a dtype.")
    if isinstance(spec, str) and spec == "bfloat16":
        import ml_dtypes  # takes most of a second, so only those who use it pay

        spec = ml_dtypes.bfloat16
    return _supported(np.dtype(spec))


@functools.cache
def _supported(dtype: DType) -> DType:
    if dtype.name not in NAMES:
        raise TypeError(f"Arrays can't hold {dtype}. The dtypes are {', '.join(NAMES)}.")
    return np.dtype(dtype.type)  # in this machine's byte order


def promote(*types: tuple[DType, bool]) -> tuple[DType, bool]:
    """Return the (dtype, weak) that a mixture of such pairs gives.

    >>> promote((np.dtype("int32"), False), (np.dtype("float16"), False))
    (dtype('float16'), False)
    >>> promote((np.dtype("int8"), False), (np.dtype("float32"), True))
    (dtype('float32'), True)
    """
    return _promote(types, x64.get())


@functools.lru_cache(maxsize=1024)
def _promote(types: tuple[tuple[DType, bool], ...], wide: bool) -> tuple[DType, bool]:
    common = frozenset.intersection(*[_at_or_above(_node(*pair)) for pair in types])
    lowest = next(name for name in common if _at_or_above(name) == common)
    weak = lowest in ("int", "float")
    dtype = as_dtype(f"{lowest}64" if weak else lowest)
    # int32 with uint32 gives int64 only for those who already work in 64 bits.
    asked_for_64 = wide or any(part.itemsize == 8 for part, _ in types)
    return (dtype if asked_for_64 else narrow(dtype)), weak


def _node(dtype: DType, weak: bool) -> str:
    if not weak or dtype == BOOL:
        return dtype.name
    return "float" if is_float(dtype) else "int"


@functools.cache
def _at_or_above(name: str) -> frozenset[str]:
    return frozenset([name]).union(*map(_at_or_above, _LATTICE[name]))
