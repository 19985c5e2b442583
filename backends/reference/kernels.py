"""What each primitive computes, in the plainest array code.

The code is written against an array module `xp`, so any library with NumPy's interface can run it.
16-bit floats are for storage: a kernel widens them to float32, computes, and rounds once.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from refnn.backends.interface import Buffer, Kernel, Shape
from refnn.backends.reference.windows import WindowKernels

DType = np.dtype[Any]

# Primitives that mean just what the array module's function of the same name does.
ARITHMETIC = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "matmul"),
    *("negative", "abs", "sign", "floor", "maximum", "minimum"),
    *("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "arctan2"),
]
COMPARISONS = ["equal", "not_equal", "less", "less_equal"]
EXACT = [
    *("where", "nextafter"),
    *("invert", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
]


def widen(x: Buffer) -> Buffer:
    return x.astype(np.float32) if x.dtype.itemsize == 2 and x.dtype.kind not in "iu" else x


def rounded_once(function: Callable[..., Buffer]) -> Kernel:
    """Make a kernel that computes on widened arguments and returns the first one's dtype."""

    def kernel(*args: Buffer, **params: Any) -> Buffer:
        return function(*map(widen, args), **params).astype(args[0].dtype, copy=False)

    return kernel


def as_slices(ranges: tuple[range, ...]) -> tuple[slice, ...]:
    # A range that counts down to 0 stops at -1, which a slice would take for the last element.
    return tuple(
        slice(r.start, None if r.stop < 0 else r.stop, r.step) if r else slice(0) for r in ranges
    )


def check_range(index: Buffer, size: int) -> None:
    for extreme in (int(index.min()), int(index.max())) if index.size else ():
        if not -size <= extreme < size:
            raise IndexError(
                f"The index {extreme} is out of range for an axis of size {size}. If it is a class "
                f"label, keep it below {size} or give the model more outputs. If it is meant to "
                'be out of range, use `x.at[i].get` or `take` with mode="clip" or mode="fill".'
            )


class Kernels:
    """The primitives that take more than a name. Each public method is one."""

    def __init__(self, xp: ModuleType, special: str) -> None:
        self._xp: Any = xp
        self._special = special  # the name of the module that has erf, imported on first use

    def cast(self, x: Buffer, *, dtype: DType) -> Buffer:
        xp, x = self._xp, widen(x)
        if x.dtype.kind != "f" or dtype.kind not in "iu":
            return x.astype(dtype)
        # C leaves this undefined out of range. Here it saturates, and NaN becomes 0.
        limits = np.iinfo(dtype)
        low, high = x <= float(limits.min), x >= float(limits.max + 1)
        whole = xp.where(low | high | xp.isnan(x), 0, x).astype(dtype)
        return xp.where(low, dtype.type(limits.min), xp.where(high, dtype.type(limits.max), whole))

    def bitcast(self, x: Buffer, *, dtype: DType) -> Buffer:
        return x.view(dtype)

    def round(self, x: Buffer) -> Buffer:
        return rounded_once(self._xp.rint)(x)

    def rsqrt(self, x: Buffer) -> Buffer:
        return (1 / self._xp.sqrt(widen(x))).astype(x.dtype)

    def sigmoid(self, x: Buffer) -> Buffer:
        xp, wide = self._xp, widen(x)
        small = xp.exp(-xp.abs(wide))  # can't overflow, whichever the sign of x
        return (xp.where(wide < 0, small, 1) / (1 + small)).astype(x.dtype)

    def erf(self, x: Buffer) -> Buffer:
        return rounded_once(importlib.import_module(self._special).erf)(x)

    def erfinv(self, x: Buffer) -> Buffer:
        return rounded_once(importlib.import_module(self._special).erfinv)(x)

    def iota(self, *, size: int, dtype: DType) -> Buffer:
        return self._xp.arange(size).astype(dtype)

    def reshape(self, x: Buffer, *, shape: Shape) -> Buffer:
        return x.reshape(shape)

    def transpose(self, x: Buffer, *, axes: Shape) -> Buffer:
        return x.transpose(axes)

    def broadcast(self, x: Buffer, *, shape: Shape) -> Buffer:
        return self._xp.broadcast_to(x, shape)

    def slice(self, x: Buffer, *, ranges: tuple[range, ...]) -> Buffer:
        return x[as_slices(ranges)]

    def unslice(self, x: Buffer, *, shape: Shape, ranges: tuple[range, ...]) -> Buffer:
        result = self._xp.zeros(shape, x.dtype)
        result[as_slices(ranges)] = x
        return result

    def concatenate(self, *parts: Buffer, axis: int) -> Buffer:
        return self._xp.concatenate(parts, axis)

    def sum(self, x: Buffer, *, axes: Shape, keepdims: bool) -> Buffer:
        return rounded_once(self._xp.sum)(x, axis=axes, keepdims=keepdims)

    def max(self, x: Buffer, *, axes: Shape, keepdims: bool) -> Buffer:
        return rounded_once(self._xp.max)(x, axis=axes, keepdims=keepdims)

    def min(self, x: Buffer, *, axes: Shape, keepdims: bool) -> Buffer:
        return rounded_once(self._xp.min)(x, axis=axes, keepdims=keepdims)

    def cumsum(self, x: Buffer, *, axis: int) -> Buffer:
        return rounded_once(self._xp.cumsum)(x, axis=axis)

    def argmax(self, x: Buffer, *, axis: int, dtype: DType) -> Buffer:
        return widen(x).argmax(axis).astype(dtype)

    def argmin(self, x: Buffer, *, axis: int, dtype: DType) -> Buffer:
        return widen(x).argmin(axis).astype(dtype)

    def argsort(self, x: Buffer, *, dtype: DType) -> Buffer:
        return self._xp.argsort(widen(x), axis=-1, kind="stable").astype(dtype)

    def gather(self, x: Buffer, *indices: Buffer) -> Buffer:
        return x[self._in_range(indices, x.shape)]

    def scatter_add(self, x: Buffer, updates: Buffer, *indices: Buffer) -> Buffer:
        return self._combine(self._xp.add, x, updates, indices)

    def scatter_max(self, x: Buffer, updates: Buffer, *indices: Buffer) -> Buffer:
        return self._combine(self._xp.maximum, x, updates, indices)

    def scatter_min(self, x: Buffer, updates: Buffer, *indices: Buffer) -> Buffer:
        return self._combine(self._xp.minimum, x, updates, indices)

    def scatter_set(self, x: Buffer, updates: Buffer, *indices: Buffer) -> Buffer:
        # Assignment doesn't promise which of several updates wins, so find the last one first.
        xp, count = self._xp, len(indices)
        indices = tuple(i.ravel() for i in xp.broadcast_arrays(*self._in_range(indices, x.shape)))
        last = xp.zeros(x.shape[:count], np.int64)
        xp.maximum.at(last, indices, xp.arange(len(indices[0])))
        result = x.copy()
        result[indices] = updates.reshape(len(indices[0]), *x.shape[count:])[last[indices]]
        return result

    def orthonormalize(self, x: Buffer) -> Buffer:
        q, r = self._xp.linalg.qr(widen(x))
        flipped = r.diagonal(axis1=-2, axis2=-1)[..., None, :] < 0
        return self._xp.where(flipped, -q, q).astype(x.dtype)

    def threefry(self, key: Buffer, counter: Buffer) -> Buffer:
        keys = (key[..., 0], key[..., 1], key[..., 0] ^ key[..., 1] ^ 0x1BD11BDA)
        a, b = keys[0], counter + keys[1]
        for group in range(1, 6):
            for rotation in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
                a = a + b
                b = (b << rotation | b >> 32 - rotation) ^ a
            a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
        return self._xp.stack([a, b], axis=-1)

    def pack_bits(self, x: Buffer) -> Buffer:
        packed = self._xp.zeros((*x.shape[:-1], -(-x.shape[-1] // 8)), np.uint8)
        for place in range(8):
            bits = x[..., place::8].astype(np.uint8)
            packed[..., : bits.shape[-1]] |= bits << place
        return packed

    def xnor_matmul(self, x: Buffer, w: Buffer, *, size: int, columns: int) -> Buffer:
        xp, (groups, rows, width) = self._xp, x.shape
        starts = size * xp.arange(groups * columns).reshape(groups, 1, columns)
        w = xp.concatenate([w, xp.zeros(1, w.dtype)]).astype(np.int32)
        differences = xp.zeros((groups, rows, columns), np.int32)
        for i in range(width):
            at = starts // 8 + i  # a column may start anywhere, so its byte straddles two
            byte = (w[at] | w[at + 1] << 8) >> starts % 8
            counted = 2 ** min(8, size - 8 * i) - 1
            differences += xp.bitwise_count((x[:, :, i, None] ^ byte) & counted)
        return size - 2 * differences

    def _combine(
        self, ufunc: Any, x: Buffer, updates: Buffer, indices: tuple[Buffer, ...]
    ) -> Buffer:
        result = widen(x).copy()
        ufunc.at(result, self._in_range(indices, x.shape), widen(updates))
        return result.astype(x.dtype, copy=False)

    def _in_range(self, indices: tuple[Buffer, ...], shape: Shape) -> tuple[Buffer, ...]:
        for index, size in zip(indices, shape, strict=False):
            check_range(index, size)
        return indices


def table(kernels: Kernels) -> dict[str, Kernel]:
    """Return the kernel of every primitive, by name."""
    xp = kernels._xp
    windows = WindowKernels(xp)

    def compare(op: str, x: Buffer, y: Buffer) -> Buffer:
        return getattr(xp, op)(widen(x), widen(y))

    return {
        **{op: rounded_once(getattr(xp, op)) for op in ARITHMETIC},
        **{op: functools.partial(compare, op) for op in COMPARISONS},
        **{op: getattr(xp, op) for op in EXACT},
        **_public_methods(kernels),
        **{op: rounded_once(method) for op, method in _public_methods(windows).items()},
    }


def _public_methods(kernels: object) -> dict[str, Kernel]:
    return {name: getattr(kernels, name) for name in dir(kernels) if not name.startswith("_")}
