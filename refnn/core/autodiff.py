"""Differentiation is an interpreter that remembers.

A tape passes each operation on, and notes those that touch a value it is watching. Walking the
notes backward with each operation's `vjp` rule gives the gradient. The walk calls operations
like any other code, so a tape further out can watch it and differentiate again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refnn import tree
from refnn.core.array import Array, as_array, flatten_arrays, from_host
from refnn.core.dtypes import is_float
from refnn.core.errors import ShapeError
from refnn.core.interpreter import Observer, Params, interpreter
from refnn.core.operation import Cotangents, Operation, alias

Function = Callable[..., Any]


class Note(NamedTuple):
    """One step of the forward pass. It keeps its arrays alive, so their ids stay theirs."""

    vjp: Callable[..., Cotangents]
    results: Sequence[Array]
    args: Sequence[Array]
    params: Params


class Tape(Observer):
    """Notes the operations that depend on the arrays it watches."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[Note] = []
        self.sources: list[Array] = []
        self.live: set[int] = set()  # the ids of the sources, and of all that depends on them

    def watch(self, array: Array) -> Array:
        self.sources.append(array)
        self.live.add(id(array))
        return array

    def record(self, note: Note) -> None:
        floats = [id(x) for x in note.results if is_float(x.type.dtype)]
        if floats:
            self.live.update(floats)
            self.notes.append(note)

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        results = self.below.apply(op, args, params)
        if op.vjp and not self.live.isdisjoint(map(id, args)):
            self.record(Note(op.vjp, results, args, params))
        return results

    def differentiates(self, array: Array) -> bool:
        return id(array) in self.live or self.below.differentiates(array)

    def backward(
        self, notes: list[Note], outputs: Sequence[Array], seeds: Cotangents
    ) -> Cotangents:
        """Return each source's cotangent. `notes` is used up, which frees memory on the way."""
        totals: dict[int, Array] = {}

        def send(arrays: Sequence[Array], cotangents: Cotangents) -> None:
            for key, g in zip(map(id, arrays), cotangents, strict=False):
                if g is not None and key in self.live:
                    totals[key] = totals[key] + g if key in totals else g

        send(outputs, seeds)
        while notes:
            rule, results, args, params = notes.pop()
            cotangents = [totals.pop(id(x), None) for x in results]
            if any(g is not None for g in cotangents):
                needed = [id(x) in self.live for x in args]
                send(args, rule(cotangents, results, args, needed, **params))
        return [totals.get(id(x)) for x in self.sources]


def _watching(args: Sequence[Array], needed: Sequence[bool]) -> tuple[Tape, list[Array]]:
    # Without the alias, `f(x, x)` and a closure over `x` would look like the same argument.
    tape = Tape()
    return tape, [tape.watch(alias(x)) if need else x for x, need in zip(args, needed, strict=True)]


def pull_back(
    function: Callable[..., Sequence[Array]],
    args: Sequence[Array],
    needed: Sequence[bool],
    cotangents: Cotangents,
) -> Cotangents:
    """Run a function of flat arrays, and return the cotangents of the `needed` arguments."""
    tape, args = _watching(args, needed)
    with interpreter.set(tape):
        results = function(*args)
    found = iter(tape.backward(tape.notes, results, cotangents))
    return [next(found) if need else None for need in needed]


def or_zeros(cotangents: Cotangents, arrays: Sequence[Array]) -> list[Array]:
    """Spell out the zeros that None stands for."""
    return [
        from_host(np.zeros(x.shape, x.dtype), x.dtype) if g is None else g
        for g, x in zip(cotangents, arrays, strict=True)
    ]


def match_types(
    what: str, values: Any, structure: tree.Structure, like: Sequence[Array]
) -> list[Array]:
    """Flatten tangents or cotangents, which must mirror the values that they belong to."""
    arrays, found = flatten_arrays(values)
    if found != structure:
        raise TypeError(f"{what} must have the structure {structure}, not {found}.")
    for i, (given, wanted) in enumerate(zip(arrays, like, strict=True)):
        if given.shape != wanted.shape or (given.dtype != wanted.dtype and not given.type.weak):
            raise ShapeError(f"{what} must match: expected {wanted.type}, but got {given.type}.")
        arrays[i] = given if given.dtype == wanted.dtype else given.astype(wanted.dtype)
    return arrays


def _forward(fun: Function, primals: Any, has_aux: bool) -> tuple[Tape, Any, Any, tree.Structure]:
    """Run `fun(*primals)` on a new tape: (tape, output, auxiliary data, the primals' structure)."""
    arrays, structure = flatten_arrays(primals)
    tape, arrays = _watching(arrays, [True] * len(arrays))
    tape.live -= {id(x) for x in arrays if not is_float(x.dtype)}
    with interpreter.set(tape):
        output = fun(*structure.unflatten(arrays))
    if not has_aux:
        return tape, output, None, structure
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"With has_aux=True the function must return a pair (output, aux), not {output!r}."
        )
    return tape, output[0], output[1], structure


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangent to those of the primals.

    With `has_aux`, `fun` returns `(output, aux)` and `aux` comes back third.

    >>> y, backward = vjp(lambda a, b: a * b, 2.0, 5.0)
    >>> [float(g) for g in backward(1.0)]
    [5.0, 2.0]
    """
    tape, output, aux, structure = _forward(fun, primals, has_aux)
    outputs, output_structure = flatten_arrays(output)

    def backward(cotangent: Any) -> Any:
        seeds = match_types("The cotangent", cotangent, output_structure, outputs)
        found = tape.backward(list(tape.notes), outputs, seeds)
        return structure.unflatten(or_zeros(found, tape.sources))

    output = output_structure.unflatten(outputs)
    return (output, backward, aux) if has_aux else (output, backward)


def jvp(fun: Function, primals: Any, tangents: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)` and its derivative along `tangents`, then `aux` if there is one.

    >>> [float(v) for v in jvp(lambda x: x * x, (3.0,), (1.0,))]
    [9.0, 6.0]
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes primals and tangents as tuples: jvp(f, (x,), (dx,)).")
    arrays, structure = flatten_arrays(tuple(primals))
    seeds = match_types("The tangents", tuple(tangents), structure, arrays)
    output, backward, *aux = vjp(fun, *structure.unflatten(arrays), has_aux=has_aux)
    # `backward` is the linear map u -> uJ, so its own vjp, taken anywhere, is v -> Jv.
    anywhere = tree.map(lambda y: or_zeros([None], [y])[0], output)
    _, forward = vjp(backward, anywhere)
    return output, *forward(structure.unflatten(seeds)), *aux


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    if not callable(fun):
        raise TypeError(f"grad takes a function, as in grad(f)(x), but got {fun!r}.")
    if holomorphic:
        raise TypeError("holomorphic=True needs complex numbers, which refnn doesn't have.")
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= i < len(args) for i in positions):
            raise TypeError(
                f"grad was asked for argnums={argnums}, but the call has {len(args)} positional "
                "arguments. Pass what you differentiate by position."
            )
        chosen = [i % len(args) for i in positions]
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"argnums={argnums} names an argument twice.")

        def of_chosen(*values: Any) -> Any:
            if not allow_int:
                _check_floats(values)
            replaced = dict(zip(chosen, values, strict=True))
            return fun(*[replaced.get(i, arg) for i, arg in enumerate(args)], **kwargs)

        tape, output, aux, structure = _forward(of_chosen, [args[i] for i in chosen], has_aux)
        value = _check_scalar(output)
        found = tape.backward(tape.notes, [value], [from_host(1, value.dtype)])
        grads = tuple(structure.unflatten(or_zeros(found, tape.sources)))
        return (value, aux) if has_aux else value, grads[0] if isinstance(argnums, int) else grads

    return differentiated


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """Return a function that computes the gradient of `fun`, which must return a float scalar.

    The gradient has the structure, shapes and dtypes of the argument at `argnums`; for several
    `argnums` it is a tuple. With `has_aux`, `fun` returns `(value, aux)` and the new function
    `(gradient, aux)`. An integer argument raises TypeError, or with `allow_int` gets zeros.

    >>> float(grad(grad(lambda x: x**3))(2.0))
    12.0
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def _check_floats(values: Any) -> None:
    for x in tree.leaves(values):
        if not is_float(x.type.dtype):
            raise TypeError(
                f"grad needs floating-point arguments, but got {x.type}. Write 2.0 for 2, cast "
                "with `.astype(float)`, or choose another argument with argnums."
            )


def _check_scalar(output: Any) -> Array:
    structure = tree.structure(output)
    if structure != tree.structure(0):
        raise TypeError(
            f"grad needs a function that returns one scalar, but this returns {structure}. "
            "To return more, return (value, aux) and pass has_aux=True."
        )
    value = as_array(output)
    if value.shape or not is_float(value.dtype):
        raise TypeError(
            f"grad needs a function that returns a float scalar, but this returns "
            f"{value.type}. Reduce it with `.sum()` or `.mean()`, or use vjp."
        )
    return value
