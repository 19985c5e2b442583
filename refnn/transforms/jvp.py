"""Forward-mode differentiation is an interpreter that carries a tangent along with each value.

Each operation's `jvp` rule runs at once, so unlike a tape it keeps nothing that the function
itself has let go of.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from refnn.core.array import Array, flatten_arrays, read_variables
from refnn.core.autodiff import or_zeros
from refnn.core.dtypes import is_float
from refnn.core.identities import alias
from refnn.core.interpreter import Observer, Params, interpreter
from refnn.core.operation import Derivatives, Operation
from refnn.core.threads import stray_error
from refnn.core.typing import Function, PyTree
from refnn.ops.composite import Composite
from refnn.transforms.arguments import check_function, split_aux
from refnn.transforms.seeds import match_types
from refnn.transforms.staging import Staging

# A value may have no forward derivative. That is an error only if a result depends on it.
Tangent: TypeAlias = Array | Exception | None


class Forward(Observer):
    """Computes the tangent of each value that depends on one that it was given a tangent for."""

    def __init__(self) -> None:
        super().__init__()
        self._tangents: dict[int, tuple[Tangent, weakref.ref[Array]]] = {}

    def attach(self, x: Array, tangent: Tangent) -> Array:
        """Give `x` this tangent, for as long as it lives, and return it."""
        if tangent is not None and is_float(x.type.dtype):
            key, owner = id(x), weakref.ref(self)

            def forget(_: object) -> None:
                if forward := owner():
                    forward._tangents.pop(key, None)

            self._tangents[key] = tangent, weakref.ref(x, forget)
        return x

    def follows(self, array: Array) -> bool:
        return id(array) in self._tangents or id(array) in self.strays

    def tangents(self, arrays: Sequence[Array]) -> Derivatives:
        """Return the arrays' tangents, or raise the reason why one has none."""
        if reason := self.undefined(arrays):
            raise reason
        return [t if isinstance(t := self._tangent(x), Array) else None for x in arrays]

    def undefined(self, arrays: Sequence[Array]) -> Exception | None:
        return next((t for t in map(self._tangent, arrays) if isinstance(t, Exception)), None)

    def _tangent(self, x: Array) -> Tangent:
        return stray_error(x) if id(x) in self.strays else self._tangents.get(id(x), [None])[0]

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        if not op.differentiable or not any(map(self.follows, args)):
            return self.below.apply(op, args, params)
        if reason := self.undefined(args):
            return [self.attach(y, reason) for y in self.below.apply(op, args, params)]
        if isinstance(op, Composite):
            with interpreter.set(self):
                return op.expand(args, params)
        with interpreter.set(self.below):
            if not any(is_float(t.dtype) for t in op.result_types(args, params)):
                return op.results(*args, **params)
            results, tangents = op.push_forward(args, self.tangents(args), params)
            if isinstance(self.below, Staging) and any(map(self.below.follows, results)):
                results = op.results(*args, **params)  # a loop's values came with its tangents
        return [self.attach(y, t) for y, t in zip(results, tangents, strict=True)]


def push_forward(
    function: Callable[..., Sequence[Array]], args: Sequence[Array], tangents: Derivatives
) -> tuple[Sequence[Array], Derivatives]:
    """Run a function of flat arrays, and return its results and their tangents."""
    forward = Forward()
    pairs = zip(args, tangents, strict=True)
    moving = [x if t is None else forward.attach(alias(x), t) for x, t in pairs]
    with forward.differentiating():
        results = function(*moving)
    return results, forward.tangents(results)


def jvp(
    fun: Function, primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `fun(*primals)` and its derivative along `tangents`, then `aux` if there is one.

    The tangents mirror the primals in structure, shapes and dtypes, else TypeError.

    >>> [float(v) for v in jvp(lambda x: x * x, (3.0,), (1.0,))]
    [9.0, 6.0]
    """
    check_function("jvp", fun)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes primals and tangents as tuples: jvp(f, (x,), (dx,)).")
    arrays, structure = flatten_arrays(tuple(primals))
    seeds = match_types("The tangents", tuple(tangents), structure, arrays)
    forward = Forward()
    moving = [forward.attach(alias(x), t) for x, t in zip(arrays, seeds, strict=True)]
    with forward.differentiating():
        output, aux = split_aux(fun(*structure.unflatten(moving)), has_aux)
        results, structure = flatten_arrays(read_variables(output))
    found = or_zeros(forward.tangents(results), results)
    found = [
        t if t.type.weak == y.type.weak else alias(t, weak=y.type.weak)
        for t, y in zip(found, results)
    ]
    return structure.unflatten(results), structure.unflatten(found), *aux
