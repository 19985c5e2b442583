"""Elementwise operations on Python's numbers, with IEEE 754's answers where Python raises."""

import math
import operator
import struct
from collections.abc import Callable
from fractions import Fraction
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy import special

from refnn.conformance.operations.makers import float_info
from refnn.core.dtypes import DType, is_float

Oracle = Callable[..., Any]


def _total(function: Oracle, poles: dict[float, float] | None = None) -> Oracle:
    def total(*args: float) -> Any:
        try:
            return function(*args)
        except OverflowError:
            return math.inf
        except ValueError:
            return (poles or {}).get(args[0], math.nan)

    return total


def _divide(x: float, y: float) -> float:
    return x * math.copysign(math.inf, y) if y == 0 else x / y


def _floor_divide(x: Any, y: Any) -> Any:
    return x // y if y else 0 if isinstance(x, int) else _divide(x, y)


def _remainder(x: Any, y: Any) -> Any:
    return x % y if y else 0 if isinstance(x, int) else math.nan


def _power(x: float, y: float) -> float:
    size = _total(math.pow, {0: math.inf})(abs(x), y)
    if math.isnan(y) and x != 1:
        return y
    if -math.inf < x < 0 and y % 1 > 0:
        return math.nan
    return math.copysign(size, x) if y % 2 == 1 else float(size)


def _whole(function: Oracle) -> Oracle:
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def _erfinv(x: float) -> float:
    """Start from the normal distribution's quantile, and polish with Newton's method."""
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    y = -NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2)
    for _ in range(2):
        excess = math.erf(y) - abs(x) if abs(x) < 0.5 else 1 - abs(x) - math.erfc(y)
        y -= excess * math.sqrt(math.pi) / 2 * math.exp(y * y)
    return math.copysign(y, x)


def larger(x: Any, y: Any) -> Any:
    return x if x != x or x > y else y


def smaller(x: Any, y: Any) -> Any:
    return x if x != x or x < y else y


def _cast(x: Any, source: DType, dtype: DType) -> Any:
    if dtype.kind == "b":
        return x != 0
    if not is_float(dtype):
        limits = np.iinfo(dtype)
        return int(x if not is_float(source) else x == x and min(max(x, limits.min), limits.max))
    if dtype.name == "bfloat16":
        x = _cast(x, source, np.dtype(np.float32))
    if x == 0 or not math.isfinite(x):
        return x
    info = float_info(dtype)
    exponent = max(math.frexp(x)[1] - 1, int(info.minexp)) - int(info.nmant)
    steps = round(Fraction(x) / Fraction(2) ** exponent)  # exact, even for a 64-bit integer
    return math.copysign(_total(math.ldexp)(steps, exponent), x)


def _bits(x: Any, dtype: DType) -> int:
    if not is_float(dtype):
        return int(x % 256**dtype.itemsize)
    packed = struct.pack(f">{'f' if dtype.name == 'bfloat16' else dtype.char}", x)
    return int.from_bytes(packed[: dtype.itemsize])  # bfloat16 is the top half of a float32


def _from_bits(bits: int, dtype: DType) -> Any:
    if not is_float(dtype):
        return bits
    code = f">{'f' if dtype.name == 'bfloat16' else dtype.char}"
    return struct.unpack(code, bits.to_bytes(dtype.itemsize).ljust(struct.calcsize(code), b"\0"))[0]


def _nextafter(x: float, y: float, source: DType) -> float:
    if x == y or math.isnan(x) or math.isnan(y):
        return y if x == y else math.nan
    step = 1 if x == 0 or (x < y) == (x > 0) else -1
    return math.copysign(_from_bits(_bits(abs(x), source) + step, source), x or y)


ABOUT_THE_FORMAT = {
    "bitcast": lambda x, source, dtype: _from_bits(_bits(x, source), dtype),
    "cast": _cast,
    "nextafter": _nextafter,
}

ELEMENTWISE: dict[str, Oracle] = {
    **ABOUT_THE_FORMAT,
    **{name: _total(getattr(math, name)) for name in ("cos", "erf", "exp", "expm1", "sin")},
    "abs": abs,
    "add": operator.add,
    "arctan2": math.atan2,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "divide": _divide,
    "equal": operator.eq,
    "erfinv": _erfinv,
    "floor": _whole(math.floor),
    "floor_divide": _floor_divide,
    "invert": lambda x: not x if isinstance(x, bool) else -1 - x,
    "left_shift": lambda x, n: x * 2**n if 0 <= n < 64 else 0,
    "less": operator.lt,
    "less_equal": operator.le,
    "log": _total(math.log, {0: -math.inf}),
    "log1p": _total(math.log1p, {-1: -math.inf}),
    "maximum": larger,
    "minimum": smaller,
    "multiply": operator.mul,
    "negative": operator.neg,
    "not_equal": operator.ne,
    "power": _power,
    "remainder": _remainder,
    "right_shift": lambda x, n: x // 2 ** (n if 0 <= n < 64 else 64),
    "round": _whole(round),
    "rsqrt": lambda x: _divide(1, _total(math.sqrt)(x)),
    "sigmoid": special.expit,
    "sign": lambda x: (x > 0) - (x < 0) if x == x else x,
    "sqrt": _total(math.sqrt),
    "subtract": operator.sub,
    "tanh": math.tanh,
    "where": lambda condition, x, y: x if condition else y,
}
