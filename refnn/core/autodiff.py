"""Reverse-mode differentiation is an interpreter that remembers.

A tape passes each operation on, and keeps an entry for those that touch a value it is watching.
Walking the entries backward with each operation's `vjp` rule gives the gradient. The walk calls
operations like any other code, so a tape further out can watch it and differentiate again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from refnn.core.array import Array, Mutable, from_host
from refnn.core.cell import Cell
from refnn.core.dtypes import FLOAT32, ArrayType, is_float
from refnn.core.identities import alias
from refnn.core.interpreter import Observer, Params, current
from refnn.core.operation import Derivative, Derivatives, Flags, Operation
from refnn.core.threads import refuse_stray
from refnn.core.typing import PyTree

Source: TypeAlias = Array | Mutable
# One step of the forward pass: its `vjp`, results, args, which of those are `needed`, and params.
# It keeps its arrays alive, so their ids stay theirs.
Entry: TypeAlias = tuple[Derivative, Sequence[Array], Sequence[Array], Flags, Params]


class Tape(Observer):
    """Records the operations that depend on the arrays and variables that it watches.

    >>> tape, x = Tape(), from_host(3.0)
    >>> tape.watch(x)
    >>> with tape.differentiating():
    ...     y = x * x
    >>> tape.backward(tape.entries, [y], [from_host(1.0)], [x])
    [Array(6., dtype=float32)]
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.live: set[int] = set()  # the ids of what is watched, and of all that depends on it
        self.reads: dict[Cell, list[Array]] = {}  # of each watched cell
        self._watched: list[Array] = []

    def watch(self, source: Source) -> None:
        if isinstance(source, Mutable):
            self.shared = True
            for cell in source.cells:
                self.reads.setdefault(cell, [])
        elif is_float(source.type.dtype):
            self._watched.append(source)
            self.live.add(id(source))

    def follows(self, array: Array) -> bool:
        return id(array) in self.live or id(array) in self.strays

    def follows_cell(self, cell: Cell) -> bool:
        return cell in self.reads

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        needed = []
        for x in args:
            needed.append(id(x) in self.live or id(x) in self.strays)
        if True not in needed or not op.differentiable:
            return self.below.apply(op, args, params)
        results, vjp = op.record(self.below, args, needed, params)
        self.append((self.below.defer(vjp), results, args, needed, params))
        return results

    def append(self, entry: Entry) -> None:
        _, results, _, _, _ = entry
        matters = False  # if no result is a float, no cotangent can reach it
        for y in results:
            if is_float(y.type.dtype):
                self.live.add(id(y))
                matters = True
        if matters:
            self.entries.append(entry)

    def read(self, cell: Cell) -> PyTree:
        value = self.below.read(cell)
        if (reads := self.reads.get(cell)) is not None:
            # Each read is a source of its own, whatever was written before.
            (value,) = self.below.apply(alias, [value], {})
            self.watch(value)
            reads.append(value)
        return value

    def backward(
        self,
        entries: list[Entry],
        outputs: Sequence[Array],
        seeds: Derivatives,
        sources: Sequence[Source],
    ) -> Derivatives:
        """Return each source's cotangent, given the outputs' (`seeds`). `entries` is used up.

        From the last to the first, an entry receives the totals of its results, and sends what
        its rule makes of them to its arguments. Each is dropped when done, which frees memory.
        """
        totals: dict[int, Array] = {}  # by the id of a value: the sum of the cotangents sent to it
        variables = {id(x): x for x in sources if isinstance(x, Mutable)}.values()
        wanted, add = set(map(id, sources)), current().defer(accumulate)

        def send(x: Source, g: Array | None) -> None:
            if g is not None:
                if self.strays and isinstance(x, Array):
                    refuse_stray(self, x, [c for v in variables for c in v.cells])
                totals[id(x)] = add(totals[id(x)], g) if id(x) in totals else g

        def receive(x: Source) -> Array | None:
            g = totals.get(key) if (key := id(x)) in wanted else totals.pop(key, None)
            if g is None or (type(g) is type(x) is Array and g.type.dtype is x.type.dtype):
                return g
            return g.astype(_type(x).dtype)

        for y, g in zip(outputs, seeds):
            send(y, g if Tape.follows(self, y) else None)
        while entries:
            vjp, results, args, needed, params = entries.pop()
            cotangents, reached = [], False
            for y in results:
                reached |= id(y) in totals
                cotangents.append(receive(y))
            if reached:
                found = vjp(cotangents, results, args, needed, **params)
                for x, g, need in zip(args, found, needed):
                    if need:
                        send(x, g)
        for variable in variables:  # its gradient is the sum over its reads
            for cell in variable.cells:
                for x in self.reads.get(cell, ()):
                    send(variable, receive(x))
        return list(map(receive, sources))


def accumulate(total: Array, g: Array) -> Array:
    """Add a cotangent. In 16 bits a sum would stall, so it is kept in float32 until it is used.

    A rule may return anything that has `+` and `astype`, as those of indexing do to spare zeros.
    """
    narrow = type(total) is Array and total.type.dtype.itemsize <= 2
    return (total.astype(FLOAT32) if narrow else total) + g


def pull_back(
    function: Callable[..., Sequence[Array]],
    args: Sequence[Array],
    needed: Flags,
    cotangents: Derivatives,
) -> Derivatives:
    """Run a function of flat arrays, and return the cotangents of the `needed` arguments."""
    tape = Tape()
    sources = [watched(tape, x) if need else x for x, need in zip(args, needed, strict=True)]
    with tape.differentiating():
        results = function(*sources)
    return tape.backward(tape.entries, results, cotangents, sources)


def watched(tape: Tape, x: Array) -> Array:
    """Watch an alias of `x`, so that it is told from other uses of `x`, as in `f(x, x)`."""
    tape.watch(x := alias(x))
    return x


def or_zeros(derivatives: Derivatives, sources: Sequence[Source]) -> list[Array]:
    """Spell out the zeros that None stands for."""
    return [
        from_host(np.zeros(_type(x).shape, bool), _type(x).dtype) if g is None else g
        for g, x in zip(derivatives, sources, strict=True)
    ]


def _type(x: Source) -> ArrayType:
    array: Array = x.cells[0].value if isinstance(x, Mutable) else x
    return array.type
