"""Fusion groups elementwise steps that feed one another, for a backend to run in one pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from refnn.backends.program import Program, Step


class Fusion(NamedTuple):
    """Steps that feed one another, with the values that enter and leave them."""

    steps: list[Step]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def fusions(program: Program, kind: Callable[[Step], Hashable | None]) -> list[Fusion]:
    """Partition the program into fusions, in an order in which they can run.

    A step joins the fusions that feed it if it is of their `kind`: usually, its result's shape.
    A step whose kind is None stands alone.
    """
    kinds = list(map(kind, program.steps))
    maker = {i: n for n, step in enumerate(program.steps) for i in step.outputs}
    joined = list(range(len(kinds)))  # for each step, a later one of its fusion, or else itself
    closed: set[int] = set()  # the ends of the fusions that something outside has read from

    def end(n: int) -> int:
        while joined[n] != n:
            joined[n] = joined[joined[n]]  # halves the way, for the next search
            n = joined[n]
        return n

    for n, step in enumerate(program.steps):
        for feeder in {end(maker[i]) for i in step.inputs if i in maker} - closed:
            if kinds[n] is not None and kinds[feeder] == kinds[n]:
                joined[feeder] = n
            else:
                closed.add(feeder)

    groups: dict[int, list[Step]] = defaultdict(list)
    for n, step in enumerate(program.steps):
        groups[end(n)].append(step)
    readers = Counter([*program.outputs, *(i for step in program.steps for i in step.inputs)])
    return [_fusion(groups[n], readers) for n in sorted(groups)]


def _fusion(steps: list[Step], readers: Counter[int]) -> Fusion:
    read = Counter(i for step in steps for i in step.inputs)
    made = dict.fromkeys(i for step in steps for i in step.outputs)
    return Fusion(
        steps,
        inputs=tuple(i for i in read if i not in made),
        outputs=tuple(i for i in made if readers[i] > read[i]),
    )
