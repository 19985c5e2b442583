"""Tiling runs a fusion on large arrays one tile at a time.

Each array then crosses the memory bus once, and what the steps hand to one another stays in cache.
Threads share out the tiles. A fusion of elementwise steps can be cut anywhere, and one that has
convolutions too can be cut between images.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from refnn.backends.cpu.compiler.builder import Builder
from refnn.backends.cpu.compiler.codegen import TileFunction, generate_for_tile
from refnn.backends.cpu.compiler.memory import SCRATCH, aligned
from refnn.backends.cpu.compiler.specialization import specialize
from refnn.backends.cpu.kernels import ELEMENTWISE
from refnn.backends.cpu.kernels.blocks import (
    BLOCK,
    LONG,
    SHARES,
    TILE,
    Results,
    cut,
    unbuffered,
)
from refnn.backends.cpu.kernels.im2col import MIN_ROWS
from refnn.backends.cpu.kernels.threads import parallel_map
from refnn.backends.fusion import Fusion, fusions
from refnn.backends.interface import Buffer, Shape
from refnn.backends.program import Program, Step

Index = tuple[int | slice, ...]
Tile = tuple[Index, Shape]

_UNCACHED = 32 * TILE  # elements of a batch. A smaller one is faster through each step in turn.
_SCRATCH_BYTES = 8 * TILE


def elementwise_fusions(program: Program) -> list[Fusion]:
    def kind(step: Step) -> Shape | None:
        return program.shapes[step.outputs[0]] if step.op in ELEMENTWISE else None

    return fusions(program, kind)


def tile(program: Program) -> Program:
    builder = Builder(program)
    for fusion in elementwise_fusions(program):
        if fusion.steps[0].op in ELEMENTWISE and builder.size(fusion.outputs[0]) > TILE:
            shape = program.shapes[fusion.outputs[0]]
            scalars = {i for i in fusion.inputs if not program.shapes[i]}
            kernel = Tiled(program, fusion, shape, list(_cut(shape)), scalars)
            builder.add("fusion", fusion.inputs, fusion.outputs, kernel)
        else:
            builder.steps += fusion.steps
    return builder.finish()


def tile_images(program: Program) -> Program:
    """Take a few images at a time through convolutions and the norms and activations between."""
    builder, shapes = Builder(program), program.shapes
    convolutions = [step for step in program.steps if step.op == "conv"]
    if all(builder.size(step.outputs[0]) < _UNCACHED for step in convolutions):
        return program
    kernels = {step.inputs[1] for step in convolutions}

    def kind(step: Step) -> Shape | None:
        images = step.inputs[:1] if step.op == "conv" else step.inputs
        fits = (step.op == "conv" or step.op in ELEMENTWISE) and kernels.isdisjoint(
            images + step.outputs
        )
        return shapes[step.outputs[0]][:-1] if fits else None

    for fusion in fusions(program, kind):
        # The gain is in the convolutions whose results are never stored whole.
        inner = {step.outputs[0] for step in fusion.steps if step.op == "conv"} - {*fusion.outputs}
        largest, shape = max(map(builder.size, inner), default=0), shapes[fusion.outputs[0]]
        if largest < _UNCACHED or len(runs := _runs_of_images(shape, largest)) < SHARES:
            builder.steps += fusion.steps
            continue
        shared = {i for i in fusion.inputs if len(shapes[i]) < len(shape) or shapes[i][0] == 1}
        kernel = Tiled(program, fusion, shape[:1], runs, shared | kernels)
        builder.add("fusion", fusion.inputs, fusion.outputs, kernel)
    return builder.finish()


def _runs_of_images(shape: Shape, size: int) -> list[Tile]:
    fitting, paying = shape[0] * 2 * TILE // size, -(-MIN_ROWS // math.prod(shape[1:-1]))
    return [((run,), (run.stop - run.start,)) for run in cut(shape[0], max(fitting, paying))]


def _cut(shape: Shape) -> Iterator[Tile]:
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= TILE)
    row = shape[axis + 1 :]
    runs = cut(shape[axis], TILE // math.prod(row))
    for outer, run in itertools.product(np.ndindex(shape[:axis]), runs):
        yield (*outer, run), (run.stop - run.start, *row)


class Tiled:
    """The kernel of a fusion: the fusion itself, compiled for the shape of one tile.

    The tiles cover `axes`, the sizes of each array's first axes. Every tile gets all of `whole`.
    """

    def __init__(
        self, program: Program, fusion: Fusion, axes: Shape, tiles: list[Tile], whole: set[int]
    ) -> None:
        convolves = any(step.op == "conv" for step in fusion.steps)

        @functools.cache  # all tiles have one shape, but for those at an edge
        def compiled(part: Shape) -> TileFunction:
            def shape(i: int) -> Shape:
                return program.shapes[i] if i in whole else part + program.shapes[i][len(axes) :]

            inner = _extracted(program, fusion, shape)
            return generate_for_tile(specialize(tile(inner) if convolves else inner))

        self._tiles = [(index, compiled(part)) for index, part in tiles]
        values = *fusion.inputs, *fusion.outputs
        self._is_cut = [i not in whole for i in values]
        self._stretches = [
            _same if i in whole else _stretching(program.shapes[i], axes) for i in values
        ]
        # The results may go where an argument was, if it isn't read once they begin to be written.
        outputs = set(fusion.outputs)
        first = next(n for n, step in enumerate(fusion.steps) if outputs & {*step.outputs})
        late = fusion.steps[first + isinstance(fusion.steps[first].kernel, np.ufunc) :]
        free = set(fusion.inputs).difference(*[step.inputs for step in late])
        self.overwrites = () if convolves else free  # whose steps `tile` has put in another order

    @unbuffered
    def __call__(self, *inputs: Buffer, out: Buffer | Results) -> Buffer | Results:
        given = *inputs, *(out if type(out) is tuple else [out])
        arrays = list(zip(map(operator.call, self._stretches, given), self._is_cut))

        def run(tile: tuple[Index, TileFunction]) -> None:
            index, (function, sizes, slots) = tile
            kept = SCRATCH.take()
            kept += [aligned(_SCRATCH_BYTES) for _ in sizes[len(kept) :]]
            memory = [
                k if size <= _SCRATCH_BYTES else aligned(size) for k, size in zip(kept, sizes)
            ]
            views = [np.ndarray(shape, dtype, memory[block]) for block, shape, dtype in slots]
            function(*[x[index] if is_cut else x for x, is_cut in arrays], *views)
            SCRATCH.give_back(kept)

        parallel_map(run, self._tiles)
        return out


def _same(x: Buffer) -> Buffer:
    return x


def _stretching(given: Shape, shape: Shape) -> Callable[[Buffer], Buffer]:
    """Return a function that broadcasts an array, unless its first axes have this shape."""
    if given[: len(shape)] == shape:
        return _same
    # NumPy is slow to broadcast a short row, such as a bias, so that is spelled out further.
    rank = len(list(itertools.dropwhile(lambda size: size == 1, given)))
    rows = [shape[i:] for i in range(1, len(shape) - rank + 1) if math.prod(shape[i:]) <= BLOCK]
    if not rows:
        return lambda x: np.broadcast_to(x, shape)
    row = next((row for row in reversed(rows) if math.prod(row) >= LONG), rows[0])

    def stretch(x: Buffer) -> Buffer:
        memory = np.empty(row, x.dtype)
        memory[...] = x
        return np.ndarray(
            shape, x.dtype, memory, 0, (0,) * (len(shape) - len(row)) + memory.strides
        )

    return stretch


def _extracted(program: Program, fusion: Fusion, shape: Callable[[int], Shape]) -> Program:
    """Make a program of the fusion alone, with other shapes."""
    values = [*fusion.inputs, *(i for step in fusion.steps for i in step.outputs)]
    number = {value: i for i, value in enumerate(values)}

    def renumbered(old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(number[i] for i in old)

    return Program(
        inputs=renumbered(fusion.inputs),
        constants={},
        steps=[
            step._replace(inputs=renumbered(step.inputs), outputs=renumbered(step.outputs))
            for step in fusion.steps
        ],
        outputs=renumbered(fusion.outputs),
        types=[program.types[i].with_shape(shape(i)) for i in values],
    )
