"""How anything becomes an Array. Every argument of every function comes in through `asarray`."""

from collections.abc import Iterator, Sequence

import numpy as np

from refnn import ops
from refnn.backends import dlpack
from refnn.core.array import Array, Mutable, as_array, from_host
from refnn.core.dtypes import BOOL, ArrayType, DType, as_dtype, exact_dtype, is_float, narrow
from refnn.core.identities import alias
from refnn.core.operators import Operators
from refnn.core.placement import use_backend
from refnn.core.promotion import promote
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.devices import Device, placed
from refnn.ops.checks import narrowed
from refnn.ops.elementwise import to_dtype
from refnn.ops.shapes import to_shape
from refnn.transforms.scalars import PythonScalar, as_plain, keep_whole

__all__ = ["array", "asarray", "astype"]

# The (dtype, weak) of Python's scalars. Promotion ignores the width of a weak dtype.
PYTHON_TYPES: dict[type, tuple[DType, bool]] = {
    bool: (BOOL, False),
    int: (np.dtype(np.int32), True),
    float: (np.dtype(np.float32), True),
}


def asarray(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Device = None,
) -> Array:
    """Return `a` as an Array: itself if it is one, and otherwise a copy.

    It may be a number, a NumPy array, a buffer, a range, an object with `__array__`, another
    library's array on a GPU, or nested lists of numbers and arrays. Without a `dtype`, a Python
    int or float gives a weak array, and 64-bit data from outside narrows to 32 bits. An integer
    that doesn't fit raises OverflowError.
    `order` and `copy` change nothing, since arrays are immutable and have no visible layout.
    `device`, here and in the other functions that make arrays, is a backend to hold the result.

    >>> asarray([[1, 2.5]])
    Array([[1. , 2.5]], dtype=float32)
    >>> asarray(2.5)
    Array(2.5, dtype=float32, weak_type=True)
    """
    if type(a) is Array and dtype is device is None:
        return a
    dtype = None if dtype is None else as_dtype(dtype)
    if device is not None:
        return placed(asarray(a, dtype), device)
    if isinstance(a, Array):
        return as_plain(a) if dtype is None else coerce(a, dtype)
    if isinstance(a, Mutable):
        return asarray(a.value(), dtype)
    if isinstance(a, list | tuple):
        return _from_nested(a, dtype)
    if isinstance(a, range) and dtype is not None:
        return _from_nested(list(a), dtype)
    if isinstance(a, int | float) and dtype is None:
        return as_array(a)
    if hasattr(type(a), "__cuda_array_interface__") and is_on_gpu(a):
        return from_gpu(a, dtype)
    with np.errstate(over="ignore"):  # given the dtype, NumPy checks that a Python int fits it
        data = np.asarray(a, as_dtype(dtype) if type(a) in PYTHON_TYPES else None)
    if data.dtype.kind in "OSU":
        raise TypeError(f"Expected an array or a number, but got {type(a).__name__}: {a!r:.80}.")
    return from_host(data, dtype)


def array(
    object: ArrayLike,
    dtype: DTypeLike | None = None,
    copy: bool = True,
    order: str | None = "K",
    ndmin: int = 0,
    *,
    device: Device = None,
) -> Array:
    """Like `asarray`, but return a new Array, with leading axes added until there are `ndmin`."""
    x = asarray(object, dtype)
    x = to_shape(x, (1,) * (ndmin - x.ndim) + x.shape)
    return placed(alias(x) if copy and x is object else x, device)


def astype(
    x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool = False, device: Device = None
) -> Array:
    """Return `x` in `dtype`, not weak. A float becomes an integer by truncating, and saturates."""
    number = x if isinstance(x, Array) else keep_whole(x)  # so that it is rounded only once
    array = number.source() if isinstance(number, PythonScalar) else asarray(x)
    return placed(convert(array, as_dtype(float if dtype is None else dtype)), device)


def convert(x: Array, dtype: DType, weak: bool = False) -> Array:
    """Return `x` with this dtype and this weakness, at no cost if it has them."""
    x = to_dtype(x, dtype)
    return x if x.type.weak == weak else alias(x, weak=weak)


def coerce(x: Array, dtype: DType, weak: bool = False) -> Array:
    """Like `convert`, but a weak integer stands for a Python int, and so must fit the dtype."""
    if isinstance(x, PythonScalar):
        return x.to(dtype, weak)
    if x.type.weak and x.dtype.kind in "iu" and dtype.kind in "iu":
        x = narrowed(x, dtype)
    return convert(x, dtype, weak)


def is_on_gpu(a: dlpack.Producer) -> bool:
    return a.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)


def from_gpu(a: dlpack.Producer, dtype: DType | None = None, copy: bool | None = True) -> Array:
    """Return another library's array, still on its GPU. Unless `copy`, it may be shared."""
    from refnn.backends.cupy import on_gpu

    home = on_gpu(a.__dlpack_device__()[1])
    buffer = home.from_dlpack(a, bool(copy))
    x = Array(ArrayType(buffer.shape, exact_dtype(buffer.dtype)), home, buffer)
    if dtype is not None or (target := narrow(x.dtype)) == x.dtype:
        return asarray(x, dtype)
    if copy is False:
        raise BufferError(
            f"{x.dtype} narrows to {target}, which is a copy. Allow one, or use "
            "`with refnn.enable_x64():`."
        )
    with use_backend(home):
        narrower = to_dtype(x, target)
        fits = is_float(target) or (to_dtype(narrower, x.dtype) == x).all()
        return narrower if fits else from_host(x.numpy())  # which raises, and names the integer


def _leaves(nested: Sequence[ArrayLike]) -> Iterator[ArrayLike]:
    for item in nested:
        if isinstance(item, list | tuple):
            yield from _leaves(item)
        else:
            yield item


def _from_nested(nested: Sequence[ArrayLike], dtype: DTypeLike | None) -> Array:
    leaves = list(_leaves(nested))
    if set(map(type, leaves)) <= PYTHON_TYPES.keys():
        return from_host(np.array(nested, None if dtype is None else as_dtype(dtype)), dtype)
    common = promote(*set(map(_leaf_type, leaves)))[0] if dtype is None else as_dtype(dtype)
    if not any(isinstance(leaf, Operators) for leaf in leaves):
        np.array([leaf for leaf in leaves if type(leaf) is int], common)  # or it overflows
        data = np.array(nested)
        narrows = dtype is None and narrow(as_dtype(data.dtype)) == common
        return from_host(data, None if narrows else common)  # narrowing checks the other integers
    # Arrays may be traced or differentiated, so they must be joined by operations.
    rows = [asarray(item, common) for item in nested]
    if len({row.shape for row in rows}) > 1:
        shapes = ", ".join(str(row.shape) for row in rows)
        raise ValueError(f"The items of a list must have one shape, but they have {shapes}.")
    return ops.concatenate(*[to_shape(row, (1, *row.shape)) for row in rows], axis=0)


def _leaf_type(leaf: ArrayLike) -> tuple[DType, bool]:
    if isinstance(leaf, np.ndarray | np.generic):
        return narrow(as_dtype(leaf.dtype)), False
    return (
        PYTHON_TYPES.get(type(leaf))
        or (leaf if isinstance(leaf, Array) else asarray(leaf)).type[1:]
    )
