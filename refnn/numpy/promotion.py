"""How the operands of a function come to have one dtype. The table is in `refnn.core.promotion`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn.core.array import Array, from_host
from refnn.core.dialect import Dialect, dialect
from refnn.core.dtypes import BOOL, FLOAT32, DType, as_dtype, is_float, narrow
from refnn.core.interpreter import current
from refnn.core.operators import Operators
from refnn.core.placement import current_backend
from refnn.core.promotion import promote
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import PYTHON_TYPES, asarray, coerce, convert
from refnn.ops.checks import overflow_message
from refnn.ops.elementwise import to_dtype, where
from refnn.ops.indexing import INT32
from refnn.transforms.scalars import PythonScalar

__all__ = ["promote_types", "result_type"]

# The kinds of dtype that stay as they are when a Python number joins. "V" is bfloat16's.
_ABSORBING: dict[type, str] = {int: "iufV", float: "fV"}
_HALF = np.finfo(np.float16)


def result_type(*args: ArrayLike | DTypeLike) -> DType:
    """Return the dtype that arithmetic on these arrays, numbers or dtypes would give.

    >>> result_type("int32", "float16"), result_type("uint8", 1), result_type("uint8", 1.0)
    (dtype('float16'), dtype('uint8'), dtype('float32'))
    """
    if not args:
        raise ValueError("result_type needs at least one array or dtype.")
    return promote(*map(_type_of, args))[0]


def promote_types(a: DTypeLike, b: DTypeLike) -> DType:
    """Return the dtype that a mixture of two dtypes gives. Python's `int` and `float` are weak."""
    with dialect.set(Dialect()):  # JAX narrows no dtype here
        return result_type(a, b)


def _type_of(x: ArrayLike | DTypeLike) -> tuple[DType, bool]:
    if python_type := PYTHON_TYPES.get(x if isinstance(x, type) else type(x)):
        return python_type
    if isinstance(x, np.ndarray | np.generic):
        return narrow(as_dtype(x.dtype)), False
    if isinstance(x, Array):
        return x.type[1:]
    return asarray(x).type[1:] if isinstance(x, Operators) else (as_dtype(x), False)


def float_dtype(dtype: DType) -> DType:
    """Return the dtype in which to take roots, ratios and means of `dtype`."""
    if is_float(dtype):
        return dtype
    return np.dtype(np.float64) if dtype.itemsize == 8 else FLOAT32


def promoted(*operands: ArrayLike, floating: bool = False) -> Sequence[Array]:
    """Return the operands as Arrays of one dtype, which is a float if `floating` is set.

    They are for passing to operations: a Python number comes back as a shared constant.
    """
    # A Python number goes straight to the final dtype, and so is rounded only once.
    values = [
        x if isinstance(x, Array) or type(x) in PYTHON_TYPES else asarray(x) for x in operands
    ]
    dtype, weak = promote(
        *[x.type[1:] if isinstance(x, Array) else PYTHON_TYPES[type(x)] for x in values]
    )
    if floating:
        dtype = float_dtype(dtype)
    return [
        coerce(x, dtype, weak) if isinstance(x, Array) else constant(x, dtype, weak) for x in values
    ]


def pair(x: ArrayLike, y: ArrayLike) -> Sequence[Array]:
    """The same as `promoted(x, y)`, with short cuts for the cases that fill a model."""
    if type(x) is Array:
        _, dtype, weak = x.type
        if type(y) is Array:
            if dtype == y.type.dtype:
                return x, y
        elif not weak and dtype.kind in _ABSORBING.get(type(y), ""):
            return x, constant(y, dtype, weak=False)
    elif type(y) is Array:
        _, dtype, weak = y.type
        if not weak and dtype.kind in _ABSORBING.get(type(x), ""):
            return constant(x, dtype, weak=False), y
    return promoted(x, y)


def float_pair(x: ArrayLike, y: ArrayLike) -> Sequence[Array]:
    """The same as `promoted(x, y, floating=True)`, with the same short cuts."""
    if type(x) is Array and is_float(x.type.dtype):
        return pair(x, y)
    return promoted(x, y, floating=True)


def is_weak_integer(x: ArrayLike) -> bool:
    """Say whether `x` is a Python int, or an array that stands for one, as under `jit`."""
    return type(x) is int or (isinstance(x, Array) and x.type.weak and x.dtype.kind in "iu")


def beyond_float16(x: ArrayLike) -> Array | None:
    """Return a Python float as a float32, if float16 may overflow or underflow at it. Else None."""
    if type(x) is float:
        fits = x == 0 or not math.isfinite(x) or float(_HALF.tiny) <= abs(x) <= float(_HALF.max)
        return None if fits else constant(x, FLOAT32)
    if not (isinstance(x, PythonScalar) and x.kind is float):
        return None
    if current().differentiates(x.whole):  # a tangent, on which only linear operations are allowed
        return x.to(FLOAT32)
    wide, rounded = x.to(FLOAT32), to_dtype(x.to(_HALF.dtype), FLOAT32)
    return where((abs(wide) >= float(_HALF.tiny)) & (abs(wide) <= float(_HALF.max)), rounded, wide)


def as_number(x: ArrayLike) -> Array:
    """Return `x` as an Array that can be counted with: booleans become int32."""
    a = asarray(x)
    return to_dtype(a, INT32) if a.type.dtype == BOOL else a


def as_float(x: ArrayLike) -> Array:
    """Return `x` as an Array of floats."""
    a = asarray(x)
    return a if is_float(a.type.dtype) else convert(a, float_dtype(a.dtype), a.type.weak)


def constant(value: Any, dtype: DType, weak: bool = True) -> Array:
    """Return a Python number as a 0-d operand. It is shared, so it must never be a result."""
    if dtype.kind in "iu" and type(value) is int and not dialect.get().index_checks:
        value = _wrapped(value, dtype)
    return _constant(value, dtype, weak, current_backend(), value or str(value))


@functools.lru_cache(maxsize=256)
def _wrapped(value: int, dtype: DType) -> int:
    """In JAX's dialect an int32 wraps around into a dtype that can't hold it: `bits & ~1`."""
    return int(np.int32(value).astype(dtype)) if -(2**31) <= value < 2**31 else value


@functools.lru_cache(maxsize=256, typed=True)
def _constant(value: float, dtype: DType, weak: bool, *key: object) -> Array:
    """`key` is the rest of what the result depends on. Without it, -0.0 would find 0.0."""
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise OverflowError(overflow_message(dtype).format(value))
    return from_host(value, dtype, weak)
