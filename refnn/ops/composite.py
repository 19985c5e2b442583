"""A composite is an operation whose meaning is a function of other operations.

A backend may replace it with one fused kernel. Everything else about it (its types, its
derivatives of every order) follows from the definition, so a kernel can make it faster but can't
change what it means.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from refnn.backends.interface import Backend, Kernel
from refnn.core.abstract import Abstract
from refnn.core.array import Array
from refnn.core.autodiff import or_zeros, pull_back
from refnn.core.dtypes import ArrayType, is_float
from refnn.core.interpreter import interpreter
from refnn.core.operation import Derivatives, Flags, Operation, Rule


class Composite(Operation):
    """Use as a decorator on the definition, which returns an array or a tuple of them."""

    def __init__(self, definition: Rule, name: str | None = None) -> None:
        infer = functools.lru_cache(maxsize=512, typed=True)(self._types)
        super().__init__(name or definition.__name__, infer, self._vjp, definition=definition)
        self.__doc__ = definition.__doc__

    def kernel(self, backend: Backend) -> Kernel | None:
        return backend.kernel(self.name)

    def _types(self, *types: ArrayType, **params: Any) -> ArrayType | Sequence[ArrayType]:
        with interpreter.set(abstract := Abstract()):
            found = [y.type for y in self.expand([Array(t, abstract, None) for t in types], params)]
        return found[0] if len(found) == 1 else found

    def _vjp(
        self,
        cotangents: Derivatives,
        results: Sequence[Array],
        args: Sequence[Array],
        needed: Flags,
        **params: Any,
    ) -> Derivatives:
        return pull_back(lambda *xs: self.expand(xs, params), args, needed, cotangents)

    def __repr__(self) -> str:
        return f"<composite {self.name}>"


class Trainable(Composite):
    """A composite whose gradient is a composite too, so that a backend can fuse both passes.

    `<name>_grad(g, *args, *results)` takes the cotangent of the first result, and returns one for
    each floating-point argument. Its definition ignores `results`: they are there for a fused
    kernel, which need not compute them again. Results after the first exist for that purpose.
    Where an argument is optional, give the number of `results`, which says where they start.
    """

    def __init__(self, definition: Rule, results: int | None = None) -> None:
        super().__init__(definition)
        self._arguments = slice(-results if results else definition.__code__.co_argcount)
        self.gradient = Composite(self._define_gradient, f"{self.name}_grad")
        self.gradient.__doc__ = f"The cotangents of {self.name}'s floating-point arguments."

    def _define_gradient(self, g: Array, *values: Array, **params: Any) -> list[Array]:
        args = values[self._arguments]
        floats = [is_float(x.dtype) for x in args]
        found = or_zeros(super()._vjp([g], (), args, floats, **params), args)
        return [cotangent for cotangent, keep in zip(found, floats, strict=True) if keep]

    def _vjp(
        self,
        cotangents: Derivatives,
        results: Sequence[Array],
        args: Sequence[Array],
        needed: Flags,
        **params: Any,
    ) -> Derivatives:
        first, *others = cotangents
        if first is None:
            return super()._vjp(cotangents, results, args, needed, **params)
        fused: Derivatives = self.gradient.results(first, *args, *results, **params)
        if len(fused) < len(args):
            found = iter(fused)
            fused = [next(found) if is_float(x.type.dtype) else None for x in args]
        if not others or all(g is None for g in others):
            return fused
        rest = super()._vjp([None, *others], results, args, needed, **params)
        return [a if a is None or b is None else a + b for a, b in zip(fused, rest, strict=True)]
