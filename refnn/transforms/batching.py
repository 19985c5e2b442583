"""Batching replays a program on many rows at once, with each operation's `batch` rule.

A *mapped* value has a leading batch axis, with a row for each call. The others are shared by all
rows, and what is computed from shared values alone is computed once.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias, cast

from refnn import ops
from refnn.backends.program import Program, Step
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params
from refnn.core.operation import Flags, Operation
from refnn.ops.elementwise import zeros
from refnn.transforms.callback import Callback, Control, Flat, callback
from refnn.transforms.trace import Equation, Trace

Batched: TypeAlias = tuple[Sequence[Array], Flags]


def run_batched(program: Program, args: Sequence[Array], mapped: Flags) -> Batched:
    """Return the program's outputs, and which of them are mapped."""

    def apply(step: Step, inputs: list[tuple[Array, bool]]) -> list[tuple[Array, bool]]:
        equation = cast(Equation, step.kernel)
        arrays, flags = [x for x, _ in inputs], [m for _, m in inputs]
        found = equation.run(_apply, equation.op, arrays, flags, step.params)
        return list(zip(*found, strict=True))

    outputs = program.evaluate(apply, list(zip(args, mapped, strict=True)))
    return [y for y, _ in outputs], [flag for _, flag in outputs]


def call_batched(function: Flat, args: Sequence[Array], mapped: Flags) -> Batched:
    """Like `run_batched`, for a pure function of flat arrays."""
    closure = Trace().run(function, list(map(row_type, args, mapped)))
    hidden = closure.hidden_inputs()
    return run_batched(closure.program, [*args, *hidden], [*mapped, *[False] * len(hidden)])


def _apply(op: Operation, args: Sequence[Array], mapped: Flags, params: Params) -> Batched:
    if not any(mapped):
        results = op.results(*args, **params)
        return results, [False] * len(results)
    if isinstance(op, Callback) and params["batch"]:
        return cast(Batched, params["batch"](mapped, *args))
    if op.batch:
        result = op.batch(mapped, *args, **params)
        if not isinstance(result, Array):
            return cast(Batched, result)
        row = op.infer(*map(row_type, args, mapped), **params)
        if result.type[:2] != (wanted := batch_type(row, batch_size(args, mapped)))[:2]:
            raise TypeError(
                f"The `batch` rule of {op.name} returned {result.type}, where {wanted} is due: the "
                "batch axis first, and then one row's result."
            )
        return [result], [True]
    if op.definition and not isinstance(op, Control):
        return call_batched(lambda *row: op.expand(row, params), args, mapped)
    # The rule of last resort.
    one = op.infer(*map(row_type, args, mapped), **params)
    rows, types = batch_size(args, mapped), [one] if type(one) is ArrayType else one
    loop = row_by_row(functools.partial(op.results, **params), mapped, types)
    stacked = callback(loop, args, [batch_type(t, rows) for t in types]) if rows else loop(*args)
    return stacked, [True] * len(types)


def row_by_row(function: Flat, mapped: Flags, types: Sequence[ArrayType]) -> Flat:
    """Return a loop that stacks what `function` gives for each row, which has these types."""

    def loop(*args: Array) -> list[Array]:
        rows = range(batch_size(args, mapped))
        found = [function(*[x[i] if m else x for x, m in zip(args, mapped)]) for i in rows]
        stacked = [ops.concatenate(*[y[None] for y in ys], axis=0) for ys in zip(*found)]
        return stacked or [zeros(batch_type(t, 0)) for t in types]

    return loop


def row_type(x: Array, mapped: bool = True) -> ArrayType:
    return x.type.with_shape(x.shape[1:]) if mapped else x.type


def batch_type(row: ArrayType, rows: int) -> ArrayType:
    return row.with_shape((rows, *row.shape))


def batch_size(args: Sequence[Array], mapped: Flags) -> int:
    return len(args[list(mapped).index(True)])


def map_as(wanted: Flags, rows: int, values: Sequence[Array], mapped: Flags) -> list[Array]:
    """Repeat each shared value that is `wanted` mapped."""
    return [
        ops.broadcast(x, shape=(rows, *x.shape)) if want and not has else x
        for want, x, has in zip(wanted, values, mapped, strict=True)
    ]


def map_all(rows: int, values: Sequence[Array], mapped: Flags) -> list[Array]:
    return map_as([True] * len(values), rows, values, mapped)
