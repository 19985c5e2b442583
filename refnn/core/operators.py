"""NumPy's syntax for arrays: `x + y`, `x[i]`, `x.sum()`.

Each piece is a spelling of a function in `refnn.numpy`. That package hands itself in here, so the
engine imports nothing from above, and derivative rules can still be written as formulas.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:
    from refnn.core.array import Array

    Binary = Callable[[Any, Any], Array]


def _operator(name: str) -> tuple[Binary, Binary]:
    def forward(self: Any, other: Any) -> Any:
        known = isinstance(other, OPERANDS)
        return getattr(Operators._numpy, name)(self, other) if known else NotImplemented

    def reflected(self: Any, other: Any) -> Any:
        known = isinstance(other, OPERANDS)
        return getattr(Operators._numpy, name)(other, self) if known else NotImplemented

    return forward, reflected


def _method(name: str) -> Callable[..., Array]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(Operators._numpy, name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"The same as `refnn.numpy.{name}`."
    return method


def _gathered(args: tuple[Any, ...]) -> Any:
    """Let `x.reshape(2, 3)` mean `x.reshape((2, 3))`."""
    return args[0] if len(args) == 1 else args


_reshape, _transpose = _method("reshape"), _method("transpose")


class Operators:
    """Gives operators and methods to anything that `refnn.numpy` takes as an array."""

    __slots__ = ()
    _numpy: ClassVar[ModuleType]
    __array_priority__ = 100  # so that `ndarray + x` is left to us

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __pow__, __rpow__ = _operator("power")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift")
    __lt__, __gt__ = _operator("less")
    __le__, __ge__ = _operator("less_equal")
    __eq__ = _operator("equal")[0]  # type: ignore[assignment]
    __ne__ = _operator("not_equal")[0]  # type: ignore[assignment]

    __neg__, __abs__, __invert__ = _method("negative"), _method("abs"), _method("invert")
    __pos__ = copy = _method("asarray")
    __getitem__ = _method("getitem")

    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    var, std, cumsum = _method("var"), _method("std"), _method("cumsum")
    max, min, all, any = _method("max"), _method("min"), _method("all"), _method("any")
    argmax, argmin, cumprod = _method("argmax"), _method("argmin"), _method("cumprod")
    sort, argsort = _method("sort"), _method("argsort")
    repeat, trace = _method("repeat"), _method("trace")
    ravel = flatten = _method("ravel")
    squeeze, swapaxes, take = _method("squeeze"), _method("swapaxes"), _method("take")
    astype, clip, round, dot = _method("astype"), _method("clip"), _method("round"), _method("dot")

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def __round__(self, ndigits: int | None = None) -> Array:
        return self.round().astype(int) if ndigits is None else self.round(ndigits)

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        """The same as `refnn.numpy.reshape`; the sizes may be given one by one."""
        return _reshape(self, _gathered(shape), order)

    def transpose(self, *axes: Any) -> Array:
        """The same as `refnn.numpy.transpose`; the axes may be given one by one."""
        return _transpose(self, _gathered(axes) if axes else None)

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> Any:
        """Indexed updates that return a new array: `x.at[i].set(y)`, `.add`, `.min` and so on."""
        return self._numpy.At(self)


OPERANDS = (Operators, float, int, np.ndarray, np.generic, list, tuple)
