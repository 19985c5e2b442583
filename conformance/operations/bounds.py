"""The truth of a call is what the reference gives in float64, and its bound is derived.

A kernel computes in float32 or float64 and then rounds to its result's dtype. So an `_Estimate` is
a true value with a bound on the error before that rounding. A primitive's error is what it
inherits from its arguments plus what it adds. A composite's comes from running those rules through
the program of its definition.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refnn import backends
from refnn.backends.program import Program
from refnn.conformance.compare import ulps
from refnn.conformance.operations.makers import Data, float_info
from refnn.core.dtypes import ArrayType, DType, accumulator, is_float
from refnn.core.interpreter import Params
from refnn.core.operation import Operation
from refnn.transforms.trace import Trace

# Each element of the result is an element of an argument, or zero.
MOVES = {"broadcast", "concatenate", "gather", "reshape", "scatter_set", "slice", "transpose"}
MOVES |= {"unslice", "where"}
CHOICES = {"max", "max_pool", "maximum", "min", "minimum", "scatter_max", "scatter_min"}
# The result is a sum of elements, or a sum of products of one element from each argument.
SUMS = {"cumsum", "max_pool_grad", "scatter_add", "sum", "sum_pool", "sum_pool_grad"}
CONTRACTIONS = {"conv", "conv_input_grad", "conv_weight_grad", "matmul"}

# The elementwise functions that round, with the ulps that they may be off before they do.
ULPS = {
    **dict.fromkeys(["add", "cast", "divide", "multiply", "remainder", "sqrt", "subtract"], 0),
    # What the vector maths libraries of CPUs and GPUs promise.
    **dict.fromkeys(["arctan2", "cos", "erf", "exp", "expm1", "log", "log1p", "power"], 4),
    **dict.fromkeys(["sin", "tanh"], 4),
    "erfinv": 8,
    # An ulp is between a half and a whole epsilon of the value, and a rounding half an epsilon.
    "rsqrt": 2,  # two roundings
    "floor_divide": 3,  # two roundings, and one to a whole number
    "sigmoid": 10,  # an `exp` and two roundings
}

# A fused kernel may use another formula than its definition, with this many times its error.
REORDERING = 4

_FLOAT64 = np.dtype(np.float64)
_NO_ERROR = np.zeros(())


class Truth(NamedTuple):
    """The right result, in its dtype, and how far from it each element of a kernel's may be."""

    value: Data
    bound: Data


class _Estimate(NamedTuple):
    type: ArrayType
    value: Data
    error: Data = _NO_ERROR
    rounds: bool = False  # whether storing the value in its dtype may change it


@np.errstate(all="ignore")
def truth(op: Operation, args: Sequence[Data], params: Params) -> list[Truth]:
    """Return the truth of each result of `op` on these NumPy arrays.

    >>> from refnn.ops import catalog
    >>> truth(catalog()["exp"], [np.float32([0, 1])], {})[0].bound / np.finfo(np.float32).eps
    array([4., 8.])
    """
    factor = REORDERING if op.definition else 1
    return [_finished(x, factor) for x in _estimate(op, [*map(_given, args)], params)]


def _given(value: Data) -> _Estimate:
    return _Estimate(ArrayType(value.shape, value.dtype), value)


def _finished(x: _Estimate, factor: int) -> Truth:
    dtype = x.type.dtype
    value = x.value.astype(dtype)
    if not x.error.any() and not x.rounds:
        return Truth(value, _NO_ERROR)
    # In float64 the truth is just another kernel's result, and may err as much.
    error = x.error * (2 * factor if dtype == _FLOAT64 else factor) + _flushed(x.value, dtype)
    # Rounding keeps order, so a right result lies between the rounded ends of the interval.
    largest, center = float(float_info(dtype).max), _wide(value)
    low, high = (
        _wide(np.clip(end, -largest, largest).astype(dtype))
        for end in (x.value - error, x.value + error)
    )
    return Truth(value, np.where(np.isfinite(center), np.fmax(center - low, high - center), 0))


def _estimate(op: Operation, args: Sequence[_Estimate], params: Params) -> list[_Estimate]:
    types = [x.type for x in args]
    if not op.definition:
        return [_primitive(op.name, op.infer(*types, **params), [*map(_stored, args)], params)]
    program, constants = _definition(op, *types, **params)
    known = dict(zip(program.inputs, [*args, *constants], strict=True))
    stored = functools.cache(lambda i: _stored(known[i]))  # once, however often it is read
    for inner, inner_params, inputs, outputs, _ in program.equations:
        operands = [known[i] if inner.definition else stored(i) for i in inputs]
        known.update(zip(outputs, _estimate(inner, operands, inner_params), strict=True))
    return [known[i] for i in program.outputs]


@functools.lru_cache(maxsize=32)
def _definition(op: Operation, *types: ArrayType, **params: Any) -> tuple[Program, list[_Estimate]]:
    closure = Trace().run(lambda *xs: op.expand(xs, params), types)
    return closure.program, [_given(x.numpy()) for x in closure.captured]


def _stored(x: _Estimate) -> _Estimate:
    """Account for rounding a value to its dtype, where it may overflow or underflow."""
    if not x.rounds:
        return x
    info, size = float_info(x.type.dtype), np.abs(x.value)
    rounding = float(info.eps) / 2 * np.maximum(size, float(info.tiny))
    error = x.error + rounding + _flushed(x.value, x.type.dtype)
    beyond = ~(size <= float(info.max))
    if beyond.any():
        value = np.where(beyond, _wide(x.value.astype(x.type.dtype)), x.value)
        return _Estimate(x.type, value, np.where(np.isfinite(value), error, 0))
    return _Estimate(x.type, x.value, error)


def _flushed(value: Data, dtype: DType) -> Data:
    """A GPU may turn a subnormal result into zero."""
    size: Data = np.abs(value)
    subnormal = size < np.finfo(accumulator(dtype)).tiny
    return np.where(subnormal, size, 0) if subnormal.any() else _NO_ERROR


def _primitive(name: str, type: ArrayType, args: list[_Estimate], params: Params) -> _Estimate:
    kernel = backends.get("reference").kernel(name)
    assert kernel, f"The reference has no kernel for {name}."
    values = [x.value for x in args]
    if name in ("bitcast", "nextafter"):  # these are about the format, so float64 won't do
        as_given = [x.value.astype(x.type.dtype) for x in args]
        value = np.asarray(kernel(*as_given, **params))
        return _Estimate(type, value, _flushed(_wide(value), type.dtype) if args[1:] else _NO_ERROR)
    if not is_float(type.dtype) or not any(is_float(x.dtype) for x in values):
        return _Estimate(type, np.asarray(kernel(*map(_wide, values), **params)))

    values, choosers = [*map(_wide, values)], []
    if name == "max_pool_grad":  # a sum of elements of g, which x and y only choose
        args, values, choosers = args[:1], values[:1], values[1:]
    params = {"dtype": _FLOAT64} if name == "cast" else params

    def function(*arrays: Data) -> Data:
        return np.asarray(kernel(*arrays, *choosers, **params))

    value, wide = function(*values), accumulator(type.dtype)
    error = _added(name, function, values, value, wide)
    if any(x.error.any() for x in args):
        errors = [np.broadcast_to(x.error, x.type.shape) for x in args]
        error = error + _inherited(name, function, values, errors, value)
    widens = name == "cast" and args[0].type.dtype.itemsize < type.dtype.itemsize
    rounds = name in {*ULPS, *SUMS, *CONTRACTIONS, "orthonormalize"} and not widens
    if error.any():
        error = np.where(np.isfinite(value), error, 0)
    return _Estimate(type, value, error, rounds)


def _added(name: str, f: Callable[..., Data], args: list[Data], result: Data, wide: DType) -> Data:
    """Bound the error that a primitive makes on exact arguments."""
    eps, tiny = float(np.finfo(wide).eps), float(np.finfo(wide).tiny)
    if name in SUMS | CONTRACTIONS:
        # In any order of adding n terms each is rounded at most n times, by eps / 2. Even
        # compounded, that is less than n * eps. Each term may also be flushed to zero.
        terms = f(*_on_floats(np.ones_like, args))
        return terms * (eps * f(*_on_floats(np.abs, args)) + tiny)
    if name == "orthonormalize" and result.size:
        # Householder's Q is that of a matrix within m * n * eps, which conditioning magnifies.
        rows, columns = result.shape[-2:]
        return np.asarray(np.linalg.cond(args[0]) * rows * columns * eps)[..., None, None]
    return ulps(result, wide, ULPS[name]) if ULPS.get(name) else _NO_ERROR


def _inherited(
    name: str, f: Callable[..., Data], args: list[Data], errors: list[Data], result: Data
) -> Data:
    """Bound how far the errors of its arguments can move a primitive's result."""
    if name in ("abs", "cast", "negative"):
        return errors[0]
    if name in ("add", "subtract"):
        return errors[0] + errors[1]
    if name in ("multiply", *CONTRACTIONS):
        return f(errors[0], np.abs(args[1])) + f(np.abs(args[0]) + errors[0], errors[1])
    if name in MOVES | SUMS | CHOICES:
        # These treat errors as they treat values. A choice inherits the largest, which for a
        # minimum is the least of the errors negated.
        sign = -1 if "min" in name else 1
        pairs = zip(args, errors, strict=True)
        return sign * f(*[sign * e if is_float(x.dtype) else x for x, e in pairs])
    # Any other elementwise function is monotonic at this scale: try the ends of the intervals.
    ends = [_ends(x, e) for x, e in zip(args, errors, strict=True)]
    moves = [np.abs(f(*corner) - result) for corner in itertools.product(*ends)]
    return functools.reduce(np.fmax, moves, _NO_ERROR)


def _ends(value: Data, error: Data) -> tuple[Data, ...]:
    if not error.any():
        return (value,)
    # An error finer than float64 itself must not vanish in the addition.
    step = np.where(error > 0, np.maximum(error, np.abs(value) * np.finfo(_FLOAT64).eps), 0)
    return value - step, value + step


def _on_floats(function: Callable[[Data], Any], args: list[Data]) -> list[Data]:
    return [function(x) if is_float(x.dtype) else x for x in args]


def _wide(x: Data) -> Data:
    return x.astype(_FLOAT64, copy=False) if is_float(x.dtype) else x
