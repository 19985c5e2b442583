"""Buffer planning gives each value that stays inside a program a block, which it may share."""

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from refnn.backends.cpu.kernels import ALLOCATING, WRITING
from refnn.backends.dtypes import DType, Shape
from refnn.backends.program import Program, Step

SLACK = 1.25  # any more, and small values that live long would tie up the large blocks

Slot = tuple[int, Shape, DType]  # a block, seen as an array


class BufferPlan(NamedTuple):
    sizes: list[int]  # of each block, in bytes
    slots: dict[int, Slot]  # of the written values that stay inside
    escaping: list[int]  # the other written values, which a result may be a view of


def size_of(program: Program, value: int) -> int:
    return math.prod(program.shapes[value]) * program.dtypes[value].itemsize


def plan_buffers(program: Program) -> BufferPlan:
    steps, end = program.steps, len(program.steps)
    views = [step for step in steps if step.op not in WRITING and step.op not in ALLOCATING]
    last_use = {i: n for n, step in enumerate(steps) for i in (*step.inputs, *step.outputs)}
    last_use |= dict.fromkeys(program.outputs, end)
    last_viewed: dict[int, int] = {}  # a value lives for as long as any view of it does
    for step in reversed(views):
        last = max(last_use[i] for i in step.outputs)
        for i in step.inputs:
            last_viewed[i] = max(last, last_viewed.get(i, 0))
            last_use[i] = max(last, last_use[i])
    dying: list[list[int]] = [[] for _ in range(end + 1)]
    for i in (i for step in steps if step.op in WRITING for i in step.outputs):
        dying[last_use[i]].append(i)

    blocks, slots = _Blocks(), dict[int, Slot]()
    for n, (step, dead) in enumerate(zip(steps, dying)):
        early = {i for i in dead if last_viewed.get(i) != n and _may_overwrite(program, step, i)}
        blocks.release(slots[i][0] for i in early)
        for i in step.outputs:
            if step.op in WRITING and last_use[i] < end:
                slots[i] = blocks.take(size_of(program, i)), program.shapes[i], program.dtypes[i]
        blocks.release(slots[i][0] for i in dead if i not in early)
    return BufferPlan(blocks.sizes, slots, dying[end])


def _may_overwrite(program: Program, step: Step, value: int) -> bool:
    """A ufunc may write over an argument, element for element. Most kernels need theirs longer."""
    ufunc = isinstance(step.kernel, np.ufunc)
    return value in (step.inputs if ufunc else getattr(step.kernel, "overwrites", ())) and all(
        program.types[i][:2] == program.types[value][:2] for i in step.outputs
    )


class _Blocks:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._free: dict[int, list[int]] = {}  # by size
        self._free_sizes: list[int] = []  # in order

    def take(self, size: int) -> int:
        """Return the tightest fit, and of those the block freed last, which is still in cache."""
        place = bisect.bisect_left(self._free_sizes, size)
        if place == len(self._free_sizes) or self._free_sizes[place] > SLACK * size:
            self.sizes.append(size)
            return len(self.sizes) - 1
        size = self._free_sizes[place]
        block = self._free[size].pop()
        if not self._free[size]:
            del self._free[size], self._free_sizes[place]
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if (size := self.sizes[block]) not in self._free:
                bisect.insort(self._free_sizes, size)
            self._free.setdefault(size, []).append(block)
