"""The truth of a call is what the reference gives in float64, and its bound is derived.

A kernel computes in float32 or float64 and then rounds to its result's dtype. So an `_Estimate` is
a true value with a bound on the error before that rounding. A primitive's error follows from the
`Bound` in its entry. A composite's comes from running those through the program of its definition.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refnn import backends
from refnn.backends.program import Program
from refnn.conformance.operations.entries import ENTRIES
from refnn.conformance.operations.errors import NO_ERROR
from refnn.conformance.operations.makers import Data, float_info
from refnn.core.dtypes import ArrayType, DType, accumulator, is_float
from refnn.core.interpreter import Params
from refnn.core.operation import Operation
from refnn.transforms.trace import Trace

# A fused kernel may use another formula than its definition, with this many times its error.
REORDERING = 4

_FLOAT64 = np.dtype(np.float64)


class Truth(NamedTuple):
    """The right result, in its dtype, and how far from it each element of a kernel's may be."""

    value: Data
    bound: Data


class _Estimate(NamedTuple):
    type: ArrayType
    value: Data
    error: Data = NO_ERROR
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
        return Truth(value, NO_ERROR)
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
    for inner, inner_params, inputs, outputs, *_ in program.equations:
        operands = [known[i] if inner.definition else stored(i) for i in inputs]
        known.update(zip(outputs, _estimate(inner, operands, inner_params), strict=True))
    return [known[i] for i in program.outputs]


@functools.lru_cache(maxsize=32)
def _definition(
    op: Operation, *types: ArrayType, **params: object
) -> tuple[Program, list[_Estimate]]:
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
    return np.where(subnormal, size, 0) if subnormal.any() else NO_ERROR


def _primitive(name: str, type: ArrayType, args: list[_Estimate], params: Params) -> _Estimate:
    kernel = backends.get("reference").kernel(name)
    assert kernel, f"The reference has no kernel for {name}."
    bound, values = ENTRIES[name].bound, [x.value for x in args]
    if bound.in_format:
        as_given = [x.value.astype(x.type.dtype) for x in args]
        value = np.asarray(kernel(*as_given, **params))
        return _Estimate(type, value, _flushed(_wide(value), type.dtype) if args[1:] else NO_ERROR)
    if not is_float(type.dtype) or not any(is_float(x.dtype) for x in values):
        return _Estimate(type, np.asarray(kernel(*map(_wide, values), **params)))

    args = args[: bound.operands]
    values, choosers = [*map(_wide, values[: len(args)])], [*map(_wide, values[len(args) :])]
    params = {**params, "dtype": _FLOAT64} if "dtype" in params else params

    def function(*arrays: Data) -> Data:
        return np.asarray(kernel(*arrays, *choosers, **params))

    value = function(*values)
    error = bound.added(function, values, value, accumulator(type.dtype))
    if any(x.error.any() for x in args):
        errors = [np.broadcast_to(x.error, x.type.shape) for x in args]
        error = error + bound.inherited(function, values, errors, value)
    widens = "dtype" in params and args[0].type.dtype.itemsize < type.dtype.itemsize
    if error.any():
        error = np.where(np.isfinite(value), error, 0)
    return _Estimate(type, value, error, bound.rounds and not widens)


def _wide(x: Data) -> Data:
    return x.astype(_FLOAT64, copy=False) if is_float(x.dtype) else x
