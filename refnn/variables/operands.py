"""What a write accepts.

Arithmetic promotes, but a write doesn't: a float16 value that slipped into a float32 variable
would round it for good, and nothing would say so.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.dtypes import BOOL, ArrayType, DType, Shape, accumulator, as_dtype, is_float
from refnn.core.errors import ShapeError
from refnn.core.operators import Operators
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy import indexing

Value: TypeAlias = ArrayLike | Sequence["Value"]
Change: TypeAlias = Callable[..., Array]  # (the stored value, *operands) -> the value to store


class IndexedSlices(NamedTuple):
    """Some rows of an array: `values[i]` belongs in row `indices[i]`. The scatters take these."""

    values: Value
    indices: Value
    dense_shape: Value | None = None


def as_initial(value: Value, dtype: DTypeLike | None, name: str) -> Array:
    """Return the first value of the variable `name`, in `dtype` or else in its own."""
    return as_stored(value, jnp.asarray(value).dtype if dtype is None else as_dtype(dtype), name)


def as_operand(value: Value, stored: ArrayType, name: str, *shapes: Shape) -> Array:
    """Return `value` in the stored dtype, if it has one of `shapes`, by default the stored one."""
    array, shapes = as_stored(value, stored.dtype, name), shapes or (stored.shape,)
    if array.shape not in shapes:
        raise ShapeError(
            f"This write to {name!r}, of shape {stored.shape}, needs a value of shape "
            f"{shapes[0]}, not {array.shape}. Reshape or broadcast the value first."
        )
    return array


def as_stored(value: Value, dtype: DType, name: str) -> Array:
    """Return `value` as an array of `dtype`, for the variable `name`.

    An Array must have that dtype already, unless it is weak. Python and NumPy data convert, but
    not from 16-bit floats (ValueError) nor to a lower kind, such as float to int (TypeError).
    """
    if any(isinstance(leaf, Operators) for leaf in tree.leaves(value)):
        value = value if isinstance(value, Array) else jnp.asarray(value)
        given, converts = value.dtype, value.weak_type
    else:
        given = _host_dtype(value, name)
        converts = accumulator(given) == given
    if given != dtype and not converts:
        raise ValueError(
            f"The variable {name!r} stores {dtype}, but was given {given}. Convert the value with "
            f'`.astype("{dtype}")`, or compute it outside any autocast scope. (As TensorFlow puts '
            f"it: conversion requested dtype {dtype} for Tensor with dtype {given}.)"
        )
    if _kind(given) > _kind(dtype) and jnp.size(value):
        raise TypeError(
            f"The variable {name!r} stores {dtype}, which can't hold a {given}. Round the value "
            f'and convert it with `.astype("{dtype}")`, or give the variable another dtype.'
        )
    array = jnp.asarray(value, dtype)
    if not (
        is_float(dtype) or isinstance(value, Array) or np.array_equal(array, np.asarray(value))
    ):
        raise OverflowError(f"The variable {name!r} stores {dtype}, in which {value} doesn't fit.")
    return array


def _host_dtype(value: Value, name: str) -> DType:
    try:
        return as_dtype(np.asarray(value).dtype)
    except TypeError:
        raise TypeError(
            f"The variable {name!r} holds an array of numbers, but was given {value!r:.80}."
        ) from None


def _kind(dtype: DType) -> int:
    """Booleans, integers, floats: each can stand for those before it."""
    return 2 if is_float(dtype) else int(dtype != BOOL)


def as_indices(indices: Value) -> Array:
    """Return positions as an array of integers, none of which is negative."""
    array = indexing.as_indices(indices)
    # A traced one fails as it runs.
    if not array.traced and (lowest := array.numpy().min(initial=0)) < 0:
        raise IndexError(f"A variable's sparse reads and writes count from 0, but got {lowest}.")
    return array


def as_coordinates(indices: Value, rank: int) -> tuple[Array, ...]:
    """Split indices of shape (..., depth) into one array for each of the first `depth` axes."""
    array = as_indices(indices)
    if not array.ndim or not 0 < array.shape[-1] <= rank:
        raise ShapeError(
            f"The last axis of the indices lists coordinates, so its size must be from 1 to "
            f"{rank}, the variable's number of axes. These indices are {array.type}."
        )
    return tuple(array[..., axis] for axis in range(array.shape[-1]))
