"""A maker makes one argument of a sample, for whichever dtype is being tried.

None makes a subnormal float32, bfloat16 or float64, because a GPU may read those as zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from refnn.core.dtypes import DType, Shape, accumulator, as_dtype, is_float

Data: TypeAlias = NDArray[Any]
Maker: TypeAlias = Callable[[np.random.Generator, DType], Data]
Values: TypeAlias = Callable[[Shape], Maker]  # a kind of values, for any shape


def float_info(dtype: DType) -> "np.finfo[np.floating]":
    """`np.finfo`, for bfloat16 as well."""
    info: np.finfo[np.floating] = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return info


@np.errstate(all="ignore")
def _convert(values: ArrayLike, dtype: DType) -> Data:
    data: Data = np.asarray(values).astype(dtype)
    if is_float(dtype):
        wide = accumulator(dtype)
        data[np.abs(data.astype(wide)) < np.finfo(wide).tiny] *= 0
    return data


def _random_bits(rng: np.random.Generator, dtype: DType, shape: Shape) -> Data:
    raw = rng.bytes(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(raw, dtype).reshape(shape).copy()


def ordinary(shape: Shape, low: float = -4, high: float = 4) -> Maker:
    """Floats between the limits. Of integers, half are small and half may be anything."""

    def make(rng: np.random.Generator, dtype: DType) -> Data:
        if is_float(dtype):
            return _convert(rng.uniform(low, high, shape), dtype)
        coins = np.asarray(rng.random(shape) < 0.5)
        if dtype.kind == "b":
            return coins
        small = rng.integers(-8, 40, shape).astype(dtype)
        return np.where(coins, small, _random_bits(rng, dtype, shape))

    return make


def scattered(shape: Shape) -> Maker:
    """Values of every magnitude: any bit pattern, except that all NaNs are the usual one."""

    @np.errstate(all="ignore")
    def make(rng: np.random.Generator, dtype: DType) -> Data:
        if not is_float(dtype):
            return ordinary(shape)(rng, dtype)
        values = _random_bits(rng, dtype, shape).astype(np.float64)
        return _convert(np.where(np.isnan(values), np.nan, values), dtype)

    return make


def thresholds(rng: np.random.Generator, dtype: DType) -> Data:
    """Floats where a function's algorithm tends to change: near 1, far out, and where exp ends."""
    info = float_info(dtype)
    steps = 2.0 ** -np.arange(1, info.nmant + 1, 2)
    ends = np.abs(np.log([float(info.max), float(info.tiny)]))[:, None] - [0.1, 0.5, 3]
    sizes = np.concatenate([1 - steps, 1 + steps, np.geomspace(4, 64, 13), ends.ravel()])
    return _convert([*sizes, *-sizes], dtype)


def faint(shape: Shape) -> Maker:
    """Ordinary values, scaled down to where float16 has only subnormal numbers."""
    return lambda rng, dtype: _convert(rng.uniform(-4, 4, shape) * 2.0**-17, dtype)


def tied(shape: Shape) -> Maker:
    """So few different values that most occur several times."""
    return lambda rng, dtype: rng.integers(-1, 3, shape).astype(dtype)


def sprinkled(shape: Shape) -> Maker:
    """Ordinary values, of which a few floats are infinite or NaN. Any order sums them alike."""

    def make(rng: np.random.Generator, dtype: DType) -> Data:
        data = ordinary(shape)(rng, dtype)
        if is_float(dtype):
            spots = rng.permutation(data.size)[: 1 + data.size // 8]
            data.flat[spots] = np.resize([np.inf, np.nan, -np.inf], len(spots))
        return data

    return make


def far_from_zero(shape: Shape) -> Maker:
    """Floats with so large a mean that their variance is lost in the rounding of their squares."""

    def make(rng: np.random.Generator, dtype: DType) -> Data:
        mean = 4 / math.sqrt(float(float_info(dtype).eps))
        return ordinary(shape, mean - 2, mean + 2)(rng, dtype)

    return make


def exactly(values: float | Sequence[object]) -> Maker:
    return lambda rng, dtype: _convert(np.asarray(values), dtype)


def _edge_values(dtype: DType) -> Data:
    if dtype.kind == "b":
        return np.array([False, True])
    if not is_float(dtype):
        low, high, bits = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), 8 * dtype.itemsize
        wanted = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, bits - 1, bits, bits + 1, high - 1, high}
        return np.array(sorted(n for n in wanted if n >= low), dtype)
    info = float_info(dtype)
    sizes = [0, float(info.tiny), 0.5, 1, 1 + float(info.eps), 2, 2.5, 100, float(info.max), np.inf]
    return _convert([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def edges(*shape: int) -> Maker:
    """Signed zeros, infinities, NaN, extremes, halves and shift widths.

    They lie along the axis whose size is -1, or else repeat to fill the shape.
    """
    arrange = np.reshape if -1 in shape else np.resize
    return lambda rng, dtype: arrange(_edge_values(dtype), shape)


def edge_pairs(rng: np.random.Generator, dtype: DType) -> Data:
    """Every pair of edge values, as the rows of a matrix."""
    values = _edge_values(dtype)
    return np.stack(np.meshgrid(values, values), axis=-1).reshape(-1, 2)


def cast_edges(rng: np.random.Generator, dtype: DType) -> Data:
    """Values around the limits of every integer type, and halfway between narrower floats.

    Those just past halfway go the wrong way if they are rounded twice.
    """
    limits = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
    halfway = [2**bits + odd for bits in (8, 11, 24) for odd in (1, 3)]
    past_halfway = [2**60 + 2**36 + 1, 2**11 + 1 + 2**-30]
    sizes = [*limits, *halfway, 65519, 65520, *past_halfway]
    signed = [sign * n for n in sizes for sign in (1, -1)]
    if is_float(dtype):
        return _convert([*map(float, signed), 0.99, -0.99, 127.5, -128.5, 1e-6, 2**-25], dtype)
    return np.array([int(n) % 2**64 for n in signed], np.uint64).astype(dtype)


def fixed(maker: Maker, dtype: str) -> Maker:
    """An argument that has one dtype, whichever is being tried."""
    return lambda rng, _: maker(rng, as_dtype(dtype))


def widened(maker: Maker) -> Maker:
    """An argument that is float32 when a 16-bit float is being tried."""
    return lambda rng, dtype: maker(rng, accumulator(dtype))


def positions(shape: Shape, size: int, dtype: str = "int32") -> Maker:
    """Indices into an axis of this size. Some repeat, and signed ones may count from the end."""
    low = 0 if dtype.startswith("u") else -size
    return lambda rng, _: rng.integers(low, size, shape).astype(dtype)


def pair_column(column: int) -> Maker:
    """The first or the second value of every pair of edge values."""
    return lambda rng, dtype: edge_pairs(rng, dtype)[:, column].copy()


def pair_positions(rng: np.random.Generator, dtype: DType) -> Data:
    """The index of every pair of edge values."""
    return np.arange(len(_edge_values(dtype)) ** 2, dtype=np.int32)
