"""Lowering turns a program into a backend's executable, in four small passes.

`_Expansion` replaces what the backend has no kernel for by its definition, `Program.pruned` drops
what nothing uses, `_merge_repeats` merges what is repeated, and `_fold_constants` computes what is
constant.
"""

import gc
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from refnn.backends.interface import Backend, Buffer, Executable
from refnn.backends.keys import exact
from refnn.backends.program import Program
from refnn.compiler.errors import checked_kernel, locating_errors, run_now
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params, interpreter
from refnn.core.operation import Operation
from refnn.core.placement import current_backend, use_backend
from refnn.transforms.trace import Equation, Trace

# A larger constant is computed on every call rather than kept for the life of the program.
MAX_FOLDED_SIZE = 2**16

# Operations that have a kernel, but are faster as these functions of other operations.
REWRITES: dict[Operation, Callable[..., Sequence[Array]]] = {}


class _Expansion(Trace):
    """Records only the operations that the backend has kernels for, or that run on another."""

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        rewrite = REWRITES.get(op)
        if (op.kernel(self.backend) and not rewrite) or current_backend() is not self.backend:
            return super().apply(op, args, params)
        with interpreter.set(self):
            numbers = self.numbers(rewrite(*args, **params) if rewrite else op.expand(args, params))
        types = op.result_types(args, params)
        return [Array(t, self, number) for t, number in zip(types, numbers, strict=True)]


def _merge_repeats(program: Program) -> Program:
    """Common-subexpression elimination."""
    computed: dict[Hashable, tuple[int, ...]] = {}
    twin: dict[int, int] = {}  # a value, and the earlier one that equals it
    steps = []
    for step in program.steps:
        equation, inputs = cast(Equation, step.kernel), tuple([twin.get(i, i) for i in step.inputs])
        key = equation.op, equation.backend, inputs, exact(step.params) if step.params else None
        if (earlier := computed.setdefault(key, step.outputs)) is step.outputs:
            steps.append(step._replace(inputs=inputs))
        else:
            twin.update(zip(step.outputs, earlier, strict=True))
    return program.replace(steps=steps, outputs=tuple(twin.get(i, i) for i in program.outputs))


def _fold_constants(program: Program, backend: Backend) -> Program:
    """Put kernels in place of the equations, and run those whose arguments are constant."""
    constants: dict[int, Buffer] = dict(program.constants)
    readers = Counter([*program.outputs, *(i for step in program.steps for i in step.inputs)])
    steps = []
    for step in program.steps:
        equation = cast(Equation, step.kernel)
        step = step._replace(kernel=checked_kernel(equation, program.types, backend))
        if all(i in constants for i in step.inputs) and all(
            math.prod(program.shapes[i]) <= MAX_FOLDED_SIZE for i in step.outputs
        ):
            results = run_now(equation, step, [constants[i] for i in step.inputs], backend)
            constants.update(zip(step.outputs, results, strict=True))
            readers.subtract(step.inputs)
            for i in {*step.inputs, *step.outputs}:
                if not readers[i]:
                    del constants[i]
        else:
            steps.append(step)
    return program.replace(constants=constants, steps=steps)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A program is many objects that all stay alive, and each collection would visit them all."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@collector_paused()
def lower(
    function: Callable[..., Sequence[Array]], types: Sequence[ArrayType], backend: Backend
) -> Executable:
    """Compile a pure function of flat arrays. What it closes over becomes constant."""
    with use_backend(backend):
        closure = _Expansion().run(function, types)
    traced, count = closure.program, len(types)
    captured = zip(traced.inputs[count:], closure.captured, strict=True)
    constants = {i: array.buffer_on(backend) for i, array in captured}
    traced = traced.replace(inputs=traced.inputs[:count], constants=constants).pruned()
    traced = traced.replace(types=[t.stored() for t in traced.types])
    program = _fold_constants(_merge_repeats(traced), backend)
    return locating_errors(backend.compile(program), program, traced.equations, backend)
