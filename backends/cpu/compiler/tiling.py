"""Tiling runs a fusion of elementwise steps on large arrays one tile at a time.

Each array then crosses the memory bus once, and what the steps hand to one another stays in cache.
"""

import math
from collections.abc import Iterator

import numpy as np

from refnn.backends.cpu.compiler.builder import Builder
from refnn.backends.cpu.compiler.codegen import TileFunction, generate_for_tile
from refnn.backends.cpu.compiler.memory import SCRATCH, aligned
from refnn.backends.cpu.compiler.specialization import specialize
from refnn.backends.cpu.kernels import ELEMENTWISE
from refnn.backends.cpu.kernels.blocks import BLOCK, Results
from refnn.backends.fusion import Fusion, fusions
from refnn.backends.interface import Buffer, Shape
from refnn.backends.program import Program, Step

Index = tuple[int | slice, ...]


def elementwise_fusions(program: Program) -> list[Fusion]:
    def kind(step: Step) -> Shape | None:
        return program.shapes[step.outputs[0]] if step.op in ELEMENTWISE else None

    return fusions(program, kind)


def tile(program: Program) -> Program:
    builder = Builder(program)
    for fusion in elementwise_fusions(program):
        if len(fusion.steps) > 1 and builder.size(fusion.outputs[0]) > BLOCK:
            builder.add("fusion", fusion.inputs, fusion.outputs, Tiled(program, fusion))
        else:
            builder.steps += fusion.steps
    return builder.finish()


class Tiled:
    """The kernel of a fusion: the fusion itself, compiled for the shape of one tile."""

    def __init__(self, program: Program, fusion: Fusion) -> None:
        self._shape = program.shapes[fusion.outputs[0]]
        tiles: dict[Shape, list[Index]] = {}  # all have one shape, but for those at an edge
        for index, shape in _cut(self._shape):
            tiles.setdefault(shape, []).append(index)
        self._runs = [(*_compile(program, fusion, shape), tiles[shape]) for shape in tiles]
        self._blocks = max(len(scratch) for _, scratch, _ in self._runs)
        # The results may go where an argument was, if it isn't read once they begin to be written.
        outputs = set(fusion.outputs)
        first = next(n for n, step in enumerate(fusion.steps) if outputs & {*step.outputs})
        late = fusion.steps[first + isinstance(fusion.steps[first].kernel, np.ufunc) :]
        self.overwrites = set(fusion.inputs).difference(*[step.inputs for step in late])

    def __call__(self, *inputs: Buffer, out: Buffer | Results) -> Buffer | Results:
        shape = self._shape
        arrays = [x if x.shape in (shape, ()) else np.broadcast_to(x, shape) for x in inputs]
        arrays += out if type(out) is tuple else [out]
        memory = SCRATCH.take()
        memory += [aligned(8 * BLOCK) for _ in range(len(memory), self._blocks)]
        for run, scratch, indices in self._runs:
            views = [np.ndarray(shape, dtype, memory[block]) for block, shape, dtype in scratch]
            for index in indices:
                run(*[x[index] if x.ndim else x for x in arrays], *views)
        SCRATCH.give_back(memory)
        return out


def _cut(shape: Shape) -> Iterator[tuple[Index, Shape]]:
    """Yield the index and the shape of each tile."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= BLOCK)
    length, row = shape[axis], shape[axis + 1 :]
    rows = BLOCK // math.prod(row)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, length, rows):
            yield (*outer, slice(start, start + rows)), (min(rows, length - start), *row)


def _compile(program: Program, fusion: Fusion, tile: Shape) -> TileFunction:
    values = [*fusion.inputs, *(i for step in fusion.steps for i in step.outputs)]
    number = {value: i for i, value in enumerate(values)}

    def renumbered(old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(number[i] for i in old)

    inner = Program(
        inputs=renumbered(fusion.inputs),
        constants={},
        steps=[
            step._replace(inputs=renumbered(step.inputs), outputs=renumbered(step.outputs))
            for step in fusion.steps
        ],
        outputs=renumbered(fusion.outputs),
        types=[program.types[i].with_shape(program.shapes[i] and tile) for i in values],
    )
    return generate_for_tile(specialize(inner))
