"""Calls NumPy directly where the shapes leave a kernel nothing to decide.

On small arrays a kernel's own Python, which looks at shapes and strides, takes most of its time.
Each shortcut makes the very call that the kernel would come to.
"""

import operator

import numpy as np

from refnn.backends.cpu.blocks import BLOCK, copy_runs, zeros
from refnn.backends.cpu.drafts import Draft
from refnn.backends.cpu.kernels import WRITING
from refnn.backends.cpu.primitives import is_scrap
from refnn.backends.cpu.products import suits_dot
from refnn.backends.cpu.sums import ones
from refnn.backends.cpu.widening import is_plain
from refnn.backends.interface import Buffer
from refnn.backends.program import Program, Step
from refnn.backends.reference.numerics import as_slices


def take_shortcuts(program: Program) -> Program:
    draft = Draft(program)
    written: set[int] = set()  # and so contiguous
    transposed: set[int] = set()
    for step in program.steps:
        source = step.inputs[0] if step.inputs else None
        plain = step.op in WRITING and is_plain(*[draft.dtypes[i] for i in step.inputs])
        if plain and step.op == "matmul":
            step = _product(draft, step)
        elif plain and step.op == "sum" and source in written:
            step = _column_sums(draft, step)
        elif step.op == "relu" and draft.size(x := step.inputs[0]) <= BLOCK:
            floor = draft.constant(zeros(draft.shapes[x], draft.dtypes[x]))
            step = Step("maximum", np.maximum, {}, (x, floor), step.outputs)
        elif step.op == "reshape" and source in transposed:
            # NumPy would copy it too, but into memory of its own.
            step = Step("copy", _copy, {}, step.inputs, step.outputs)
        elif step.op == "slice" and not is_scrap(
            draft.size(step.outputs[0]), draft.size(step.inputs[0])
        ):
            step = step._replace(kernel=operator.itemgetter(as_slices(**step.params)), params={})
        if plain:  # the wrapper that widens 16-bit floats is needless
            step = step._replace(kernel=getattr(step.kernel, "plain", step.kernel))
        draft.steps.append(step)
        if step.op in WRITING or (step.op == "reshape" and source in written):
            written.update(step.outputs)
        elif step.op == "transpose" and source in written and _scatters(draft, step):
            transposed.update(step.outputs)
    return draft.finish()


def _product(draft: Draft, step: Step) -> Step:
    x, y = step.inputs
    suits = suits_dot(draft.shapes[x], draft.shapes[y], draft.dtypes[x])
    return step._replace(kernel=np.ndarray.dot) if suits else step


def _column_sums(draft: Draft, step: Step) -> Step:
    (x,) = step.inputs
    shape, dtype = draft.shapes[x], draft.dtypes[x]
    if step.params == {"axes": (0,), "keepdims": False} and suits_dot((2, shape[0]), shape, dtype):
        weights = draft.constant(ones(shape[0], dtype))
        return Step("matmul", np.ndarray.dot, {}, (weights, x), step.outputs)
    return step


def _scatters(draft: Draft, transpose: Step) -> bool:
    """Say whether it changes the order of the elements in memory."""
    shape = draft.shapes[transpose.inputs[0]]
    axes = [axis for axis in transpose.params["axes"] if shape[axis] > 1]
    return axes != sorted(axes)


def _copy(x: Buffer, *, out: Buffer) -> Buffer:
    copy_runs(out.reshape(x.shape), x)
    return out
