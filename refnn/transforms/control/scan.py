"""`scan` runs a body once for each row of its inputs, handing a carry from step to step.

The operation takes (carry, inputs, constants) and returns (last carry, stacked outputs). Each of
its rules is another scan.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from refnn import ops, tree
from refnn.backends.program import Program
from refnn.core.array import Array, flatten_arrays, read_variables
from refnn.core.dtypes import ArrayType
from refnn.core.errors import ShapeError
from refnn.core.interpreter import Interpreter, Params, interpreter
from refnn.core.operation import Derivative, Derivatives, Flags
from refnn.core.typing import Function, PyTree
from refnn.ops.elementwise import zeros
from refnn.transforms.batching import Batched, batch_size, batch_type, map_as, run_batched
from refnn.transforms.callback import Control
from refnn.transforms.control.bodies import as_arrays, trace_loop
from refnn.transforms.control.dataflow import settle_mapped, settle_moving
from refnn.transforms.control.residuals import BackwardStep, Counts, State, TapedStep
from refnn.transforms.flags import cut, filled, only
from refnn.transforms.jvp import push_forward
from refnn.transforms.vmap import vmap


def scan(
    f: Function, init: PyTree, xs: PyTree = None, length: int | None = None, reverse: bool = False
) -> tuple[PyTree, PyTree]:
    """Return the last carry and the stacked outputs of `carry, y = f(carry, x)`."""
    inputs, structure = flatten_arrays(xs)
    length = scan_length(inputs, length)
    xs = structure.unflatten(inputs)
    loop = trace_loop("scan", lambda carry, x: as_pair(f(carry, x)), read_variables(init), xs)

    def run(body: Program, carry: list[Array], constants: list[Array]) -> Sequence[Array]:
        params = dict(counts=(len(carry), len(inputs)), length=length, reverse=bool(reverse))
        return scan_op.results(*carry, *inputs, *constants, body=body, **params)

    return loop.run(run)


def map_by(scan: Function, f: Function, xs: PyTree, batch_size: int | None = None) -> PyTree:
    """Stack `f(x)` for each row of `xs`. With batches, `scan` takes those and `vmap` their rows."""
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, xs)[1]
    if batch_size < 0:
        raise ValueError(f"The batch_size of map can't be negative, but it is {batch_size}.")
    xs = as_arrays(xs)
    length = scan_length(xs, None)
    if not 0 < batch_size < length:
        return vmap(f)(xs)
    steps = length // batch_size
    whole = steps * batch_size
    batches = tree.map(lambda x: x[:whole].reshape(steps, batch_size, *x.shape[1:]), xs)
    ys = tree.map(lambda y: y.reshape(whole, *y.shape[2:]), map_by(scan, vmap(f), batches))
    if whole == length:
        return ys
    left_over = vmap(f)(tree.map(lambda x: x[whole:], xs))
    return tree.map(lambda *parts: ops.concatenate(*parts, axis=0), ys, left_over)


def scan_length(xs: PyTree, length: int | None) -> int:
    """Return the number of steps. ValueError unless `length` and all of `xs` agree on it."""
    arrays = flatten_arrays(xs)[0]
    lengths = {x.shape[:1] for x in arrays}
    if length is not None:
        lengths.add((operator.index(length),))
    if len(lengths) != 1 or min(lengths) < (0,):
        raise ShapeError(
            f"scan needs one number of steps, from `length` or the first axis of every input, but "
            f"length is {length} and the inputs are [{', '.join(str(x.type) for x in arrays)}]."
        )
    return lengths.pop()[0]


def as_pair(result: PyTree) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The body of scan must return (carry, output), not {result!r}. The output may be None."
        )
    return result[0], result[1]


def _types(
    *_: ArrayType, body: Program, counts: Counts, length: int, reverse: bool
) -> list[ArrayType]:
    carry, outputs = cut(body.output_types, counts[0])
    return [*carry, *(batch_type(y, length) for y in outputs)]


def _definition(
    *args: Array, body: Program, counts: Counts, length: int, reverse: bool
) -> list[Array]:
    carry, inputs, constants = cut(args, *counts)
    stacks = [[zeros(batch_type(y, 0))] for y in body.output_types[counts[0] :]]
    direction = -1 if reverse else 1
    for i in range(length)[::direction]:
        carry, outputs = cut(body(*carry, *[x[i] for x in inputs], *constants), counts[0])
        for stack, y in zip(stacks, outputs, strict=True):
            stack.append(y[None])
    return [*carry, *(ops.concatenate(*stack[::direction], axis=0) for stack in stacks)]


class _Scan(Control):
    def record(
        self, below: Interpreter, args: Sequence[Array], needed: Flags, params: Params
    ) -> tuple[Sequence[Array], Derivative]:
        body, counts = params["body"], params["counts"]
        length, reverse = params["length"], params["reverse"]
        _, inputs, constants = cut(args, *counts)

        def run(kept: Sequence[int]) -> tuple[list[Array], dict[int, Array]]:
            found = self.results(*args, *taped.hidden, **{**params, "body": taped.keeping(kept)})
            results, stacks = cut(found, len(body.outputs))
            return results, dict(zip(kept, stacks, strict=True))

        def vjp(cotangents: Derivatives, *_: object, **__: object) -> Derivatives:
            if length == 0:
                return cotangents[: counts[0]]
            backward = BackwardStep(taped, cotangents)
            # Only a rule that reads more for fewer cotangents needs the loop to run again.
            at_hand = stacks if stacks.keys() >= set(backward.kept) else run(backward.kept)[1]
            invariants = taped.invariants(backward.walk, constants)
            used = set(taped.uses(backward.walk))
            read = only(inputs, [i in used for i in taped.rows])

            def step(state: State, at: PyTree) -> tuple[State, Derivatives]:
                outputs, rows, kept = at
                return backward(state, outputs, rows, kept | invariants)

            steps = list(cotangents[counts[0] :]), read, {i: at_hand[i] for i in backward.kept}
            return backward.finish(*scan(step, backward.start, steps, length, not reverse))

        with interpreter.set(below):
            taped = TapedStep(body, counts, needed)
            results, stacks = run(taped.kept)
        return results, vjp

    def push_forward(
        self, args: Sequence[Array], tangents: Derivatives, params: Params
    ) -> tuple[Sequence[Array], Derivatives]:
        body, counts = params["body"], params["counts"]
        (init, inputs, constants), moving = cut(args, *counts), cut(tangents, *counts)
        carried = settle_moving(body, counts[0], tangents)

        def step(carry: PyTree, rows: PyTree) -> PyTree:
            ys, ts = push_forward(
                body, [*carry[0], *rows[0], *constants], [*carry[1], *rows[1], *moving[2]]
            )
            (new, outputs), (of_new, of_outputs) = cut(ys, counts[0]), cut(ts, counts[0])
            return (new, filled(of_new, new, carried)), (outputs, of_outputs)

        start = init, filled(moving[0], init, carried)
        carry, outputs = scan(step, start, (inputs, moving[1]), params["length"], params["reverse"])
        return [*carry[0], *outputs[0]], [*carry[1], *outputs[1]]


def _batch(
    mapped: Flags, *args: Array, body: Program, counts: Counts, length: int, reverse: bool
) -> Batched:
    size = batch_size(args, mapped)
    (init, inputs, constants), flags = cut(args, *counts), cut(mapped, *counts)
    carried = settle_mapped(body, size, flags[0], mapped[counts[0] :])
    output_flags: list[bool] = []

    def step(carry: list[Array], rows: list[Array]) -> PyTree:
        given = [*carried, *mapped[counts[0] :]]
        results, found = run_batched(body, [*carry, *rows, *constants], given)
        carry, outputs = cut(results, counts[0])
        carry_flags, output_flags[:] = cut(found, counts[0])
        return map_as(carried, size, carry, carry_flags), outputs

    def swapped(arrays: Sequence[Array], flags: Flags) -> list[Array]:
        return [x.swapaxes(0, 1) if flag else x for x, flag in zip(arrays, flags, strict=True)]

    start = map_as(carried, size, init, flags[0])
    carry, outputs = scan(step, start, swapped(inputs, flags[1]), length, reverse)
    return [*carry, *swapped(outputs, output_flags)], [*carried, *output_flags]


scan_op = _Scan("scan", _types, batch=_batch, definition=_definition)
