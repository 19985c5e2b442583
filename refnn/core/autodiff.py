"""Differentiation is an interpreter that remembers.

A tape passes each operation on, and notes those that touch a value it is watching. Walking the
notes backward with each operation's `vjp` rule gives the gradient. The walk calls operations
like any other code, so a tape further out can watch it and differentiate again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from refnn import tree
from refnn.core.array import Array, Mutable, as_array, flatten_arrays, from_host, read_variables
from refnn.core.cell import Cell
from refnn.core.dtypes import is_float
from refnn.core.errors import ShapeError
from refnn.core.identities import alias
from refnn.core.interceptors import Function
from refnn.core.interpreter import Observer, Params, interpreter
from refnn.core.operation import Cotangents, Operation
from refnn.core.scope import Scope
from refnn.core.watching import WATCHERS, as_gradient

# Whether `jvp` is counting on the backward pass to be linear.
TRANSPOSING = Scope("transposing", False)


class Note(NamedTuple):
    """One step of the forward pass. It keeps its arrays alive, so their ids stay theirs."""

    vjp: Callable[..., Cotangents]
    results: Sequence[Array]
    args: Sequence[Array]
    params: Params


Source = Array | Mutable


class Tape(Observer):
    """Notes the operations that depend on the arrays and variables that it watches."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[Note] = []
        self.live: set[int] = set()  # the ids of what is watched, and of all that depends on it
        self.reads: dict[Cell, list[Array]] = {}  # of each watched cell
        self._watched: list[Array] = []

    def watch(self, source: Source) -> None:
        if isinstance(source, Mutable):
            for cell in source.cells:
                self.reads.setdefault(cell, [])
        elif is_float(source.dtype):
            self._watched.append(source)
            self.live.add(id(source))

    def record(self, note: Note) -> None:
        floats = [id(x) for x in note.results if is_float(x.type.dtype)]
        if floats:
            if WATCHERS.get():
                note = note._replace(vjp=as_gradient(note.vjp))
            self.live.update(floats)
            self.notes.append(note)

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        results = self.below.apply(op, args, params)
        if op.vjp and not self.live.isdisjoint(map(id, args)):
            self.record(Note(op.vjp, results, args, params))
        return results

    def read(self, cell: Cell) -> Any:
        value = self.below.read(cell)
        if cell in self.reads:  # each read is a source of its own, whatever was written before
            (value,) = self.below.apply(alias, [value], {})
            self.watch(value)
            self.reads[cell].append(value)
        return value

    def differentiates(self, array: Array) -> bool:
        return id(array) in self.live or self.below.differentiates(array)

    def backward(
        self,
        notes: list[Note],
        outputs: Sequence[Array],
        seeds: Cotangents,
        sources: Sequence[Source],
    ) -> Cotangents:
        """Return each source's cotangent. `notes` is used up, which frees memory on the way."""
        totals: dict[int, Array] = {}
        wanted = set(map(id, sources))

        @as_gradient
        def send(keys: Iterable[int], cotangents: Iterable[Array | None]) -> None:
            for key, g in zip(keys, cotangents):
                if g is not None:
                    totals[key] = totals[key] + g if key in totals else g

        send(map(id, outputs), [g if id(y) in self.live else None for y, g in zip(outputs, seeds)])
        while notes:
            rule, results, args, params = notes.pop()
            if totals.keys().isdisjoint(made := list(map(id, results))):
                continue
            cotangents = [totals.get(i) if i in wanted else totals.pop(i, None) for i in made]
            needed = [id(x) in self.live for x in args]
            found = rule(cotangents, results, args, needed, **params)
            send(compress(map(id, args), needed), compress(found, needed))
        for key, source in {id(x): x for x in sources}.items():
            if isinstance(source, Mutable):
                reads = [x for cell in source.cells for x in self.reads.get(cell, ())]
                send(repeat(key), [totals.get(id(x)) for x in reads])
        return [totals.get(id(x)) for x in sources]


def _watched(tape: Tape, leaf: Any) -> Source:
    # Without the alias, `f(x, x)` and a closure over `x` would look like the same argument.
    source = leaf if isinstance(leaf, Mutable) else alias(as_array(leaf))
    tape.watch(source)
    return source


def pull_back(
    function: Callable[..., Sequence[Array]],
    args: Sequence[Array],
    needed: Sequence[bool],
    cotangents: Cotangents,
) -> Cotangents:
    """Run a function of flat arrays, and return the cotangents of the `needed` arguments."""
    tape = Tape()
    sources = [_watched(tape, x) if need else x for x, need in zip(args, needed, strict=True)]
    with interpreter.set(tape):
        results = function(*sources)
    return tape.backward(tape.notes, results, cotangents, sources)


def or_zeros(cotangents: Cotangents, sources: Sequence[Source]) -> list[Array]:
    """Spell out the zeros that None stands for."""
    return [_zeros(x) if g is None else g for g, x in zip(cotangents, sources, strict=True)]


def _zeros(like: Source) -> Array:
    shape, dtype, _ = (like.cells[0].value if isinstance(like, Mutable) else like).type
    return from_host(np.zeros(shape, dtype), dtype)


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


class _Forward:
    """A run of `fun(*primals)` on a tape of its own."""

    def __init__(self, fun: Function, primals: Any, has_aux: bool, allow_int: bool = True) -> None:
        leaves, self.structure = tree.flatten(primals)
        self.tape = Tape()
        self.sources = [_watched(self.tape, leaf) for leaf in leaves]
        if not allow_int:
            _check_floats(self.sources)
        with interpreter.set(self.tape):
            output, self.aux = fun(*self.structure.unflatten(self.sources)), None
            if has_aux:
                output, self.aux = _as_pair(output)
            self.output = read_variables(output)

    def backward(self, notes: list[Note], outputs: Sequence[Array], seeds: Cotangents) -> Any:
        found = or_zeros(self.tape.backward(notes, outputs, seeds, self.sources), self.sources)
        weak = [type(x) is Array and x.type.weak for x in self.sources]
        return self.structure.unflatten(
            [g if g.type.weak == w else alias(g, weak=w) for g, w in zip(found, weak)]
        )


def _as_pair(output: Any) -> Sequence[Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"With has_aux=True the function must return a pair (output, aux), not {output!r}."
        )
    return output


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangent to those of the primals.

    With `has_aux`, `fun` returns `(output, aux)` and `aux` comes back third.

    >>> y, backward = vjp(lambda a, b: a * b, 2.0, 5.0)
    >>> [float(g) for g in backward(1.0)]
    [5.0, 2.0]
    """
    run = _Forward(fun, primals, has_aux)
    outputs, structure = flatten_arrays(run.output)

    def backward(cotangent: Any) -> Any:
        seeds = match_types("The cotangent", cotangent, structure, outputs)
        return run.backward(list(run.tape.notes), outputs, seeds)

    output = structure.unflatten(outputs)
    return (output, backward, run.aux) if has_aux else (output, backward)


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
    with TRANSPOSING.set(True):
        _, forward = vjp(backward, tree.map(_zeros, output))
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
            replaced = dict(zip(chosen, values, strict=True))
            return fun(*[replaced.get(i, arg) for i, arg in enumerate(args)], **kwargs)

        run = _Forward(of_chosen, tuple([args[i] for i in chosen]), has_aux, allow_int)
        value = _check_scalar(run.output)
        grads = run.backward(run.tape.notes, [value], [from_host(1, value.dtype)])
        gradient = grads[0] if isinstance(argnums, int) else grads
        return (value, run.aux) if has_aux else value, gradient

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


def _check_floats(sources: Sequence[Any]) -> None:
    for x in sources:
        if not is_float(x.dtype):
            raise TypeError(
                f"grad needs floating-point arguments, but got {x.dtype}. Write 2.0 for 2, cast "
                "with `.astype(float)`, or choose another argument with argnums."
            )


def _check_scalar(output: Any) -> Array:
    if type(output) is not Array and (structure := tree.structure(output)) != tree.structure(0):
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
