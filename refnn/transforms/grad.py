"""`vjp` runs a function on a tape of its own, and `grad` then walks it back from a 1."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refnn import tree
from refnn.core.array import Array, Mutable, as_array, flatten_arrays, from_host, read_variables
from refnn.core.autodiff import Entry, Tape, or_zeros, watched
from refnn.core.identities import alias
from refnn.core.operation import Derivatives
from refnn.core.typing import Function, PyTree
from refnn.transforms.arguments import (
    Argnums,
    check_floats,
    check_function,
    check_scalar,
    choose,
    split_aux,
)
from refnn.transforms.seeds import match_types


class _Recording:
    """A run of `fun(*primals)` on a tape of its own."""

    def __init__(
        self, fun: Function, primals: Sequence[PyTree], has_aux: bool, allow_int: bool = True
    ) -> None:
        leaves, self.structure = tree.flatten(primals)
        self.tape = Tape()
        self.sources = [self._watched(leaf) for leaf in leaves]
        if not allow_int:
            check_floats("grad", self.sources)
        with self.tape.differentiating():
            output, self.aux = split_aux(fun(*self.structure.unflatten(self.sources)), has_aux)
            self.output = read_variables(output)

    def _watched(self, leaf: PyTree) -> Array | Mutable:
        if not isinstance(leaf, Mutable):
            return watched(self.tape, as_array(leaf))
        self.tape.watch(leaf)
        return leaf

    def backward(self, entries: list[Entry], outputs: list[Array], seeds: Derivatives) -> PyTree:
        found = or_zeros(self.tape.backward(entries, outputs, seeds, self.sources), self.sources)
        for i, x in enumerate(self.sources):
            if found[i].type.weak != (weak := type(x) is Array and x.type.weak):
                found[i] = alias(found[i], weak=weak)
        return self.structure.unflatten(found)


def vjp(fun: Function, *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangent to those of the primals.

    With `has_aux`, `fun` returns `(output, aux)` and `aux` comes back third.

    >>> y, backward = vjp(lambda a, b: a * b, 2.0, 5.0)
    >>> [float(g) for g in backward(1.0)]
    [5.0, 2.0]
    """
    run = _Recording(fun, primals, has_aux)
    outputs, structure = flatten_arrays(run.output)

    def backward(cotangent: PyTree) -> PyTree:
        seeds = match_types("The cotangent", cotangent, structure, outputs)
        return run.backward(list(run.tape.entries), outputs, seeds)

    return structure.unflatten(outputs), backward, *run.aux


def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    check_function("grad", fun, holomorphic)

    @functools.wraps(fun, updated=())
    def differentiated(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        of_chosen, chosen = choose("grad", fun, argnums, args, kwargs)
        run = _Recording(of_chosen, (chosen,), has_aux, allow_int)
        value = check_scalar(run.output)
        one = from_host(value.dtype.type(1), value.dtype)
        (gradient,) = run.backward(run.tape.entries, [value], [one])
        return (value, *run.aux) if has_aux else value, gradient

    return differentiated


def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., PyTree]:
    """Return a function that computes the gradient of `fun`, which must return a float scalar.

    The gradient has the structure, shapes and dtypes of the argument at `argnums`; for several
    `argnums` it is a tuple. With `has_aux`, `fun` returns `(value, aux)` and the new function
    `(gradient, aux)`. An integer argument raises TypeError, or with `allow_int` gets zeros.

    >>> float(grad(grad(lambda x: x**3))(2.0))
    12.0
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun, updated=())
    def differentiated(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated
