"""`custom_vjp` gives a function a derivative rule of the user's own.

The tape that is watching the arguments gets one note with that rule, in place of the notes that
the function's body would have left.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from refnn import tree
from refnn.core.array import Array, flatten_arrays
from refnn.core.autodiff import TRANSPOSING, Note, Tape, match_types, or_zeros
from refnn.core.identities import alias
from refnn.core.interceptors import Function
from refnn.core.interpreter import EVALUATE, Observer, current
from refnn.core.operation import Cotangents, Operation
from refnn.core.program import Program
from refnn.core.signature import Signature
from refnn.core.static import bind_static
from refnn.core.trace import trace

Backward = Callable[[Cotangents], Cotangents]


@dataclasses.dataclass(frozen=True, eq=False)
class CustomRule:
    """`forward(*arrays)` returns the result, and the function from its cotangents to theirs."""

    name: str
    arity: int
    forward: Callable[..., tuple[Any, Backward]]

    def call(self, function: Function, args: Sequence[Array]) -> Any:
        """Return `function(*args)`, such that whoever differentiates it uses this rule."""
        tapes = list(_tapes())
        for depth, tape in enumerate(tapes):
            if not tape.live.isdisjoint(map(id, args)):
                return self._record(tape, tapes[: depth + 1], args)
        if current().bottom is EVALUATE:
            return self._refuse_closures(tapes, function(*args))
        # The program may be differentiated later, so the rule has to travel with it.
        closure = trace(function, Signature.split(tuple(args))[1])
        inputs = [*args, *closure.hidden_inputs()]
        self._refuse_closures(tapes, inputs)
        # By the time `forward` runs, a cell that the function uses may hold something else.
        stateful = closure.reads or closure.writes
        rule = dataclasses.replace(self, forward=self._refuse_state) if stateful else self
        outputs = current().apply(custom_call, inputs, {"rule": rule, "body": closure.program})
        return closure.finish(outputs)

    def _record(self, tape: Tape, unaware: Sequence[Tape], args: Sequence[Array]) -> Any:
        def hidden_copies(arrays: Sequence[Array]) -> list[Array]:
            return [tape.below.apply(alias, [x], {})[0] for x in arrays]

        result, backward = self.forward(*hidden_copies(args))
        outputs, structure = flatten_arrays(self._refuse_closures(unaware, result))
        outputs = hidden_copies(outputs)

        def vjp(cotangents: Cotangents, *_: object) -> Cotangents:
            if TRANSPOSING.get():
                raise TypeError(
                    f"jvp can't pass through {self.name}: its custom_vjp needn't be linear, and so "
                    "defines no forward derivative. Use grad or vjp."
                )
            return backward(cotangents)

        tape.record(Note(vjp, outputs, args, {}))
        return structure.unflatten(outputs)

    def _refuse_closures(self, tapes: Sequence[Tape], values: Any) -> Any:
        if any(not tape.live.isdisjoint(map(id, tree.leaves(values))) for tape in tapes):
            raise TypeError(
                f"{self.name} has a custom_vjp, but closes over a value that is being "
                "differentiated, for which its rule can give no gradient. Pass that value as an "
                "ordinary argument."
            )
        return values

    def _refuse_state(self, *args: Array) -> NoReturn:
        raise TypeError(
            f"{self.name} has a custom_vjp and uses state, a variable or a key sequence, so it "
            "can't be differentiated once traced. Pass the value in as an argument."
        )

    def __str__(self) -> str:
        return self.name


def _tapes() -> Iterator[Tape]:
    """Yield the tapes that would see an operation called now, innermost first."""
    interpreter = current()
    while isinstance(interpreter, Observer):
        if isinstance(interpreter, Tape):
            yield interpreter
        interpreter = interpreter.below


class _CustomCall(Operation):
    """What a trace records. Replaying it under a tape brings the rule back into play."""

    def results(self, *args: Array, **params: Any) -> Sequence[Array]:
        rule: CustomRule = params["rule"]
        body: Program = params["body"]
        own, hidden = args[: rule.arity], args[rule.arity :]
        outputs = tree.leaves(rule.call(lambda *xs: body(*xs, *hidden), own))
        rule._refuse_closures(list(_tapes()), hidden)
        return outputs


custom_call = _CustomCall(
    "custom_vjp",
    lambda *types, rule, body: body.output_types,
    definition=lambda *args, rule, body: body(*args),
)


class custom_vjp:
    """Decorates a function whose gradient is then given with `defvjp(fwd, bwd)`.

    `fwd(*args)` returns `(output, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` returns
    a tuple with a cotangent, or None for zero, for each differentiable argument.

    >>> from refnn import grad
    >>> clipped = custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1, 1),))
    >>> float(grad(lambda x: 100 * clipped(x))(3.0))
    1.0
    """

    def __init__(
        self,
        fun: Function,
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = getattr(fun, "__name__", repr(fun))
        self._signature = inspect.signature(fun)
        named = [list(self._signature.parameters).index(name) for name in nondiff_argnames]
        self._static = sorted({*nondiff_argnums, *named})
        self._rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the forward and the backward pass."""
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise AttributeError(f"{self._name} has no rule yet. Call `.defvjp(fwd, bwd)` on it.")
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{self._name} has a custom_vjp, so it can't take keyword-only values.")
        fun, dynamic, static = bind_static(self._fun, bound.args, self._static)
        fwd = bind_static(self._rules[0], bound.args, self._static)[0]
        bwd = functools.partial(self._rules[1], *static.values())
        arrays, structure = flatten_arrays(dynamic)

        def forward(*inputs: Array) -> tuple[Any, Backward]:
            pair = fwd(*structure.unflatten(inputs))
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"The fwd of {self._name} must return (output, residuals).")
            outputs, output_structure = flatten_arrays(pair[0])

            def backward(cotangents: Cotangents) -> Cotangents:
                found = bwd(pair[1], output_structure.unflatten(or_zeros(cotangents, outputs)))
                return self._flat_cotangents(found, structure.unflatten(inputs))

            return output_structure.unflatten(outputs), backward

        rule = CustomRule(self._name, len(arrays), forward)
        return rule.call(lambda *inputs: fun(*structure.unflatten(inputs)), arrays)

    def _flat_cotangents(self, found: Any, args: tuple[Any, ...]) -> Cotangents:
        what = f"What the bwd of {self._name} returns"
        if not isinstance(found, tuple | list) or len(found) != len(args):
            raise TypeError(f"{what} must be a tuple of {len(args)}, one for each argument.")
        cotangents, structure = tree.flatten(tuple(found), is_leaf=lambda g: g is None)
        flat: list[Array | None] = []
        for g, arg in zip(cotangents, structure.flatten_up_to(args), strict=True):
            like, arg_structure = tree.flatten(arg)
            flat += [None] * len(like) if g is None else match_types(what, g, arg_structure, like)
        return flat
