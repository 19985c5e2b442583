"""Finds the chains in a listing: runs of elementwise steps that a backend can do in one pass."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from refnn.backends.interface import Listing, Step


class Chain(NamedTuple):
    """Steps that feed one another, with the values that enter and leave them."""

    steps: list[Step]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def chains(listing: Listing, kind: Callable[[Step], Hashable | None]) -> list[Chain]:
    """Cut the listing into chains, in an order in which they can run.

    A step joins the chains that feed it if it is of their `kind`: usually, the shape of its result.
    A step whose kind is None stands alone.
    """
    kinds = list(map(kind, listing.steps))
    groups: dict[int, list[int]] = {}  # of steps, under the place of their last one
    growing: dict[int, int] = {}  # a value, and its group while nothing outside has read from that
    for n, step in enumerate(listing.steps):
        group = [n]
        for feeder in {growing[i] for i in step.inputs if i in growing}:
            for i in (i for m in groups[feeder] for i in listing.steps[m].outputs):
                del growing[i]
            if kinds[feeder] == kinds[n]:
                group += groups.pop(feeder)
        groups[n] = sorted(group)
        if kinds[n] is not None:
            growing.update({i: n for m in group for i in listing.steps[m].outputs})

    readers = Counter([*listing.outputs, *(i for step in listing.steps for i in step.inputs)])
    return [_chain([listing.steps[n] for n in group], readers) for group in groups.values()]


def _chain(steps: list[Step], readers: Counter[int]) -> Chain:
    read = Counter(i for step in steps for i in step.inputs)
    made = dict.fromkeys(i for step in steps for i in step.outputs)
    return Chain(
        steps,
        inputs=tuple(i for i in read if i not in made),
        outputs=tuple(i for i in made if readers[i] > read[i]),
    )
