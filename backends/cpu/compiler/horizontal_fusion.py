"""Horizontal fusion runs alike fusions on small arrays as one, on the arrays laid end to end.

On a few hundred elements a NumPy call costs the same as on none. An optimizer makes a dozen such
calls for each bias of a model, and after this pass a dozen for all of them.
"""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from refnn.backends.cpu.compiler.builder import Builder
from refnn.backends.cpu.compiler.tiling import elementwise_fusions
from refnn.backends.cpu.kernels import ELEMENTWISE
from refnn.backends.cpu.kernels.blocks import BLOCK, Results
from refnn.backends.fusion import Fusion
from refnn.backends.interface import Buffer, Shape
from refnn.backends.keys import exact
from refnn.backends.program import Program

SMALL = 4096  # elements. Above it, laying the arrays end to end costs more than the calls.
_CALLS = {"adam_update": 16, "gelu": 8, "gelu_grad": 12, "sigmoid": 8}  # any other makes about one


def fuse_horizontally(program: Program) -> Program:
    builder = Builder(program)
    numbers: dict[Hashable, int] = {}  # of each form, which is long and so slow to hash
    waiting: dict[Hashable, list[Fusion]] = {}
    sizes: Counter[Hashable] = Counter()  # of each waiting group, in elements
    promised: dict[int, Hashable] = {}  # a value, and the waiting group that will make it

    def flush(form: Hashable) -> None:
        group = waiting.pop(form)
        del sizes[form]
        for i in (i for fusion in group for i in fusion.outputs):
            del promised[i]
        if len(group) > 1:
            _join(builder, group)
        else:
            builder.steps += group[0].steps

    for fusion in elementwise_fusions(program):
        for i in fusion.inputs:
            if i in promised:
                flush(promised[i])
        if (form := _form(builder, fusion)) is None:
            builder.steps += fusion.steps
            continue
        form = numbers.setdefault(form, len(numbers))
        waiting.setdefault(form, []).append(fusion)
        promised |= dict.fromkeys(fusion.outputs, form)
        sizes[form] += builder.size(fusion.outputs[0])
        if sizes[form] > BLOCK - SMALL:
            flush(form)
    for form in list(waiting):
        flush(form)
    return builder.finish()


def _form(builder: Builder, fusion: Fusion) -> Hashable | None:
    """Return what is the same for fusions that can run as one, or None if this one shouldn't."""
    if fusion.steps[0].op not in ELEMENTWISE:
        return None
    shape = builder.shapes[fusion.outputs[0]]
    arrays = [i for i in fusion.inputs if builder.shapes[i]]
    calls = sum(_CALLS.get(step.op, 1) for step in fusion.steps)
    if (
        {builder.shapes[i] for i in arrays} != {shape}
        or builder.size(arrays[0]) > SMALL
        or calls <= len(arrays) + len(fusion.outputs)
    ):
        return None
    # An array is known by its place in the fusion. A scalar must be the very same one.
    made = [i for step in fusion.steps for i in step.outputs]
    role = {i: (place, builder.dtypes[i]) for place, i in enumerate(arrays + made)}
    steps = [
        (step.op, exact(step.params), *[role.get(i, i) for i in step.inputs])
        for step in fusion.steps
    ]
    return *steps, tuple(role[i] for i in fusion.outputs)


def _join(builder: Builder, group: list[Fusion]) -> None:
    model = group[0]
    cuts, total = [], 0
    for fusion in group:
        size = builder.size(fusion.outputs[0])
        cuts.append((slice(total, total + size), builder.shapes[fusion.outputs[0]]))
        total += size

    joined: dict[int, int] = {}

    def join(values: tuple[int, ...]) -> tuple[int, ...]:
        for i in values:
            if i not in joined:
                joined[i] = builder.value((total,), builder.dtypes[i]) if builder.shapes[i] else i
        return tuple(joined[i] for i in values)

    for parts in zip(*[fusion.inputs for fusion in group]):
        if builder.shapes[parts[0]]:
            builder.add("join", parts, join(parts[:1]), _end_to_end)
    for step in model.steps:
        builder.steps.append(step._replace(inputs=join(step.inputs), outputs=join(step.outputs)))
    for parts in zip(*[fusion.outputs for fusion in group]):
        builder.add("split", join(parts[:1]), parts, _split, cuts=cuts)


def _end_to_end(*parts: Buffer) -> Buffer:
    try:  # twice as fast, for contiguous arrays of NumPy's own dtypes
        return np.frombuffer(b"".join(parts), parts[0].dtype)
    except TypeError:
        return np.concatenate(parts, axis=None)


def _split(x: Buffer, *, cuts: list[tuple[slice, Shape]]) -> Results:
    return tuple([x[cut] if len(shape) == 1 else x[cut].reshape(shape) for cut, shape in cuts])
