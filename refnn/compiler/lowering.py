"""Lowering turns a program into a backend's executable, in three small passes.

`_Expansion` replaces what the backend has no kernel for by its definition, `_simplify` computes
what is constant and merges what is repeated, and `Program.pruned` drops what nothing uses.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from refnn.backends.interface import Backend, Buffer, Executable
from refnn.backends.program import Program, Step, call_kernel
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params, interpreter
from refnn.core.operation import Operation
from refnn.transforms.trace import Trace

# A larger constant is computed on every call rather than kept for the life of the program.
MAX_FOLDED_SIZE = 2**16


class _Expansion(Trace):
    """Records only the operations that `backend` has kernels for."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.backend = backend

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        if op.kernel(self.backend):
            return super().apply(op, args, params)
        with interpreter.set(self):
            numbers = self.numbers(op.expand(args, params))
        types = op.result_types(args, params)
        return [Array(t, self, number) for t, number in zip(types, numbers, strict=True)]


def _simplify(program: Program) -> Program:
    constants: dict[int, Buffer] = dict(program.constants)
    computed: dict[Any, tuple[int, ...]] = {}
    twin: dict[int, int] = {}  # a value, and the earlier one that equals it
    steps = []
    for step in program.steps:
        inputs = tuple(twin.get(i, i) for i in step.inputs)
        earlier = computed.setdefault((step.op, inputs, *step.params.items()), step.outputs)
        if earlier is not step.outputs:
            twin.update(zip(step.outputs, earlier, strict=True))
        elif all(i in constants for i in inputs) and all(
            math.prod(program.shapes[i]) <= MAX_FOLDED_SIZE for i in step.outputs
        ):
            results = call_kernel(step, [constants[i] for i in inputs])
            constants.update(zip(step.outputs, results, strict=True))
        else:
            steps.append(step._replace(inputs=inputs))
    outputs = tuple(twin.get(i, i) for i in program.outputs)
    return program.replace(constants=constants, steps=steps, outputs=outputs)


def lower(
    function: Callable[..., Sequence[Array]], types: Sequence[ArrayType], backend: Backend
) -> Executable:
    """Compile a pure function of flat arrays. What it closes over becomes constant."""
    closure = _Expansion(backend).run(function, types)
    expanded, count = closure.program, len(types)
    constants = zip(expanded.inputs[count:], closure.captured, strict=True)
    program = Program(
        inputs=expanded.inputs[:count],
        constants={i: array.buffer_on(backend) for i, array in constants},
        steps=[
            Step(op.name, kernel, params, inputs, outputs)
            for op, params, inputs, outputs, _ in expanded.equations
            if (kernel := op.kernel(backend))
        ],
        outputs=expanded.outputs,
        types=expanded.types,
    )
    return backend.compile(_simplify(program.pruned()).pruned())
