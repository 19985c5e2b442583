"""A peephole pass: turns `max_pool(relu(x))` into `relu(max_pool(x))`, and its gradient too.

The two are equal because relu never reverses an order, and the second rectifies a quarter as much.
"""

from collections import defaultdict

from refnn.backends.cpu.compiler.builder import Builder
from refnn.backends.program import Program, Step

Outputs = tuple[int, ...]


def peephole(program: Program) -> Program:
    results = set(program.outputs)
    readers: dict[int, list[Step]] = defaultdict(list)
    for step in program.steps:
        for i in step.inputs:
            readers[i].append(step)

    builder = Builder(program)
    replaced: dict[Outputs, list[Step]] = {}
    for step in program.steps:
        if step.op == "relu":
            replaced |= _reordered(builder, step, readers, results)
    for step in program.steps:
        builder.steps += map(_without_input, replaced.get(step.outputs, [step]))
    return builder.finish().pruned()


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


def _without_input(step: Step) -> Step:
    """relu's gradient kernel looks only at relu's result, so relu's input may be overwritten."""
    if step.op != "relu_grad":
        return step
    g, _, y = step.inputs
    return step._replace(inputs=(g, y, y))
