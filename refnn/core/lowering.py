"""Lowering turns a program into a backend's executable, in three small passes.

`_Expansion` replaces what the backend has no kernel for by its definition, `_simplify` computes
what is constant and merges what is repeated, and `pruned` drops what nothing uses.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from refnn.backends.interface import Backend, Buffer, Executable, Listing, Step, pruned
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params, interpreter
from refnn.core.operation import Operation
from refnn.core.trace import Trace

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


def _simplify(listing: Listing) -> Listing:
    constants: dict[int, Buffer] = dict(listing.constants)
    computed: dict[Any, tuple[int, ...]] = {}
    twin: dict[int, int] = {}  # a value, and the earlier one that equals it
    steps = []
    for step in listing.steps:
        inputs = tuple(twin.get(i, i) for i in step.inputs)
        earlier = computed.setdefault((step.op, inputs, *step.params.items()), step.outputs)
        if earlier is not step.outputs:
            twin.update(zip(step.outputs, earlier, strict=True))
        elif all(i in constants for i in inputs) and all(
            math.prod(listing.shapes[i]) <= MAX_FOLDED_SIZE for i in step.outputs
        ):
            result = step.kernel(*[constants[i] for i in inputs], **step.params)
            results = (result,) if len(step.outputs) == 1 else result
            constants.update(zip(step.outputs, results, strict=True))
        else:
            steps.append(step._replace(inputs=inputs))
    outputs = tuple(twin.get(i, i) for i in listing.outputs)
    return listing._replace(constants=constants, steps=steps, outputs=outputs)


def lower(
    function: Callable[..., Sequence[Array]], types: Sequence[ArrayType], backend: Backend
) -> Executable:
    """Compile a pure function of flat arrays. What it closes over becomes constant."""
    closure = _Expansion(backend).run(function, types)
    expanded, count = closure.program, len(types)
    constants = zip(expanded.inputs[count:], closure.captured, strict=True)
    listing = Listing(
        inputs=expanded.inputs[:count],
        constants={i: array.buffer_on(backend) for i, array in constants},
        steps=[
            Step(op.name, kernel, params, inputs, outputs)
            for op, params, inputs, outputs in expanded.equations
            if (kernel := op.kernel(backend))
        ],
        outputs=expanded.outputs,
        shapes=[t.shape for t in expanded.types],
        dtypes=[t.dtype for t in expanded.types],
    )
    return backend.compile(pruned(_simplify(pruned(listing))))
