"""Runs a chain of elementwise steps on large arrays block by block.

Each array then crosses the memory bus once, and what the steps hand to one another stays in cache.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from refnn.backends.cpu.assembly import assemble
from refnn.backends.cpu.blocks import BLOCK
from refnn.backends.cpu.drafts import Draft
from refnn.backends.cpu.kernels import ELEMENTWISE
from refnn.backends.cpu.shortcuts import take_shortcuts
from refnn.backends.fusion import Chain, chains
from refnn.backends.interface import Buffer, Executable, Shape
from refnn.backends.program import Program, Step


def elementwise_chains(program: Program) -> list[Chain]:
    def kind(step: Step) -> Shape | None:
        return program.shapes[step.outputs[0]] if step.op in ELEMENTWISE else None

    return chains(program, kind)


def run_in_blocks(program: Program) -> Program:
    draft = Draft(program)
    for chain in elementwise_chains(program):
        if len(chain.steps) > 1 and draft.size(chain.outputs[0]) > BLOCK:
            draft.add("chain", chain.inputs, chain.outputs, Blocked(program, chain))
        else:
            draft.steps += chain.steps
    return draft.finish()


class Blocked:
    """The kernel of a chain: the chain itself, compiled for the shape of one block."""

    def __init__(self, program: Program, chain: Chain) -> None:
        self._shape = program.shapes[chain.outputs[0]]
        blocks = list(_cut(self._shape))
        runs = {shape: _compile(program, chain, shape) for shape in {shape for _, shape in blocks}}
        self._blocks = [(index, runs[shape]) for index, shape in blocks]
        # The results may go where an argument was, if it isn't read once they begin to be written.
        writes = [not set(step.outputs).isdisjoint(chain.outputs) for step in chain.steps]
        first = writes.index(True)
        late = chain.steps[first + isinstance(chain.steps[first].kernel, np.ufunc) :]
        self.overwrites = set(chain.inputs).difference(*[step.inputs for step in late])

    def __call__(self, *inputs: Buffer, out: Any) -> Any:
        shape = self._shape
        arrays = [x if x.shape in (shape, ()) else np.broadcast_to(x, shape) for x in inputs]
        arrays += out if type(out) is tuple else [out]
        for index, run in self._blocks:
            run(*[x[index] if x.ndim else x for x in arrays])
        return out


def _cut(shape: Shape) -> Iterator[tuple[tuple[int | slice, ...], Shape]]:
    """Yield the index and the shape of each block."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= BLOCK)
    length, row = shape[axis], shape[axis + 1 :]
    rows = BLOCK // math.prod(row)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, length, rows):
            yield (*outer, slice(start, start + rows)), (min(rows, length - start), *row)


def _compile(program: Program, chain: Chain, block: Shape) -> Executable:
    """Return a function of blocks of the chain's inputs, and of the blocks to write to."""
    values = [*chain.inputs, *(i for step in chain.steps for i in step.outputs)]
    number = {value: i for i, value in enumerate(values)}

    def renumbered(old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(number[i] for i in old)

    inner = Program(
        inputs=renumbered(chain.inputs),
        constants={},
        steps=[
            step._replace(inputs=renumbered(step.inputs), outputs=renumbered(step.outputs))
            for step in chain.steps
        ],
        outputs=renumbered(chain.outputs),
        types=[program.types[i].with_shape(program.shapes[i] and block) for i in values],
    )
    return assemble(take_shortcuts(inner), for_chain=True)
