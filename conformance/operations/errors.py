"""A primitive's error is what it adds, plus what it inherits from inexact arguments.

A `Bound` has a rule for each. In both, `f` is the operation in float64, and `result` is `f(*args)`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refnn.conformance.compare import ulps
from refnn.conformance.operations.makers import Data
from refnn.core.dtypes import DType, is_float

Function: TypeAlias = Callable[..., Any]  # takes what its operation takes
Kernel: TypeAlias = Callable[..., Data]

NO_ERROR = np.zeros(())


def _nothing(f: Kernel, args: list[Data], result: Data, working: DType) -> Data:
    return NO_ERROR


def _summation(f: Kernel, args: list[Data], result: Data, working: DType) -> Data:
    # In any order of adding n terms each is rounded at most n times, by eps / 2. Even
    # compounded, that is less than n * eps. Each term may also be flushed to zero.
    eps, tiny = float(np.finfo(working).eps), float(np.finfo(working).tiny)
    terms = f(*[np.ones_like(x) if is_float(x.dtype) else x for x in args])
    return terms * (eps * f(*[np.abs(x) if is_float(x.dtype) else x for x in args]) + tiny)


def _monotonic(f: Kernel, args: list[Data], errors: list[Data], result: Data) -> Data:
    """An elementwise function is monotonic at this scale: try the ends of the intervals."""
    ends = [_ends(x, e) for x, e in zip(args, errors, strict=True)]
    moves = [np.abs(f(*corner) - result) for corner in itertools.product(*ends)]
    return functools.reduce(np.fmax, moves, NO_ERROR)


def _ends(value: Data, error: Data) -> tuple[Data, ...]:
    if not error.any():
        return (value,)
    # An error finer than float64 itself must not vanish in the addition.
    step = np.where(error > 0, np.maximum(error, np.abs(value) * np.finfo(np.float64).eps), 0)
    return value - step, value + step


def _total(f: Kernel, args: list[Data], errors: list[Data], result: Data) -> Data:
    return functools.reduce(np.add, errors)


def _bilinear(f: Kernel, args: list[Data], errors: list[Data], result: Data) -> Data:
    return f(errors[0], np.abs(args[1])) + f(np.abs(args[0]) + errors[0], errors[1])


def _as_values(f: Kernel, args: list[Data], errors: list[Data], result: Data) -> Data:
    """Errors are moved, added or chosen among just as values are."""
    return f(*[e if is_float(x.dtype) else x for x, e in zip(args, errors, strict=True)])


def _as_negated_values(f: Kernel, args: list[Data], errors: list[Data], result: Data) -> Data:
    """A minimum too inherits the largest error, which is the least of the errors negated."""
    return -_as_values(f, args, [-e for e in errors], result)


class Bound(NamedTuple):
    added: Callable[[Kernel, list[Data], Data, DType], Data] = _nothing
    inherited: Callable[[Kernel, list[Data], list[Data], Data], Data] = _monotonic
    rounds: bool = False  # whether storing the result in its dtype may change it
    operands: int | None = None  # how many arguments give values, if the rest only choose
    in_format: bool = False  # whether it is about the format, so that float64 won't do


def within(count: int) -> Bound:
    """The bound of an elementwise function that may be this many ulps off before it rounds."""

    def added(f: Kernel, args: list[Data], result: Data, working: DType) -> Data:
        return ulps(result, working, count)

    return Bound(added if count else _nothing, rounds=True)


EXACT = Bound()
IN_FORMAT = Bound(in_format=True)
SIGN_CHANGE = Bound(inherited=_total)
ADDITION = CONVERSION = Bound(inherited=_total, rounds=True)
PRODUCT = Bound(inherited=_bilinear, rounds=True)
# Each element of the result is an element of an argument, or zero.
MOVE = LARGEST = Bound(inherited=_as_values)
LEAST = Bound(inherited=_as_negated_values)
# The result is a sum of elements, or a sum of products of one element from each argument.
SUM = Bound(_summation, _as_values, rounds=True)
CONTRACTION = Bound(_summation, _bilinear, rounds=True)
# A composite needs no rules: `bounds` runs those of the primitives through its definition.
FROM_DEFINITION = Bound()
