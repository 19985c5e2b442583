"""Specialization calls NumPy directly where the shapes leave a kernel nothing to decide.

On small arrays a kernel's own Python, which looks at shapes and strides, takes most of its time.
A specialized step makes the very call that the kernel would come to.
"""

import operator

import numpy as np

from refnn.backends.cpu.compiler.builder import Builder
from refnn.backends.cpu.kernels import WRITING
from refnn.backends.cpu.kernels.blocks import TILE, copy_runs, zeros
from refnn.backends.cpu.kernels.matmul import suits_dot
from refnn.backends.cpu.kernels.primitives import is_scrap
from refnn.backends.cpu.kernels.sums import ones
from refnn.backends.cpu.kernels.widening import is_plain
from refnn.backends.interface import Buffer
from refnn.backends.program import Program, Step
from refnn.backends.reference.numerics import as_slices


def specialize(program: Program) -> Program:
    builder = Builder(program)
    written: set[int] = set()  # and so contiguous
    transposed: set[int] = set()
    for given in program.steps:
        step = given
        source = step.inputs[0] if step.inputs else None
        plain = step.op in WRITING and is_plain(*[builder.dtypes[i] for i in step.inputs])
        if plain and step.op == "matmul":
            step = _product(builder, step)
        elif plain and step.op == "sum" and source in written:
            step = _column_sums(builder, step)
        elif step.op == "relu" and builder.size(x := step.inputs[0]) <= TILE:
            floor = builder.constant(zeros(builder.shapes[x], builder.dtypes[x]))
            step = Step("maximum", np.maximum, {}, (x, floor), step.outputs)
        elif step.op == "reshape" and source in transposed:
            # NumPy would copy it too, but into memory of its own.
            step = Step("copy", _copy, {}, step.inputs, step.outputs)
        elif step.op in ("reshape", "transpose"):
            method = operator.methodcaller(step.op, *step.params.values())
            step = step._replace(kernel=method, params={})
        elif step.op == "slice" and not is_scrap(
            builder.size(step.outputs[0]), builder.size(step.inputs[0])
        ):
            step = step._replace(kernel=operator.itemgetter(as_slices(**step.params)), params={})
        if plain:  # the wrapper that widens 16-bit floats is needless
            step = step._replace(kernel=getattr(step.kernel, "plain", step.kernel))
        builder.steps.append(step)
        if step.op in WRITING or (step.op == "reshape" and source in written):
            written.update(step.outputs)
        elif step.op == "transpose" and source in written and _scatters(builder, given):
            transposed.update(step.outputs)
    return builder.finish()


def _product(builder: Builder, step: Step) -> Step:
    x, y = step.inputs
    suits = suits_dot(builder.shapes[x], builder.shapes[y], builder.dtypes[x])
    return step._replace(kernel=np.ndarray.dot) if suits else step


def _column_sums(builder: Builder, step: Step) -> Step:
    (x,) = step.inputs
    shape, dtype = builder.shapes[x], builder.dtypes[x]
    if step.params == {"axes": (0,), "keepdims": False} and suits_dot((2, shape[0]), shape, dtype):
        weights = builder.constant(ones(shape[0], dtype))
        return Step("matmul", np.ndarray.dot, {}, (weights, x), step.outputs)
    return step


def _scatters(builder: Builder, transpose: Step) -> bool:
    """Say whether it changes the order of the elements in memory."""
    shape = builder.shapes[transpose.inputs[0]]
    axes = [axis for axis in transpose.params["axes"] if shape[axis] > 1]
    return axes != sorted(axes)


def _copy(x: Buffer, *, out: Buffer) -> Buffer:
    copy_runs(out.reshape(x.shape), x)
    return out
