"""Batching replays a program on many rows at once, with each operation's `batch` rule.

A *mapped* value has a leading axis of rows. The others are shared by all rows, and what is
computed from shared values alone is computed once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from refnn import ops
from refnn.control.bodies import Flags
from refnn.core.array import Array
from refnn.core.autodiff import or_zeros
from refnn.core.custom import Backward, CustomRule, custom_call
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params
from refnn.core.operation import Operation
from refnn.core.program import Program
from refnn.core.remat import remat, remat_call
from refnn.core.trace import Trace
from refnn.core.watching import at

Batched = tuple[Sequence[Array], Flags]


def run_batched(program: Program, args: Sequence[Array], mapped: Flags) -> Batched:
    """Return the program's outputs, and which of them are mapped."""
    values = dict(zip(program.inputs, zip(args, mapped, strict=True), strict=True))
    for (op, params, inputs, outputs), dying in zip(program.equations, program.last_uses):
        apply = at(program.sites.get(outputs), _apply)
        results = apply(op, [values[i][0] for i in inputs], [values[i][1] for i in inputs], params)
        values.update(zip(outputs, zip(*results, strict=True), strict=True))
        for i in dying:
            del values[i]
    return [values[i][0] for i in program.outputs], [values[i][1] for i in program.outputs]


def call_batched(function: Callable[..., Any], args: Sequence[Array], mapped: Flags) -> Batched:
    """Like `run_batched`, for a pure function of flat arrays."""
    closure = Trace().run(function, list(map(row_type, args, mapped)))
    hidden = closure.hidden_inputs()
    return run_batched(closure.program, [*args, *hidden], [*mapped, *[False] * len(hidden)])


def _apply(op: Operation, args: Sequence[Array], mapped: Flags, params: Params) -> Batched:
    if not any(mapped):
        results = op.results(*args, **params)
        return results, [False] * len(results)
    if rule := op.batch or _CALL_RULES.get(op):
        result = rule(mapped, *args, **params)
        return ([result], [True]) if isinstance(result, Array) else result
    if op.definition:
        return call_batched(lambda *row: op.expand(row, params), args, mapped)
    from refnn.control.scanning import row_by_row  # not above, since `scan` needs this module

    return row_by_row(op, mapped, args, **params)


def row_type(x: Array, mapped: bool = True) -> ArrayType:
    return x.type.with_shape(x.shape[1:]) if mapped else x.type


def count_rows(args: Sequence[Array], mapped: Flags) -> int:
    return len(args[list(mapped).index(True)])


def map_as(wanted: Flags, rows: int, values: Sequence[Array], mapped: Flags) -> list[Array]:
    """Repeat each shared value that is `wanted` mapped."""
    return [
        ops.broadcast(x, shape=(rows, *x.shape)) if want and not has else x
        for want, x, has in zip(wanted, values, mapped, strict=True)
    ]


def _remat_rows(mapped: Flags, *args: Array, body: Program) -> Batched:
    flags: list[bool] = []

    def batched(*args: Array) -> Sequence[Array]:
        results, flags[:] = run_batched(body, args, mapped)
        return results

    return remat(batched)(*args), flags


def _custom_rows(mapped: Flags, *args: Array, rule: CustomRule, body: Program) -> Batched:
    rows, count = count_rows(args, mapped), rule.arity

    def all_mapped(values: Sequence[Array], flags: Flags) -> list[Array]:
        return map_as([True] * len(values), rows, values, flags)

    def for_each_row(function: Callable[..., Any], *xs: Array) -> list[Array]:
        return all_mapped(*call_batched(function, xs, [True] * len(xs)))

    def backward_row(*row: Array) -> list[Array]:
        return or_zeros(rule.forward(*row[:count])[1](row[count:]), row[:count])

    def forward(*xs: Array) -> tuple[Any, Backward]:
        ys = for_each_row(lambda *row: rule.forward(*row)[0], *xs)
        return ys, lambda gs: for_each_row(backward_row, *xs, *or_zeros(gs, ys))

    def primal(*xs: Array) -> list[Array]:
        return all_mapped(
            *run_batched(body, [*xs, *args[count:]], [True] * count + [*mapped[count:]])
        )

    # A shared argument is repeated, so that the rule's cotangents for it get summed over the rows.
    results = CustomRule(rule.name, count, forward).call(
        primal, all_mapped(args[:count], mapped[:count])
    )
    return results, [True] * len(results)


_CALL_RULES: dict[Operation, Callable[..., Batched]] = {
    remat_call: _remat_rows,
    custom_call: _custom_rows,
}
