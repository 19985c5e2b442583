"""`while_loop` runs a body for as long as a condition holds.

The operation's carry begins with the condition's latest answer and a count of the steps, which is
what lets it be differentiated afterwards.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn import tree
from refnn.backends.interface import Backend, Buffer
from refnn.control.batching import Batched, count_rows, map_as, run_batched
from refnn.control.bodies import Control, Flags, check_carry, compiled, cut, trace_loop
from refnn.control.scanning import BackwardStep, row_by_row, scan, settle_mapped
from refnn.core.array import Array, as_array
from refnn.core.autodiff import pull_back
from refnn.core.errors import ShapeError
from refnn.core.interceptors import Function
from refnn.core.operation import Cotangents
from refnn.core.program import Program
from refnn.core.signature import Signature


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Return `value` after `while cond_fun(value): value = body_fun(value)`."""

    def ask(value: Any) -> Array:
        answer = cond_fun(value)
        arrays, signature = Signature.split(answer)
        if signature.structure != tree.structure(0) or arrays[0].shape or arrays[0].dtype != bool:
            raise ShapeError(
                f"The condition of while_loop must return one boolean, not {signature}. Compare, "
                "and reduce with `.any()` or `.all()`."
            )
        return arrays[0]

    def step(carry: Any, _: None) -> Any:
        value = body_fun(carry[2])
        check_carry("while_loop", carry[2], value)  # so that an error shows the value alone
        return (ask(value), carry[1] + 1, value), None

    init_val = tree.map(as_array, init_val)
    start = ask(init_val), jnp.zeros((), np.int32), init_val
    loop = trace_loop("while_loop", step, start, Signature.split(None)[1])
    arrays, structure = tree.flatten(init_val)
    cast = loop.carry[2 : 2 + len(arrays)]
    if any(new.dtype != old.dtype for new, old in zip(cast, arrays)):  # it may have rounded
        loop.carry[0] = ask(structure.unflatten(cast))
    return loop.finish(while_op.results(*loop.carry, *loop.constants, body=loop.body))[0][2]


def fori_loop(lower: Array, upper: Array, steps: int | None, body_fun: Function, value: Any) -> Any:
    """Count from `lower` to `upper`, with a scan if the number of `steps` is known."""

    def step(carry: Any) -> Any:
        value = body_fun(*carry)
        check_carry("fori_loop", carry[1], value)
        return carry[0] + 1, value

    if steps is None:
        return while_loop(lambda carry: carry[0] < upper, step, (lower, value))[1]
    return scan(lambda carry, _: (step(carry), None), (lower, value), None, max(steps, 0))[0][1]


def _run(backend: Backend, *buffers: Buffer, body: Program) -> Sequence[Buffer]:
    carry, constants = cut(buffers, len(body.outputs))
    while backend.to_host(carry[0]):
        carry = list(compiled(body, backend)(*carry, *constants))
    return carry


def _repeat(times: Array, step: Function, init: Any) -> Any:
    """Count down from `times`, calling `value = step(steps left after this one, value)`."""
    return while_loop(
        lambda s: s[0] > 0, lambda s: (s[0] - 1, step(s[0] - 1, s[1])), (times, init)
    )[1]


def _vjp(
    cotangents: Cotangents,
    results: Sequence[Array],
    args: Sequence[Array],
    needed: Flags,
    body: Program,
) -> Cotangents:
    count, steps = len(results), results[1] - args[1]
    if not steps.traced:  # now that the loop has run, it is a scan

        def as_scan(*args: Array) -> Any:
            return scan(
                lambda c, _: (body(*c, *args[count:]), None), list(args[:count]), None, int(steps)
            )[0]

        return pull_back(as_scan, args, needed, cotangents)

    # A program can't set aside room for an unknown number of carries, so each is computed afresh.
    init, constants = cut(args, count)
    backward = BackwardStep(body, (count, 0), needed, cotangents)

    def step(earlier: Array, state: Any) -> Any:
        carry = _repeat(earlier, lambda _, carry: body(*carry, *constants), init)
        return backward(state, [*carry, *constants], [])[0]

    carry, sums = _repeat(steps, step, backward.start)
    return [*carry, *sums]


def _batch(mapped: Flags, *args: Array, body: Program) -> Batched:
    count, rows = len(body.outputs), count_rows(args, mapped)
    carried = settle_mapped(body, rows, mapped[:count], mapped[count:])
    if carried[0]:  # the rows stop at different times
        return row_by_row(while_op, mapped, args, body=body)

    def step(carry: list[Array]) -> list[Array]:
        found = run_batched(body, [*carry, *args[count:]], [*carried, *mapped[count:]])
        return map_as(carried, rows, *found)

    start = map_as(carried, rows, args[:count], mapped[:count])
    return while_loop(lambda carry: carry[0], step, start), carried


while_op: Control = Control(
    "while", lambda *_, body: body.input_types[: len(body.outputs)], _run, _vjp, _batch
)
