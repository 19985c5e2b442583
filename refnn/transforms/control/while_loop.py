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
    loop = trace_loop("while_loop", step, start, Signature.split(None)[1])
    cast = loop.carry[1 : 1 + len(arrays)]
    if any(new.dtype != old.dtype for new, old in zip(cast, arrays)):  # it may have rounded
        loop.carry[0] = ask(structure.unflatten(cast))
    (_, value), _ = loop.run(lambda body, carry, rest: while_op.results(*carry, *rest, body=body))
    return value


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Function,
    init_val: PyTree,
    *,
    unroll: int | bool | None = None,
) -> PyTree:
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


def _run_backward(
    step: Program, count: int, args: Sequence[Array], residuals: list[list[Array]]
) -> Sequence[Array]:
    state, constants = cut(args, count)
    for kept in reversed(residuals):
        state = list(call_op.results(*state, *kept, *constants, body=step))
    return state


class _While(Control):
    def record(
        self, below: Interpreter, args: Sequence[Array], needed: Flags, params: Params
    ) -> tuple[Sequence[Array], Derivative]:
        body: Program = params["body"]
        count, residuals = len(body.outputs), None

        def vjp(cotangents: Derivatives, *_: object, **__: object) -> Derivatives:
            backward = BackwardStep(taped, cotangents)
            # What was kept may be more than these cotangents need.
            kept = taped.kept if set(taped.kept) >= set(backward.kept) else backward.kept
            forward = taped.keeping(kept)

            def step(state: State, values: list[Array]) -> State:
                invariants = taped.invariants(backward.walk, args[count:])
                return backward(state, [], [], dict(zip(kept, values)) | invariants)[0]

            start, signature = Signature.split(backward.start)
            types = [*signature.types, *forward.output_types[count:]]
            structure = tree.structure((backward.start, kept))
            closure = trace(step, Signature(structure, tuple(types)))
            there, back = [*args, *taped.hidden], [*start, *closure.hidden_inputs()]

            def there_and_back(*values: Array) -> list[Array]:
                steps = _run_forward(forward, count, values[: len(there)])[1]
                return finish(
                    _run_backward(closure.program, len(start), values[len(there) :], steps)
                )

            def finish(state: Sequence[Array]) -> list[Array]:
                return compact(backward.finish(signature.structure.unflatten(state)))

            def batch(mapped: Flags, *values: Array) -> Batched:
                rows, seeds = batch_size(values, mapped), slice(len(there), len(there) + len(start))
                state = signature.structure.unflatten(map_all(rows, values[seeds], mapped[seeds]))
                found = _batched_vjp(body, rows, values, mapped, backward.active, state[0])
                return found, [True] * len(found)

            if residuals is not None and kept is taped.kept:
                found = finish(_run_backward(closure.program, len(start), back, residuals))
            else:
                # A program can't hold a stack of unknown height, so one operation goes both ways.
                types = [x.type for x in compact(only(args, backward.active))]
                found = list(callback(there_and_back, [*there, *back], types, batch))
            return spread(found, backward.active)

        with interpreter.set(below):
            taped = TapedStep(body, (count, 0), needed)
            if below.bottom is not EVALUATE:
                return self.results(*args, body=body), vjp
            carry, residuals = _run_forward(
                taped.keeping(taped.kept), count, [*args, *taped.hidden]
            )
            return [alias(x, weak=t.weak) for x, t in zip(carry, body.input_types)], vjp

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


def _batched_vjp(
    body: Program,
    rows: int,
    args: Sequence[Array],
    mapped: Flags,
    needed: Flags,
    seeds: Derivatives,
) -> list[Array]:
    """Each row's own gradient is that of the batched loop, once the rows share no input."""
    args, mapped = args[: len(needed)], mapped[: len(needed)]
    args, flags = map_as(needed, rows, args, mapped), [a or b for a, b in zip(needed, mapped)]

    def loop(*args: Array) -> list[Array]:
        return map_all(rows, *_batch(flags, *args, body=body))

    return compact(only(or_zeros(pull_back(loop, args, needed, seeds), args), needed))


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
