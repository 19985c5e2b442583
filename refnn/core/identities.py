"""Four operations that return an argument as a new Array object, each for an interpreter's sake."""

from collections.abc import Sequence

from refnn.backends.interface import Backend, Kernel
from refnn.core.array import Array
from refnn.core.interpreter import Params
from refnn.core.operation import Operation, each
from refnn.core.placement import current_backend


class _Identity(Operation):
    def evaluate(self, args: Sequence[Array], params: Params) -> Sequence[Array]:
        (x,), backend = args, current_backend()
        return (Array(self.infer(x.type, **params), backend, x.buffer_on(backend)),)


# A tape tells values apart by identity, so this gives a value a second one. It can also say anew
# whether the value is weak.
alias: Operation = _Identity(
    "alias",
    lambda x, weak=None: x if weak is None else x._replace(weak=weak),
    each(lambda g, *_, **__: g),
    lambda _, x, **params: alias(x, **params),
    definition=lambda x, weak=None: x,
)
stop_gradient: Operation = _Identity(
    "stop_gradient", lambda x: x, batch=lambda _, x: stop_gradient(x), definition=lambda x: x
)


# What an assignment stores: the new value, whose gradient goes to the variable's old one.
overwrite: Operation = Operation(
    "overwrite",
    lambda old, new: old,
    each(lambda g, *_: g),
    definition=lambda old, new: stop_gradient(new),
)


class _Barrier(Operation):
    def kernel(self, backend: Backend) -> Kernel:
        return lambda x: x


# `jit` can't see through a kernel, so it won't merge work after a barrier with work before it.
barrier: Operation = _Barrier(
    "barrier", lambda x: x, each(lambda g, *_: g), lambda _, x: barrier(x)
)
