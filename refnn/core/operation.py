"""An operation is all that an interpreter needs to know about one kind of computation.

Calling one hands it to the interpreter in force, `current()`. It takes arrays by position and
static parameters by keyword, and has rules, of which `refnn.ops` has many examples:

infer(*types, **params)
    The type of the result, or a list of them. It raises if the arguments don't fit.
vjp(cotangents, results, args, needed, **params)
    Reverse mode: a cotangent for each argument, given one for each result.
jvp(tangents, results, args, **params)
    Forward mode: a tangent for each result, given one for each argument.
batch(mapped, *args, **params)
    The result for many rows at once. `mapped` says which arguments have a leading axis of rows.
    An operation with several results returns them, and a flag for each.

A value's *cotangent* is the gradient of the loss with respect to it, and its *tangent* is how fast
it moves as the inputs do. In either, None stands for zero. `needed` flags the arguments that want
one. Rules are written in operations, so they can be differentiated and batched in their turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from refnn.backends.dtypes import ArrayType
from refnn.backends.interface import Backend, Kernel, as_results, check_result
from refnn.core.array import Array
from refnn.core.interpreter import EVALUATE, Interpreter, Params, current, interpreter
from refnn.core.placement import current_backend

Derivatives: TypeAlias = Sequence[Array | None]  # tangents or cotangents
Flags: TypeAlias = Sequence[bool]
Rule: TypeAlias = Callable[..., Any]
Derivative: TypeAlias = Callable[..., Derivatives]


class Operation:
    """Runs as a kernel if the backend has one, or else as its `definition` in other operations.

    A rule that is left out raises when it is needed. An operation whose derivative is zero, such
    as `floor`, says `differentiable=False`.
    """

    has_effects = False  # such as sending a message, so that it must not be run a second time

    def __init__(
        self,
        name: str,
        infer: Rule,
        vjp: Derivative | None = None,
        jvp: Derivative | None = None,
        batch: Rule | None = None,
        definition: Rule | None = None,
        differentiable: bool = True,
    ) -> None:
        self.name = name
        self.infer = infer
        self.vjp = vjp or self._missing("vjp")
        self.jvp = jvp or self._missing("jvp")
        self.batch = batch
        self.definition = definition
        self.differentiable = differentiable

    def __call__(self, *args: Array, **params: Any) -> Array:
        """Return the first result, which for most operations is the only one."""
        return current().apply(self, args, params)[0]

    def results(self, *args: Array, **params: Any) -> Sequence[Array]:
        """Return all the results."""
        return current().apply(self, args, params)

    def result_types(self, args: Sequence[Array], params: Params) -> Sequence[ArrayType]:
        types = self.infer(*[x.type for x in args], **params)
        return (types,) if type(types) is ArrayType else types

    def kernel(self, backend: Backend) -> Kernel | None:
        return None

    def expand(self, args: Sequence[Array], params: Params) -> Sequence[Array]:
        """Run the definition under the interpreter in force."""
        assert self.definition, f"{self} has neither a kernel nor a definition"
        results = self.definition(*args, **params)
        return (results,) if isinstance(results, Array) else results

    def evaluate(self, args: Sequence[Array], params: Params) -> Sequence[Array]:
        """Compute the results now, on the backend in force."""
        backend, types, buffers = current_backend(), [], []
        for x in args:  # a loop, since eager code lives here and a comprehension is a call
            types.append(x.type)
            buffers.append(x.buffer if x.home is backend else x.buffer_on(backend))
        promised = self.infer(*types, **params)
        if kernel := self.kernel(backend):
            found = kernel(*buffers, **params)
            if type(promised) is ArrayType:
                check_result(self.name, backend, found, promised)
                return (Array(promised, backend, found),)
            found = as_results(self.name, backend, found, len(promised))
        else:
            with interpreter.set(EVALUATE):
                found = [x.buffer_on(backend) for x in self.expand(args, params)]
            promised = self.result_types(args, params)
        results = []
        for y, t in zip(found, promised):
            results.append(Array(t, backend, check_result(self.name, backend, y, t)))
        return results

    # The two ways to be differentiated. A loop overrides them, to do more than run and look back.

    def record(
        self, below: Interpreter, args: Sequence[Array], needed: Flags, params: Params
    ) -> tuple[Sequence[Array], Derivative]:
        """Run for a tape. Return the results, and the `vjp` to call later."""
        return below.apply(self, args, params), self.vjp

    def push_forward(
        self, args: Sequence[Array], tangents: Derivatives, params: Params
    ) -> tuple[Sequence[Array], Derivatives]:
        """Return the results, and their tangents."""
        results = self.results(*args, **params)
        return results, self.jvp(tangents, results, args, **params)

    def _missing(self, rule: str) -> Derivative:
        def refuse(*args: object, **params: object) -> NoReturn:
            raise NotImplementedError(
                f"{self.name} has no `{rule}` rule, so it can't be differentiated this way. Give "
                "it one, declare it `differentiable=False`, or pass it `stop_gradient(x)`."
            )

        return refuse

    def __repr__(self) -> str:
        return f"<operation {self.name}>"
