"""`while_loop` runs a body for as long as a condition holds.

The operation's carry begins with the condition's latest answer, so that it needs only one body.
"""

from collections.abc import Sequence

from refnn import tree
from refnn.backends.program import Program
from refnn.core.array import Array, flatten_arrays, read_variables
from refnn.core.autodiff import or_zeros, pull_back
from refnn.core.errors import ShapeError
from refnn.core.identities import alias
from refnn.core.interpreter import EVALUATE, Interpreter, Params, interpreter
from refnn.core.operation import Derivative, Derivatives, Flags
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.transforms.batching import Batched, batch_size, map_all, map_as, run_batched
from refnn.transforms.callback import Control, callback
from refnn.transforms.control.bodies import as_integer, check_carry, trace_loop
from refnn.transforms.control.call import call_op
from refnn.transforms.control.dataflow import settle_mapped, settle_moving
from refnn.transforms.control.masking import run_masked, select
from refnn.transforms.control.residuals import BackwardStep, State, TapedStep
from refnn.transforms.control.scan import scan
from refnn.transforms.flags import compact, cut, filled, only, spread
from refnn.transforms.jvp import push_forward
from refnn.transforms.signature import Signature
from refnn.transforms.trace import trace


def while_loop(cond_fun: Function, body_fun: Function, init_val: PyTree) -> PyTree:
    """Return `value` after `while cond_fun(value): value = body_fun(value)`."""

    def ask(value: PyTree) -> Array:
        arrays, signature = Signature.split(cond_fun(value))
        if signature.structure != tree.structure(0) or arrays[0].shape or arrays[0].dtype != bool:
            raise ShapeError(
                f"The condition of while_loop must return one boolean, not {signature}. Compare, "
                "and reduce with `.any()` or `.all()`."
            )
        return arrays[0]

    def step(carry: PyTree, _: None) -> PyTree:
        value = body_fun(carry[1])
        check_carry("while_loop", carry[1], value)  # so that an error shows the value alone
        return (ask(value), value), None

    init_val = read_variables(init_val)
    arrays, structure = flatten_arrays(init_val)
    start = ask(structure.unflatten(arrays)), init_val
    loop = trace_loop("while_loop", step, start)
    cast = loop.carry[1 : 1 + len(arrays)]
    if any(new.dtype != old.dtype for new, old in zip(cast, arrays)):  # it may have rounded
        loop.carry[0] = ask(structure.unflatten(cast))
    (_, value), _ = loop.run(lambda body, carry, rest: while_op.results(*carry, *rest, body=body))
    return value


def fori_loop(lower: ArrayLike, upper: ArrayLike, body_fun: Function, init_val: PyTree) -> PyTree:
    """Count from `lower` to `upper`: a scan if they are known, and else a `while_loop`."""
    return count(*fori_bounds(lower, upper), body_fun, init_val)


def fori_bounds(lower: ArrayLike, upper: ArrayLike) -> tuple[Array, Array, int | None]:
    """Return the first index, the upper bound, and the number of steps if that is known."""
    start, stop = (as_integer("A bound of fori_loop", bound) for bound in (lower, upper))
    steps = None if start.traced or stop.traced else max(int(stop) - int(start), 0)
    return start + 0 * stop, stop, steps  # the index has the dtype of both bounds


def count(
    start: Array, stop: Array, steps: int | None, body_fun: Function, value: PyTree
) -> PyTree:
    def step(carry: PyTree) -> PyTree:
        value = body_fun(*carry)
        check_carry("fori_loop", carry[1], value)
        return carry[0] + 1, value

    if steps is None:
        return while_loop(lambda carry: carry[0] < stop, step, (start, value))[1]
    return scan(lambda carry, _: (step(carry), None), (start, value), None, steps)[0][1]


def _definition(*args: Array, body: Program) -> list[Array]:
    carry, constants = cut(args, len(body.outputs))
    while carry[0]:
        carry = body(*carry, *constants)
    return carry


def _run_forward(
    step: Program, count: int, args: Sequence[Array]
) -> tuple[list[Array], list[list[Array]]]:
    """Run the loop. Return its last carry, and the residuals of each step, which follow a carry."""
    (carry, constants), residuals = cut(args, count), []
    while carry[0]:
        carry, kept = cut(call_op.results(*carry, *constants, body=step), count)
        residuals.append(kept)
    return carry, residuals


class _Reversal:
    """The gradient of a loop: a second loop, over the residuals of the first from last to first."""

    def __init__(self, taped: TapedStep, args: Sequence[Array], cotangents: Derivatives) -> None:
        self.taped, self.backward = taped, BackwardStep(taped, cotangents)
        count = taped.counts[0]
        # The forward pass may have kept more than these cotangents need.
        enough = set(taped.kept) >= set(self.backward.kept)
        self.kept = taped.kept if enough else self.backward.kept
        self.forward = taped.keeping(self.kept)

        def step(state: State, residuals: list[Array]) -> State:
            invariants = taped.invariants(self.backward.walk, args[count:])
            return self.backward(state, [], [], dict(zip(self.kept, residuals)) | invariants)[0]

        start, self.state = Signature.split(self.backward.start)
        types = *self.state.types, *self.forward.output_types[count:]
        closure = trace(step, Signature(tree.structure((self.backward.start, self.kept)), types))
        self.step = closure.program
        self.there, self.back = [*args, *taped.hidden], [*start, *closure.hidden_inputs()]

    def run(self, args: Sequence[Array], residuals: list[list[Array]]) -> list[Array]:
        """Return the cotangents that aren't None, given `back` as `args`."""
        state, constants = cut(args, len(self.state.types))
        for kept in reversed(residuals):
            state = list(call_op.results(*state, *kept, *constants, body=self.step))
        return compact(self.backward.finish(self.state.structure.unflatten(state)))

    def as_operation(self) -> Sequence[Array]:
        """A program can't hold a stack of unknown height, so one operation goes both ways."""

        def there_and_back(*args: Array) -> list[Array]:
            there, back = cut(args, len(self.there))
            return self.run(back, _run_forward(self.forward, self.taped.counts[0], there)[1])

        types = [x.type for x, active in zip(self.there, self.backward.active) if active]
        return callback(there_and_back, [*self.there, *self.back], types, self._batch)

    def _batch(self, mapped: Flags, *values: Array) -> Batched:
        """Each row's own gradient is that of the batched loop, once the rows share no input."""
        rows, needed = batch_size(values, mapped), self.backward.active
        counts = len(needed), len(self.taped.hidden), len(self.state.types)
        (args, _, state, _), (flags, _, of_state, _) = cut(values, *counts), cut(mapped, *counts)
        seeds, _ = self.state.structure.unflatten(map_all(rows, state, of_state))
        args, flags = map_as(needed, rows, args, flags), [a or b for a, b in zip(needed, flags)]

        def loop(*args: Array) -> list[Array]:
            return map_all(rows, *_batch(flags, *args, body=self.taped.body))

        found = compact(only(or_zeros(pull_back(loop, args, needed, seeds), args), needed))
        return found, [True] * len(found)


class _While(Control):
    def record(
        self, below: Interpreter, args: Sequence[Array], needed: Flags, params: Params
    ) -> tuple[Sequence[Array], Derivative]:
        body: Program = params["body"]
        count, residuals = len(body.outputs), None
        with interpreter.set(below):
            taped = TapedStep(body, (count, 0), needed)
            if below.bottom is EVALUATE:
                step = taped.keeping(taped.kept)
                carry, residuals = _run_forward(step, count, [*args, *taped.hidden])
                results = [alias(x, weak=t.weak) for x, t in zip(carry, body.input_types)]
            else:
                results = list(self.results(*args, body=body))

        def vjp(cotangents: Derivatives, *_: object, **__: object) -> Derivatives:
            reversal = _Reversal(taped, args, cotangents)
            if residuals is None or reversal.kept is not taped.kept:
                return spread(reversal.as_operation(), reversal.backward.active)
            return spread(reversal.run(reversal.back, residuals), reversal.backward.active)

        return results, vjp

    def push_forward(
        self, args: Sequence[Array], tangents: Derivatives, params: Params
    ) -> tuple[Sequence[Array], Derivatives]:
        body: Program = params["body"]
        count = len(body.outputs)
        carried = settle_moving(body, count, tangents)

        def step(carry: PyTree) -> PyTree:
            ys, ts = push_forward(body, [*carry[0], *args[count:]], [*carry[1], *tangents[count:]])
            return ys, filled(ts, ys, carried)

        start = list(args[:count]), filled(tangents[:count], args[:count], carried)
        results, found = while_loop(lambda carry: carry[0][0], step, start)
        return results, found


def _batch(mapped: Flags, *args: Array, body: Program) -> Batched:
    count, rows = len(body.outputs), batch_size(args, mapped)
    carried = settle_mapped(body, rows, mapped[:count], mapped[count:])
    if carried[0]:  # the rows stop at different times
        carried = [True] * count
    start, flags = map_as(carried, rows, args[:count], mapped[:count]), [*carried, *mapped[count:]]
    if not carried[0]:

        def step(carry: list[Array]) -> list[Array]:
            return map_as(carried, rows, *run_batched(body, [*carry, *args[count:]], flags))

        return while_loop(lambda carry: carry[0], step, start), carried

    def masked_step(carry: list[Array]) -> list[Array]:
        going, *stepped = run_masked(body, carry[0], [*carry, *args[count:]], flags)
        return [going & carry[0], *(select(carry[0], *pair) for pair in zip(stepped, carry[1:]))]

    return while_loop(lambda carry: carry[0].any(), masked_step, start) if rows else start, carried


while_op = _While(
    "while",
    lambda *_, body: body.input_types[: len(body.outputs)],
    batch=_batch,
    definition=_definition,
)
