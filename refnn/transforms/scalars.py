"""A Python number that is passed to a transformed function keeps its 64 bits.

Eagerly `x * 0.1` rounds 0.1 once, to the dtype of `x`. So the number travels whole, and the
function sees a `PythonScalar`: a weak array of the default width, which remembers the whole number.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refnn import tree
from refnn.backends.interface import Backend, Buffer
from refnn.core.array import Array, from_host
from refnn.core.dtypes import BOOL, ArrayType, DType, as_dtype, is_float
from refnn.core.identities import alias
from refnn.core.interpreter import EVALUATE, Interpreter, current, interpreter
from refnn.core.placement import current_backend
from refnn.core.typing import ArrayLike, PyTree
from refnn.ops.checks import check, narrowed, overflow_message
from refnn.ops.elementwise import to_dtype

INT32, INT64, UINT64, FLOAT64 = map(np.dtype, ("int32", "int64", "uint64", "float64"))

Operator = Callable[[Any, Any], Array]


def carrier(number: float) -> Array:
    """Return an array that holds `number`. An int that needs no more has 32 bits, and no check."""
    if isinstance(number, bool):
        dtype = BOOL
    elif isinstance(number, float) or not -(2**63) <= number < 2**64:
        dtype = FLOAT64
    else:
        dtype = INT32 if -(2**31) <= number < 2**31 else INT64 if number < 2**63 else UINT64
    backend = current_backend()  # as `from_host` would, which takes three times as long
    return Array(ArrayType((), dtype), backend, backend.from_host(np.array(number, dtype)))


def _is_watched(x: object) -> bool:
    """Say whether a tape follows this very scalar, and so would lose sight of its whole value."""
    return isinstance(x, PythonScalar) and x.kind is float and current().differentiates(x)


def _operators(op: Operator) -> tuple[Operator, Operator]:
    """Between Python's numbers, compute as Python would. With anything else, as an array."""

    def method(name: str, flip: int) -> Operator:
        def apply(self: PythonScalar, other: Any) -> Array:
            pythonic = isinstance(other, PythonScalar) or type(other) in (int, float, bool)
            if pythonic and not any(map(_is_watched, (self, other))):
                return _compute(op, *(self, other)[::flip])
            result: Array = getattr(Array, name)(self, other)
            return result

        return apply

    name = op.__name__.rstrip("_")
    mirrored = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}.get(name, f"r{name}")
    return method(f"__{name}__", 1), method(f"__{mirrored}__", -1)


class PythonScalar(Array):
    """Stands for a Python number of type `kind`, whose value is in the array `whole`."""

    __slots__ = ("_rounded", "bits", "kind", "whole")

    def __init__(self, whole: Array, kind: type, bits: int | None = None) -> None:
        self.whole, self.kind = whole, kind
        self.bits = bits or 8 * whole.type.dtype.itemsize  # that an int is known to fit in
        self.type, self._moved = ArrayType((), as_dtype(kind), weak=kind is not bool), None
        self._rounded: Array | None = None

    def source(self) -> Array:
        """Return the array to convert from."""
        return alias(self) if _is_watched(self) else self.whole

    def to(self, dtype: DType, weak: bool = False) -> Array:
        """Return a plain array, rounded once. An int that doesn't fit raises OverflowError."""
        return self._convert(self.source(), dtype, weak)

    def _convert(self, x: Array, dtype: DType, weak: bool) -> Array:
        if self.kind is int and dtype.kind in "iu":
            if is_float(x.dtype):
                raise OverflowError(overflow_message(dtype).format("An int of over 64 bits"))
            x = narrowed(x, dtype)
        return alias(to_dtype(x, dtype), weak=weak)

    def unrounded(self) -> Array:
        """Return a plain array that promotes as this one does, and that holds all of an int."""
        return alias(self.source(), weak=self.type.weak)

    def rounded(self) -> Array:
        """Return the plain array of its own type: made when first needed, since that may raise."""
        if self._rounded is None:
            home = self.whole.home
            if isinstance(home, Interpreter) and not current().tracing(home):
                return self.whole  # it has leaked from its trace, as whoever uses it will say
            with interpreter.set(home if isinstance(home, Interpreter) else EVALUATE):
                self._rounded = self._convert(self.whole, *self.type[1:])
        return self._rounded

    @property
    def home(self) -> Backend | Interpreter:  # type: ignore[override]
        return self.rounded().home

    @property
    def buffer(self) -> Buffer:
        return self.rounded().buffer

    @property
    def traced(self) -> bool:
        return self.whole.traced

    def _scalar(self) -> NDArray[Any]:
        return (self if self.traced else self.whole).numpy()

    def __bool__(self) -> bool:
        return bool(self._scalar())

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__ = _operators(operator.eq)[0]  # type: ignore[assignment]
    __ne__ = _operators(operator.ne)[0]  # type: ignore[assignment]

    def __neg__(self) -> Array:
        return self._signed(operator.neg)

    def __invert__(self) -> Array:
        return self ^ (True if self.kind is bool else -1)  # an array's `not`, as `~` is meant

    def __pos__(self) -> Array:
        return self

    def __abs__(self) -> Array:
        return self._signed(operator.abs)

    def _signed(self, op: Callable[[Any], Array]) -> Array:
        if _is_watched(self):
            return op(alias(self))
        whole = self.whole if is_float(self.whole.dtype) else self.to(INT64)
        return PythonScalar(op(whole), float if self.kind is float else int)


_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne)
_LOGICAL = (operator.and_, operator.or_, operator.xor)
# What may take an int out of 64 bits, and the same in floats, which can tell.
_GROWING: dict[Operator, Operator] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.pow)},
    operator.lshift: lambda x, n: x * 2.0**n,
}


def _compute(op: Operator, x: PythonScalar | float, y: PythonScalar | float) -> Array:
    def widened(a: PythonScalar | float, dtype: DType) -> Array:
        if not isinstance(a, PythonScalar):
            return from_host(np.array(a, dtype), dtype)
        return a.whole if a.whole.dtype == dtype else a.to(dtype)

    floats = functools.cache(lambda: (widened(x, FLOAT64), widened(y, FLOAT64)))
    kinds = [a.kind if isinstance(a, PythonScalar) else type(a) for a in (x, y)]
    inverse = op is operator.pow and not isinstance(y, PythonScalar) and y < 0
    if float in kinds or op is operator.truediv or inverse:
        return PythonScalar(op(*floats()), bool if op in _COMPARISONS else float)
    if op in _COMPARISONS or (op in _LOGICAL and int not in kinds):  # these need no widening
        return PythonScalar(
            op(*[a.whole if isinstance(a, PythonScalar) else a for a in (x, y)]), bool
        )
    result = op(widened(x, INT64), widened(y, INT64) if isinstance(y, PythonScalar) else int(y))
    sizes = [a.bits if isinstance(a, PythonScalar) else int(a).bit_length() + 1 for a in (x, y)]
    bits = sum(sizes) if op is operator.mul else max(sizes) + 1
    if op in (operator.pow, operator.lshift) or (op in _GROWING and bits > 64):
        # A result that has wrapped around is 2**64 or more from the true one.
        fits = abs(_GROWING[op](*floats()) - to_dtype(result, FLOAT64)) < 2.0**63
        message = "Arithmetic on a traced Python int has overflowed int64. Make the int static."
        result, bits = check(result, fits, error=OverflowError, message=message), 64
    return PythonScalar(result, int, bits)


def as_plain(x: Array) -> Array:
    """Do what `asarray` does to a Python number: settle on its default dtype."""
    if not isinstance(x, PythonScalar):
        return x
    return alias(x) if _is_watched(x) else x.rounded()


def keep_whole(x: ArrayLike) -> ArrayLike:
    """Return a Python number as a `PythonScalar`, and anything else as it is."""
    if isinstance(x, int | float) and not isinstance(x, np.generic):
        return PythonScalar(carrier(x), next(t for t in (bool, int, float) if isinstance(x, t)))
    return x


class Packed(NamedTuple):
    """A node whose leaf is a scalar's whole value. Unflattening gives the scalar back."""

    whole: Array
    kind: type


tree.register_node(
    Packed, lambda x: ((x.whole,), x.kind), lambda kind, leaves: PythonScalar(leaves[0], kind)
)


def pack_scalars(values: PyTree) -> PyTree:
    """Return a tree whose Python numbers, once it is flattened and rebuilt, are `PythonScalar`s."""

    def pack(leaf: PyTree) -> PyTree:
        x = keep_whole(leaf)
        if isinstance(x, PythonScalar) and not _is_watched(x):
            return Packed(x.whole, x.kind)
        return x

    found = any(isinstance(x, int | float | PythonScalar) for x in tree.leaves(values))
    return tree.map(pack, values) if found else values
