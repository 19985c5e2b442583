"""Plans a program for one layout of its arguments. Each fusion becomes one kernel."""

from collections import Counter
from collections.abc import Container, Sequence

from refnn.backends.cupy.codegen import Expression, Value, evaluate
from refnn.backends.cupy.compiler.splitting import split
from refnn.backends.cupy.kernels import COMPOSITES, FUSIBLE, PRIMITIVES
from refnn.backends.cupy.plan import Layout, Plan
from refnn.backends.cupy.tensors import BOOL, Shape, Tensor
from refnn.backends.fusion import Fusion, fusions
from refnn.backends.interface import Buffer, Executable, Kernel
from refnn.backends.program import Program, Step


def as_tuple(result: Value | tuple[Value, ...]) -> tuple[Value, ...]:
    return (result,) if isinstance(result, Tensor | Expression) else result


class Planning:
    def __init__(self, plan: Plan, program: Program, own: Container[Kernel], fuse: bool) -> None:
        self.plan, self.program, self.own, self.fuse = plan, program, own, fuse
        self.tensors: dict[int, Tensor] = {}
        self.readers = Counter([*program.outputs, *(i for s in program.steps for i in s.inputs)])
        # `all` of a whole array, as in a check for infinities, joins the fusion that makes it.
        self.tests = {s.inputs[0]: s.outputs[0] for s in program.steps if self._is_all(s)}

    def finish(self, layouts: Sequence[Layout]) -> Executable:
        program, plan = self.program, self.plan
        self.tensors |= {i: plan.argument(layout) for i, layout in zip(program.inputs, layouts)}
        self.tensors |= {i: plan.constant(buffer) for i, buffer in program.constants.items()}
        for fusion in fusions(program, self._kind):
            step = fusion.steps[0]
            if step.kernel not in self.own:
                self._call(step)
            elif step.outputs[0] not in self.tensors:  # or it is a test that joined a fusion
                for piece in split(fusion):
                    self._plan(piece)
        return plan.finish([self.tensors[i] for i in program.outputs])

    def _kind(self, step: Step) -> Shape | None:
        fuses = self.fuse and step.kernel in self.own and step.op in FUSIBLE
        return self.program.shapes[step.outputs[0]] if fuses else None

    def _is_all(self, step: Step) -> bool:
        if step.op != "min" or step.kernel not in self.own:
            return False
        (result,) = step.outputs
        return self.program.dtypes[result] == BOOL and not self.program.shapes[result]

    def _plan(self, fusion: Fusion) -> None:
        values: dict[int, Value] = {i: self.tensors[i] for i in fusion.inputs}
        for op, _, params, inputs, outputs in fusion.steps:
            planner = PRIMITIVES.get(op) or COMPOSITES[op]
            results = planner(self.plan, *[values[i] for i in inputs], **params)
            values.update(zip(outputs, as_tuple(results), strict=True))
        fused = self._kind(fusion.steps[0]) is not None
        tested = [i for i in fusion.outputs if fused and i in self.tests]
        kept = [i for i in fusion.outputs if i not in tested or self.readers[i] > 1]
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
