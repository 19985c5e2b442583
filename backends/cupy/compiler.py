"""Plans one eager operation or a whole program, once for each layout of its arguments."""

import functools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

from refnn.backends.cupy.device import Device
from refnn.backends.cupy.formulas import Value, evaluate
from refnn.backends.cupy.operations import COMPOSITES, FORMULAS, PRIMITIVES, UNREAD, Planner
from refnn.backends.cupy.plan import Layout, Plan
from refnn.backends.cupy.tensors import BOOL, Shape, Tensor
from refnn.backends.fusion import Chain, chains
from refnn.backends.interface import Buffer, Executable, Kernel
from refnn.backends.program import Program, Step

MAX_PLANS = 512  # for each eager kernel or program; the one unused for longest makes way
MAX_ARRAYS = 16  # that a fused kernel reads and writes, so that it stays within its registers
MAX_STEPS = 128


def eager_kernel(device: Device, planner: Planner) -> Kernel:
    @functools.lru_cache(MAX_PLANS)
    def planned(*layouts: Layout, **params: Any) -> Executable:
        plan = Plan(device)
        results = _as_tuple(planner(plan, *map(plan.argument, layouts), **params))
        return plan.finish(evaluate(plan, results))

    def kernel(*buffers: Buffer, **params: Any) -> Any:
        results = device.run(planned, buffers, params)
        return results[0] if len(results) == 1 else tuple(results)

    return kernel


def compile_program(
    device: Device, program: Program, own: Container[Kernel], fuse: bool
) -> Executable:
    """Steps whose kernels are in `own` are planned. Any other is called on buffers."""
    steps = [_reading_less(step) if step.kernel in own else step for step in program.steps]
    program = program.replace(steps=steps)

    @functools.lru_cache(MAX_PLANS)
    def planned(*layouts: Layout) -> Executable:
        return _Planning(Plan(device), program, own, fuse).finish(layouts)

    return lambda *buffers: device.run(planned, buffers, {})


def _reading_less(step: Step) -> Step:
    """Put its first input in place of those that a step ignores, which may then stay unwritten."""
    unread = UNREAD.get(step.op, ())
    return step._replace(
        inputs=tuple(step.inputs[0 if n in unread else n] for n in range(len(step.inputs)))
    )


def _as_tuple(result: Any) -> tuple[Value, ...]:
    return result if type(result) is tuple else (result,)


class _Planning:
    def __init__(self, plan: Plan, program: Program, own: Container[Kernel], fuse: bool) -> None:
        self.plan, self.program, self.own, self.fuse = plan, program, own, fuse
        self.tensors: dict[int, Tensor] = {}
        self.readers = Counter([*program.outputs, *(i for s in program.steps for i in s.inputs)])
        # `all` of a whole array, as in a check for infinities, joins the chain that makes it.
        self.tests = {s.inputs[0]: s.outputs[0] for s in program.steps if self._is_all(s)}

    def finish(self, layouts: Sequence[Layout]) -> Executable:
        program, plan = self.program, self.plan
        self.tensors |= {i: plan.argument(layout) for i, layout in zip(program.inputs, layouts)}
        self.tensors |= {i: plan.constant(buffer) for i, buffer in program.constants.items()}
        for chain in chains(program, self._kind):
            step = chain.steps[0]
            if step.kernel not in self.own:
                self._call(step)
            elif step.outputs[0] not in self.tensors:  # or it is a test that joined a chain
                for piece in _pieces(chain):
                    self._plan(piece)
        return plan.finish([self.tensors[i] for i in program.outputs])

    def _kind(self, step: Step) -> Shape | None:
        fuses = self.fuse and step.kernel in self.own and step.op in FORMULAS
        return self.program.shapes[step.outputs[0]] if fuses else None

    def _is_all(self, step: Step) -> bool:
        if step.op != "min" or step.kernel not in self.own:
            return False
        (result,) = step.outputs
        return self.program.dtypes[result] == BOOL and not self.program.shapes[result]

    def _plan(self, chain: Chain) -> None:
        values: dict[int, Value] = {i: self.tensors[i] for i in chain.inputs}
        for op, _, params, inputs, outputs in chain.steps:
            planner = PRIMITIVES.get(op) or COMPOSITES[op]
            results = planner(self.plan, *[values[i] for i in inputs], **params)
            values.update(zip(outputs, _as_tuple(results), strict=True))
        fused = self._kind(chain.steps[0]) is not None
        tested = [i for i in chain.outputs if fused and i in self.tests]
        kept = [i for i in chain.outputs if i not in tested or self.readers[i] > 1]
        found = evaluate(self.plan, [values[i] for i in kept], [values[i] for i in tested])
        self.tensors.update(zip([*kept, *(self.tests[i] for i in tested)], found, strict=True))

    def _call(self, step: Step) -> None:
        kernel, params, count = step.kernel, step.params, len(step.outputs)
        contiguous = self.plan.device.contiguous

        def call(*buffers: Buffer) -> list[Buffer]:
            result = kernel(*buffers, **params)
            return [*map(contiguous, (result,) if count == 1 else result)]

        types = [(self.program.shapes[i], self.program.dtypes[i]) for i in step.outputs]
        results = self.plan.call_on_buffers(call, [self.tensors[i] for i in step.inputs], types)
        self.tensors.update(zip(step.outputs, results, strict=True))


def _pieces(chain: Chain) -> Iterator[Chain]:
    """Halve a chain until each piece fits in one kernel."""
    steps = chain.steps
    if len(steps) == 1 or (
        len(steps) <= MAX_STEPS and len(chain.inputs + chain.outputs) <= MAX_ARRAYS
    ):
        yield chain
        return
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    for half, later in [(first, second), (second, [])]:
        made = dict.fromkeys(i for step in half for i in step.outputs)
        read = dict.fromkeys(i for step in half for i in step.inputs if i not in made)
        needed = {*chain.outputs, *(i for step in later for i in step.inputs)}
        yield from _pieces(Chain(half, tuple(read), tuple(i for i in made if i in needed)))
