"""`scan` runs a body once for each row of its inputs, handing a carry from step to step.

The operation takes (carry, inputs, constants) and returns (last carry, stacked outputs). Its
gradient is another scan, backward, that recomputes each step from the carry that entered it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn import ops
from refnn.backends.interface import Backend, Buffer
from refnn.control.batching import Batched, count_rows, map_as, row_type, run_batched
from refnn.control.bodies import Control, Flags, compiled, cut, dry_run, reached, settle, trace_loop
from refnn.core.array import Array, flatten_arrays
from refnn.core.autodiff import pull_back
from refnn.core.dtypes import ArrayType, is_float
from refnn.core.errors import ShapeError
from refnn.core.interceptors import Function
from refnn.core.operation import Cotangents, Operation
from refnn.core.program import Program
from refnn.core.signature import Signature


def scan(
    f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Return the last carry and the stacked outputs of `carry, y = f(carry, x)`."""
    inputs, structure = flatten_arrays(xs)
    length = scan_length(xs, length)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        return as_pair(f(carry, x))

    loop = trace_loop("scan", step, init, Signature(structure, tuple(map(row_type, inputs))))
    counts = len(loop.carry), len(inputs)
    args = *loop.carry, *inputs, *loop.constants
    return loop.finish(
        scan_op.results(*args, body=loop.body, counts=counts, length=length, reverse=bool(reverse))
    )


def scan_length(xs: Any, length: int | None) -> int:
    """Return the number of steps. ValueError unless `length` and all of `xs` agree on it."""
    arrays = flatten_arrays(xs)[0]
    lengths = {x.shape[:1] for x in arrays} | (
        set() if length is None else {(operator.index(length),)}
    )
    if len(lengths) != 1 or min(lengths) < (0,):
        raise ShapeError(
            f"scan needs one number of steps, from `length` or the first axis of every input, but "
            f"length is {length} and the inputs are [{', '.join(str(x.type) for x in arrays)}]."
        )
    return lengths.pop()[0]


def as_pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The body of scan must return (carry, output), not {result!r}. The output may be None."
        )
    return result[0], result[1]


def _types(
    *_: ArrayType, body: Program, counts: tuple[int, int], length: int, reverse: bool
) -> list[ArrayType]:
    carry, outputs = cut(body.output_types, counts[0])
    return [*carry, *(y.with_shape((length, *y.shape)) for y in outputs)]


def _run(
    backend: Backend,
    *buffers: Buffer,
    body: Program,
    counts: tuple[int, int],
    length: int,
    reverse: bool,
) -> list[Buffer]:
    carry, inputs, constants = cut(buffers, *counts)
    row_types, output_types = cut(body.input_types, *counts)[1], body.output_types[counts[0] :]
    if length == 0:
        return [
            *carry,
            *(backend.from_host(np.empty((0, *y.shape), y.dtype)) for y in output_types),
        ]
    step = compiled(body, backend)
    take, reshape, join = (op.kernel(backend) for op in (ops.slice, ops.reshape, ops.concatenate))
    whole = [tuple(map(range, t.shape)) for t in row_types]
    outputs: list[list[Buffer]] = [[] for _ in output_types]
    direction = -1 if reverse else 1
    for i in range(length)[::direction]:
        rows = [
            reshape(take(x, ranges=(range(i, i + 1), *rest)), shape=t.shape)
            for x, rest, t in zip(inputs, whole, row_types, strict=True)
        ]
        results = step(*carry, *rows, *constants)
        carry = list(results[: counts[0]])
        for stack, y, t in zip(outputs, results[counts[0] :], output_types, strict=True):
            stack.append(reshape(y, shape=(1, *t.shape)))
    return [*carry, *(join(*stack[::direction], axis=0) for stack in outputs)]


class BackwardStep:
    """One step of any loop's gradient. Its state is the carry's cotangents and constants' sums."""

    def __init__(
        self, body: Program, counts: tuple[int, int], needed: Flags, cotangents: Cotangents
    ) -> None:
        self.body, self.counts = body, counts
        _, inputs, constants = cut(needed, *counts)
        self.needed = [
            *(is_float(t.dtype) for t in body.input_types[: counts[0]]),
            *inputs,
            *constants,
        ]
        last, outputs = cut([g is not None for g in cotangents], counts[0])

        carried = settle(last, lambda flags: reached(body, self.needed, [*flags, *outputs]))
        self.active = carried + reached(body, self.needed, carried + outputs)[counts[0] :]
        self.start = self._split([*cotangents[: counts[0]], *[None] * (len(needed) - counts[0])])[0]

    def _split(self, found: Cotangents) -> tuple[Any, Cotangents]:
        filled = [
            None if not active else jnp.zeros(t.shape, t.dtype) if g is None else g
            for g, active, t in zip(found, self.active, self.body.input_types, strict=True)
        ]
        carry, rows, constants = cut(filled, *self.counts)
        return (carry, constants), rows

    def __call__(self, state: Any, args: Sequence[Array], outputs: Cotangents) -> tuple[Any, Any]:
        """Return the next state, and the cotangents of this step's rows."""
        carry, sums = state
        found = pull_back(self.body, args, self.needed, [*carry, *outputs])
        (carry, constants), rows = self._split(found)
        return (carry, [g if g is None else g + total for g, total in zip(constants, sums)]), rows


def _vjp(
    cotangents: Cotangents,
    results: Sequence[Array],
    args: Sequence[Array],
    needed: Flags,
    body: Program,
    counts: tuple[int, int],
    length: int,
    reverse: bool,
) -> Cotangents:
    init, inputs, constants = cut(args, *counts)
    backward = BackwardStep(body, counts, needed, cotangents)

    def remember(carry: list[Array], rows: list[Array]) -> Any:
        return body(*carry, *rows, *constants)[: counts[0]], carry

    def step(state: Any, at: Any) -> Any:
        carry, rows, outputs = at
        return backward(state, [*carry, *rows, *constants], outputs)

    _, carries = scan(remember, init, inputs, length, reverse)
    steps = carries, inputs, list(cotangents[counts[0] :])
    (carry, sums), rows = scan(step, backward.start, steps, length, not reverse)
    return [*carry, *rows, *sums]


def settle_mapped(body: Program, rows: int, carry: Flags, others: Flags) -> list[bool]:
    """Say which of a loop's carry comes to depend on the rows."""

    def spread(flags: Flags) -> list[bool]:
        mapped = [*flags, *others]
        pairs = zip(body.input_types, mapped, strict=True)
        types = [t.with_shape((rows, *t.shape)) if flag else t for t, flag in pairs]
        return dry_run(lambda *args: run_batched(body, args, mapped)[1], types)

    return settle(carry, spread)


def _batch(
    mapped: Flags, *args: Array, body: Program, counts: tuple[int, int], length: int, reverse: bool
) -> Batched:
    size = count_rows(args, mapped)
    (init, inputs, constants), flags = cut(args, *counts), cut(mapped, *counts)
    carried = settle_mapped(body, size, flags[0], mapped[counts[0] :])
    output_flags: list[bool] = []

    def step(carry: list[Array], rows: list[Array]) -> Any:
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


scan_op = Control("scan", _types, _run, _vjp, _batch)


def row_by_row(op: Operation, mapped: Flags, args: Sequence[Array], **params: Any) -> Batched:
    """The batching rule of last resort: a loop over the rows."""

    def step(_: None, row: list[Array | None]) -> Any:
        merged = [shared if x is None else x for x, shared in zip(row, args, strict=True)]
        return None, list(op.results(*merged, **params))

    _, results = scan(
        step, None, [x if flag else None for x, flag in zip(args, mapped, strict=True)]
    )
    return results, [True] * len(results)
