"""Rules work on flat lists of values, with a flag for each: needed, mapped, or not None."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from refnn.core.array import Array
from refnn.core.operation import Derivatives, Flags
from refnn.ops.elementwise import zeros

T = TypeVar("T")


def cut(values: Sequence[T], *counts: int) -> list[list[T]]:
    """Cut off runs of these lengths, and then the rest."""
    bounds = [0, *itertools.accumulate(counts), len(values)]
    return [list(values[start:stop]) for start, stop in itertools.pairwise(bounds)]


def settle(flags: Flags, step: Callable[[Flags], Iterable[bool]]) -> list[bool]:
    """Raise flags on a loop's carry until one more step would raise no other."""
    while True:
        raised = [a or b for a, b in zip(flags, step(flags), strict=False)]
        if raised == list(flags):
            return raised
        flags = raised


def only(values: Derivatives, flags: Flags) -> list[Array | None]:
    """Put None in place of the values that aren't flagged."""
    return [x if flag else None for x, flag in zip(values, flags, strict=True)]


def compact(values: Derivatives) -> list[Array]:
    """Leave out each None."""
    return [x for x in values if x is not None]


def spread(values: Sequence[Array], flags: Flags) -> list[Array | None]:
    """Undo `compact`, given where the values stood."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]


def filled(derivatives: Derivatives, like: Sequence[Array], wanted: Flags) -> list[Array | None]:
    """Spell out the zeros that are `wanted`, so that a carry or two branches have one structure."""
    triples = zip(derivatives, like, wanted, strict=True)
    return [zeros(x.type) if want and d is None else d for d, x, want in triples]
