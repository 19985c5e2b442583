"""Scheduling gives threads work to do side by side, and says whether ours should replace BLAS's.

Handing work to a thread and waiting for it takes as long as a small product. But nothing needs a
weight's gradient until the optimizer does, so a thread can make it while the program goes on.
"""

import functools
import itertools
import math
from collections import deque

from refnn.backends.cpu.compiler.builder import Builder
from refnn.backends.cpu.kernels import WRITING
from refnn.backends.cpu.kernels.blocks import BLOCK, MIN_WORK, TILE, Results
from refnn.backends.cpu.kernels.threads import Task, start
from refnn.backends.interface import Buffer, Kernel
from refnn.backends.program import Program, Step

_AT_ONCE = 2  # steps in the background, whose arguments stay in memory meanwhile
_LARGE = 16 * MIN_WORK  # from here on, sharing a step out among all threads costs next to nothing
# On large arrays these may make products that only BLAS's threads would share out. Loops and
# branches are among the foreign steps.
_HIDING = {"foreign", "orthonormalize", "flash_attention", "flash_attention_grad"}


def _work(program: Program, step: Step) -> int:
    """Count the multiplications of a product or a convolution."""
    shapes = [program.shapes[i] for i in (*step.inputs, *step.outputs)]
    match step.op, shapes:
        case "matmul", [x, _, y]:
            return math.prod(y) * x[-1]
        case (
            ("conv", [_, w, y])
            | ("conv_weight_grad", [_, y, w])
            | ("conv_input_grad" | "conv_grads", [y, w, *_])
        ):
            return math.prod(y) * math.prod(w[:-1])
    return 0


def gains_from_threads(program: Program) -> bool:
    """Say whether our threads would gain more on the other steps than they lose on the products."""
    products = pieces = 0
    for step in program.steps:
        size = max(math.prod(program.shapes[i]) for i in (*step.inputs, *step.outputs))
        if step.op in _HIDING and size > BLOCK:
            return False
        if step.op == "matmul":
            products += _work(program, step) > MIN_WORK // 8
        elif step.op in WRITING:
            count = max(math.ceil(size / TILE), _work(program, step) // MIN_WORK)
            pieces += count if count > 1 else 0
    return 2 * pieces > products


def schedule(program: Program) -> Program:
    """Start a product in the background if twice its work comes before its first use."""
    builder, steps = Builder(program), program.steps
    works = [_work(program, step) for step in steps]
    before = [0, *itertools.accumulate(works)]
    first_use = {i: n for n, step in reversed(list(enumerate(steps))) for i in step.inputs}
    running: deque[tuple[int, ...]] = deque()  # a task, its result, and its arguments

    def wait() -> None:
        builder.add("wait", values := running.popleft(), [builder.like(values[0])], _wait)

    for n, (step, work) in enumerate(zip(steps, works)):
        while any(values[1] in step.inputs for values in running):
            wait()
        y, *others = step.outputs
        meanwhile = before[first_use.get(y, len(steps))] - before[n + 1]
        if others or not MIN_WORK // 2 <= work <= min(meanwhile // 2, _LARGE):
            builder.steps.append(step)
            continue
        if len(running) == _AT_ONCE:
            wait()
        task = builder.value((0,), program.dtypes[y])  # no array, so it takes no memory
        kernel = functools.partial(_start, step.kernel)
        builder.add("start", step.inputs, (y, task), kernel, **step.params)
        running.append((task, y, *step.inputs))
    while running:
        wait()
    return builder.finish()


def _start(kernel: Kernel, *args: Buffer, out: Results, **params: object) -> tuple[Buffer, Task]:
    return out[0], start(functools.partial(kernel, *args, out=out[0], **params))


def _wait(task: Task, *kept: Buffer) -> None:
    """Until this step the plan keeps the task's arrays in their places."""
    task.finish()
