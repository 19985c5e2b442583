"""How a derivative rule of the user's own takes the place of a function's body.

The innermost interpreter that is differentiating the arguments is handed the rule's derivative,
and never sees the body. A trace may be differentiated later, so there the rule travels with the
body, in one operation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from refnn import tree
from refnn.backends.program import Program
from refnn.core.array import Array, flatten_arrays
from refnn.core.autodiff import Tape, or_zeros
from refnn.core.identities import alias
from refnn.core.interpreter import EVALUATE, Observer, current
from refnn.core.operation import Derivatives, Flags, Operation
from refnn.core.typing import Function, PyTree
from refnn.transforms.axes import BATCHING
from refnn.transforms.batching import Batched, batch_size, call_batched, map_all, run_batched
from refnn.transforms.callback import Flat
from refnn.transforms.flags import compact, spread
from refnn.transforms.jvp import Forward
from refnn.transforms.signature import Signature
from refnn.transforms.staging import Staging
from refnn.transforms.trace import trace

Backward: TypeAlias = Callable[[Derivatives], Derivatives]


@dataclasses.dataclass(frozen=True, eq=False)
class CustomRule:
    """The derivatives of a function of `arity` flat arrays.

    `vjp(*args)` returns the result, and the function from its flat cotangents to those of `args`.
    `jvp(*args, *tangents)`, where None stands for a zero tangent, returns the result and its
    tangent. A `custom_vjp` has none.
    """

    name: str
    arity: int
    vjp: Callable[..., tuple[PyTree, Backward]]
    jvp: Callable[..., tuple[PyTree, PyTree]] | None = None

    @property
    def kind(self) -> str:
        return "custom_jvp" if self.jvp else "custom_vjp"

    def call(self, function: Function, args: Sequence[Array]) -> PyTree:
        """Return `function(*args)`, such that whoever differentiates it uses this rule."""
        observers = list(_observers())
        for depth, observer in enumerate(observers):
            if isinstance(observer, Staging) and any(map(observer.follows, args)):
                # On tangents it is linear, so it is its own forward rule.
                return function(*args) if self.jvp else self._traced(function, args, ())
            if any(map(observer.follows, args)):
                return self._differentiated(function, args, observers[: depth + 1])
        if current().bottom is not EVALUATE:
            return self._traced(function, args, observers)
        return self.refuse_closures(observers, function(*args))

    def _differentiated(
        self, function: Function, args: Sequence[Array], unaware: Sequence[Observer]
    ) -> PyTree:
        observer = unaware[-1]

        def hidden(arrays: Sequence[Array]) -> list[Array]:
            return [observer.below.apply(alias, [x], {})[0] for x in arrays]

        def flat(result: PyTree) -> tuple[list[Array], tree.Structure]:
            outputs, structure = flatten_arrays(self.refuse_closures(unaware, result))
            return hidden(outputs), structure

        if isinstance(observer, Tape):
            result, backward = self.vjp(*hidden(args))
            outputs, structure = flat(result)
            vjp = observer.defer(lambda cotangents, *_: backward(cotangents))
            observer.append((vjp, outputs, args, list(map(observer.follows, args)), {}))
            return structure.unflatten(outputs)

        assert isinstance(observer, Forward)
        if self.jvp is None or observer.undefined(args):
            outputs, structure = flat(self.call(function, hidden(args)))
            reason = observer.undefined(args) or TypeError(
                f"jvp can't pass through {self.name}: its custom_vjp needn't be linear, and so "
                "defines no forward derivative. Use grad or vjp, or give it a custom_jvp."
            )
            return structure.unflatten(observer.attach(y, reason) for y in outputs)
        tangents = observer.tangents(args)
        moving = spread(hidden(compact(tangents)), [t is not None for t in tangents])
        result, tangent = self.jvp(*hidden(args), *moving)
        outputs, structure = flat(result)
        return structure.unflatten(map(observer.attach, outputs, flat(tangent)[0]))

    def _traced(
        self, function: Function, args: Sequence[Array], unaware: Sequence[Observer]
    ) -> PyTree:
        closure = trace(function, Signature.split(tuple(args))[1], args)
        inputs = self.refuse_closures(unaware, [*args, *closure.hidden_inputs()])
        rule = self
        if closure.reads or closure.writes:  # by the time a rule runs, the cells may have moved on
            rule = CustomRule(
                self.name, self.arity, self._refuse_state, self.jvp and self._refuse_state
            )
        op = CUSTOM_CALLS[self.kind]
        return closure.finish(current().apply(op, inputs, {"rule": rule, "body": closure.program}))

    def refuse_closures(self, observers: Sequence[Observer], values: PyTree) -> PyTree:
        if any(observer.follows(x) for x in tree.leaves(values) for observer in observers):
            raise TypeError(
                f"{self.name} has a {self.kind}, but closes over a value that is being "
                "differentiated, for which its rule can give no derivative. Pass that value as an "
                "ordinary argument."
            )
        return values

    def _refuse_state(self, *args: Array) -> NoReturn:
        raise TypeError(
            f"{self.name} has a {self.kind} and uses state, a variable or a key sequence, so it "
            "can't be differentiated once traced. Pass the value in as an argument."
        )

    def __str__(self) -> str:
        return self.name


def _observers() -> Iterator[Observer]:
    """Yield the interpreters that would pass on an operation called now, innermost first."""
    observer = current()
    while isinstance(observer, Observer):
        yield observer
        observer = observer.below


class _CustomCall(Operation):
    """What a trace records. Replaying it brings the rule back into play."""

    def results(self, *args: Array, **params: Any) -> Sequence[Array]:
        rule: CustomRule = params["rule"]
        body: Program = params["body"]
        own, hidden = args[: rule.arity], args[rule.arity :]
        rule.refuse_closures(list(_observers()), hidden)
        return tree.leaves(rule.call(lambda *xs: body(*xs, *hidden), own))


def _batch(mapped: Flags, *args: Array, rule: CustomRule, body: Program) -> Batched:
    rows, count, jvp = batch_size(args, mapped), rule.arity, rule.jvp
    axis = BATCHING.get()

    def for_each_row(function: Flat, *xs: Array) -> list[Array]:
        # A rule may call collectives, though by now the `vmap` has returned.
        function, arrays = axis.binding(function, xs) if axis else (function, list(xs))
        with BATCHING.set(axis):
            return map_all(rows, *call_batched(function, arrays, [True] * len(arrays)))

    def batched_vjp(*xs: Array) -> tuple[PyTree, Backward]:
        def backward(cotangents: Derivatives) -> Derivatives:
            seeded = [g is not None for g in cotangents]

            def backward_row(*row: Array) -> list[Array]:
                found = rule.vjp(*row[:count])[1](spread(row[count:], seeded))
                return or_zeros(found, row[:count])

            return for_each_row(backward_row, *xs, *compact(cotangents))

        return for_each_row(lambda *row: rule.vjp(*row)[0], *xs), backward

    def batched_jvp(*xs: Array | None) -> tuple[PyTree, PyTree]:
        assert jvp
        present = [x is not None for x in xs]
        both = for_each_row(lambda *row: jvp(*spread(row, present)), *compact(xs))
        return both[: len(both) // 2], both[len(both) // 2 :]

    def primal(*xs: Array) -> list[Array]:
        flags = [True] * count + [*mapped[count:]]
        with BATCHING.set(axis):
            return map_all(rows, *run_batched(body, [*xs, *args[count:]], flags))

    # A shared argument is repeated, so that the rule's cotangents for it get summed over the rows.
    batched = CustomRule(rule.name, count, batched_vjp, jvp and batched_jvp)
    results = batched.call(primal, map_all(rows, args[:count], mapped[:count]))
    return results, [True] * len(results)


CUSTOM_CALLS = {
    kind: _CustomCall(
        kind,
        lambda *types, rule, body: body.output_types,
        batch=_batch,
        definition=lambda *args, rule, body: body(*args),
    )
    for kind in ("custom_vjp", "custom_jvp")
}
