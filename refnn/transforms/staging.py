"""Partial evaluation computes what is known now, and writes down the rest for later."""

from collections.abc import Sequence

from refnn.core.array import Array
from refnn.core.interpreter import Interpreter, Observer, Params, interpreter
from refnn.core.operation import Operation
from refnn.ops.composite import Composite
from refnn.transforms.trace import Trace


class Staging(Observer):
    """Sends an operation to its own trace if an argument is a placeholder of that, and else on."""

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()

    def follows(self, array: Array) -> bool:
        return array.home is self.trace

    def tracing(self, trace: Interpreter) -> bool:
        return trace is self.trace or self.below.tracing(trace)

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        if not any(map(self.follows, args)):
            return self.below.apply(op, args, params)
        if isinstance(op, Composite):  # part of it may be known
            with interpreter.set(self):
                return op.expand(args, params)
        return self.trace.apply(op, args, params)
