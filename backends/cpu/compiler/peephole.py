"""Peephole passes, each of which replaces a few neighbouring steps by cheaper ones."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable

from refnn.backends.cpu.compiler.builder import Builder, readers_of
from refnn.backends.cpu.kernels.blocks import TILE
from refnn.backends.cpu.kernels.convolution import Padding, conv_grads
from refnn.backends.cpu.kernels.norms import center
from refnn.backends.cpu.kernels.widening import is_plain
from refnn.backends.dtypes import Shape
from refnn.backends.program import Buffer, Program, Step
from refnn.backends.reference.numerics import as_slices
from refnn.backends.reference.windows import Slices

Outputs = tuple[int, ...]
Ranges = tuple[range, ...]

# By position. Each has the dtype of the cotangent, which is all that the kernel asks of it.
_UNREAD = {
    "relu_grad": (1,),
    "exact_gelu_grad": (1, 2),
    "shrink_rows_grad": (1, 2),
    "batch_norm_grad": (4,),
}


def fold_padding(program: Program) -> Program:
    """Let a convolution pad its own input, and its gradient leave the padding's out."""
    makers, readers = {step.outputs: step for step in program.steps}, readers_of(program)
    steps = []
    for step in program.steps:
        maker = makers.get(step.inputs[:1])
        if maker and maker.op == "unslice" and step.op in ("conv", "conv_weight_grad"):
            if padding := _padding(**maker.params):
                inputs = *maker.inputs, step.inputs[1]
                step = step._replace(inputs=inputs, params={**step.params, "padding": padding})
        elif maker and maker.op == "conv_input_grad" and step.op == "slice":
            padding = _padding(maker.params["shape"], **step.params)
            if padding and len(readers[maker.outputs[0]]) == 1:
                params = {**maker.params, "padding": padding}
                step = maker._replace(outputs=step.outputs, params=params)
        steps.append(step)
    return program.replace(steps=steps).pruned()


def _padding(shape: Shape, ranges: Ranges) -> Padding | None:
    """Say how much lies around the ranges, if they are plain and only leave out spatial borders."""
    around = [(r.start, size - r.stop) for size, r in zip(shape, ranges, strict=True)]
    plain = all(r and r.step == 1 for r in ranges) and around[0] == around[-1] == (0, 0)
    return tuple(around[1:-1]) if plain else None


def pair_conv_grads(program: Program) -> Program:
    """Take both of a convolution's gradients from one copy of the cotangent's patches."""
    made = {i: n for n, step in enumerate(program.steps) for i in step.outputs}
    replaced: dict[Outputs, list[Step]] = {}

    def form(step: Step, g: int, *shaped: int) -> Hashable:
        options = {name: value for name, value in step.params.items() if name != "shape"}
        return g, frozenset(options.items()), *[program.types[i][:2] for i in shaped]

    weight_grads: dict[Hashable, deque[Step]] = defaultdict(deque)
    for step in program.steps:
        if step.op == "conv_weight_grad":
            x, g = step.inputs
            weight_grads[form(step, g, x, *step.outputs)].append(step)
    for step in program.steps:
        if step.op == "conv_input_grad" and _has_few_patches(program, step):
            (g, w), (dx,) = step.inputs, step.outputs
            if not (others := weight_grads[form(step, g, dx, w)]):
                continue
            (x, _), (dw,) = others[0].inputs, others.popleft().outputs
            first, second = sorted([dx, dw], key=made.__getitem__)
            if max(made.get(x, -1), made.get(w, -1)) < made[first]:
                both = Step("conv_grads", conv_grads, step.params, (g, w, x), (dx, dw))
                replaced |= {(first,): [both], (second,): []}
    return _replacing(program, replaced)


def _has_few_patches(program: Program, input_grad: Step) -> bool:
    """Say whether the cotangent needs patches, and no more of them than the input."""
    *window, inputs, outputs = program.shapes[input_grad.inputs[1]]
    params = input_grad.params
    dense = math.prod(window) > 1 == math.prod(params["strides"])
    plain = is_plain(*[program.dtypes[i] for i in input_grad.inputs])
    return plain and dense and outputs <= inputs * params["groups"]


def _replacing(program: Program, replaced: dict[Outputs, list[Step]]) -> Program:
    steps = [new for step in program.steps for new in replaced.get(step.outputs, [step])]
    return program.replace(steps=steps).pruned()


def merge_unslices(program: Program) -> Program:
    """Write the parts of a sum of disjoint `unslice`s in their places: `split`'s gradient."""
    results, readers, steps = set(program.outputs), readers_of(program), []
    size = Builder(program).size
    parts: dict[int, list[tuple[int, Ranges]]] = {}
    for step in program.steps:
        y = step.outputs[0]
        if step.op == "unslice":
            parts[y] = [(step.inputs[0], step.params["ranges"])]
        elif step.op == "add" and all(
            i in parts and program.shapes[i] == program.shapes[y] for i in step.inputs
        ):
            left, right = (parts[i] for i in step.inputs)
            private = all(len(readers[i]) == 1 and i not in results for i in step.inputs)
            pairs = itertools.product(left, right)
            if (
                private
                and len(left + right) <= 16
                and all(_apart(a, b) for (_, a), (_, b) in pairs)
            ):
                parts[y] = left + right
                inputs, ranges = zip(*parts[y])
                full = sum(map(size, inputs)) == size(y)
                params = {"places": [*map(as_slices, ranges)], "full": full}
                step = Step("copy", _place, params, inputs, step.outputs)
        steps.append(step)
    return program.replace(steps=steps).pruned()


def _apart(first: Ranges, second: Ranges) -> bool:
    return any(
        a.step > 0 < b.step and (a.stop <= b.start or b.stop <= a.start)
        for a, b in zip(first, second, strict=True)
    )


def _place(*parts: Buffer, places: list[Slices], full: bool, out: Buffer) -> Buffer:
    if not full:
        out[...] = 0
    for part, place in zip(parts, places):
        out[place] = part
    out += out.dtype.type(0)  # as in the sum, -0.0 becomes 0.0
    return out


def split_norms(program: Program) -> Program:
    """Make elementwise steps of the end of a large batch norm, to be tiled with what follows it."""
    results, readers, builder = set(program.outputs), readers_of(program), Builder(program)
    absorbed: set[Outputs] = set()
    for step in program.steps:
        y, *moments = step.outputs
        if (
            step.op == "batch_norm"
            and is_plain(*[program.dtypes[i] for i in step.inputs])
            and builder.size(y) > TILE
            and y not in results
            and [reader.op for reader in readers[y]] == ["reshape"]
            and program.shapes[(image := readers[y][0].outputs[0])][-1] == program.shapes[y][1]
        ):
            x, scale, offset = step.inputs
            centered, scaled, gain = builder.like(image), builder.like(image), builder.like(scale)
            builder.add("center", (x, scale), (centered, gain, *moments), center, **step.params)
            builder.add("multiply", (centered, gain), (scaled,))
            builder.add("add", (scaled, offset), (image,))
            absorbed.add((image,))
        elif step.outputs not in absorbed:
            builder.steps.append(step)
    return builder.finish()


def pool_before_relu(program: Program) -> Program:
    """Turn `max_pool(relu(x))` into `relu(max_pool(x))`, and its gradient too.

    The two are equal because relu never reverses an order, and the second rectifies a quarter.
    """
    results, readers, builder = set(program.outputs), readers_of(program), Builder(program)
    replaced: dict[Outputs, list[Step]] = {}
    for step in program.steps:
        if step.op == "relu":
            replaced |= _reordered(builder, step, readers, results)
    return _replacing(builder.finish().replace(steps=program.steps), replaced)


def _reordered(
    builder: Builder, relu: Step, readers: dict[int, list[Step]], results: set[int]
) -> dict[Outputs, list[Step]]:
    """Say what replaces each step, if the pool and the two gradients alone read relu's result."""
    (x,), (rectified,) = relu.inputs, relu.outputs
    ops = [step.op for step in readers[rectified]]
    if rectified in results or ops not in (
        ["max_pool"],
        ["max_pool", "max_pool_grad", "relu_grad"],
    ):
        return {}
    pool, *gradients = readers[rectified]
    (y,) = pool.outputs
    largest = builder.like(y)
    replaced = {
        relu.outputs: [],
        pool.outputs: [
            pool._replace(inputs=(x,), outputs=(largest,)),
            relu._replace(inputs=(largest,), outputs=(y,)),
        ],
    }
    if gradients:
        unpool, unrectify = gradients
        g, (spread,) = unpool.inputs[0], unpool.outputs
        if (
            (unpool.inputs, unpool.params) != ((g, rectified, y), pool.params)
            or unrectify.inputs != (spread, x, rectified)
            or len(readers[spread]) > 1
            or spread in results
        ):
            return {}
        kept = builder.like(y)
        replaced[unpool.outputs] = []
        replaced[unrectify.outputs] = [
            unrectify._replace(inputs=(g, largest, y), outputs=(kept,)),
            unpool._replace(inputs=(kept, x, largest), outputs=unrectify.outputs),
        ]
    return replaced


def drop_unread(program: Program) -> Program:
    """Give a gradient's kernel its cotangent in place of what it doesn't read, which may so die."""

    def without(step: Step) -> Step:
        unread = _UNREAD.get(step.op, ())
        inputs = [step.inputs[0] if n in unread else i for n, i in enumerate(step.inputs)]
        return step._replace(inputs=tuple(inputs)) if unread else step

    return program.replace(steps=list(map(without, program.steps))).pruned()


PEEPHOLES = (
    fold_padding,
    pair_conv_grads,
    merge_unslices,
    pool_before_relu,
    drop_unread,
    split_norms,
)
