"""`switch` traces every branch, and runs only the one that an index chooses.

The operation takes the index, then each branch's own inputs, one branch after another.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from refnn import numpy as jnp
from refnn.backends.interface import Backend, Buffer
from refnn.control.batching import Batched, count_rows, map_as, run_batched
from refnn.control.bodies import Control, Flags, check_same, compiled, cut, dry_run, reached
from refnn.control.scanning import row_by_row
from refnn.core.array import Array, read_variables
from refnn.core.autodiff import pull_back
from refnn.core.dtypes import ArrayType
from refnn.core.interceptors import Function
from refnn.core.operation import Cotangents
from refnn.core.program import Program
from refnn.core.trace import Closure, Trace

T = TypeVar("T")
Branches = tuple[Program, ...]


def switch(index: Array, functions: Sequence[Function], name: str = "switch") -> Any:
    """Return `functions[index]()`, for an integer scalar that is clamped to their range."""
    traced = [Trace().run(function, ()) for function in functions]
    cells = list({cell: None for closure in traced for cell in closure.writes})

    def writing_all(closure: Closure) -> Any:
        for cell in cells:  # so that every branch has the same outputs, in the same order
            cell.set(cell.get())
        result = closure()
        for cell in cells:  # a state entry that any branch sets goes on as an array
            cell.set(read_variables(cell.get()))
        return result

    first, *others = closures = [Trace().run(functools.partial(writing_all, c), ()) for c in traced]
    what = f"One branch of {name} gives {{}} and another {{}}"
    for other in others:
        check_same(what, None, first.result, other.result)
        for cell in cells:
            check_same(what, cell, first.writes[cell], other.writes[cell])
    inputs = [x for closure in closures for x in closure.hidden_inputs()]
    branches = tuple(closure.program for closure in closures)
    return first.finish(switch_op.results(index, *inputs, branches=branches))


def _by_branch(values: Sequence[T], branches: Branches) -> list[list[T]]:
    return cut(values, *(len(branch.inputs) for branch in branches[:-1]))


def _types(*_: ArrayType, branches: Branches) -> list[ArrayType]:
    columns = zip(*(branch.output_types for branch in branches), strict=True)
    return [types[0]._replace(weak=all(t.weak for t in types)) for types in columns]


def _run(backend: Backend, index: Buffer, *buffers: Buffer, branches: Branches) -> Sequence[Buffer]:
    chosen = min(max(int(backend.to_host(index)), 0), len(branches) - 1)
    return compiled(branches[chosen], backend)(*_by_branch(buffers, branches)[chosen])


def _vjp(
    cotangents: Cotangents,
    results: Sequence[Array],
    args: Sequence[Array],
    needed: Flags,
    branches: Branches,
) -> Cotangents:
    index, *inputs = args
    seeded = [g is not None for g in cotangents]
    parts = zip(branches, _by_branch(needed[1:], branches), strict=True)
    wanted = [flag for branch, own in parts for flag in reached(branch, own, seeded)]

    def backward(chosen: int) -> Cotangents:
        def run(*inputs: Array) -> list[Array]:
            return branches[chosen](*_by_branch(inputs, branches)[chosen])

        found = pull_back(run, inputs, wanted, cotangents)
        return [
            jnp.zeros_like(x) if need and g is None else g
            for g, x, need in zip(found, inputs, wanted, strict=True)
        ]

    return [None, *switch(index, [functools.partial(backward, i) for i in range(len(branches))])]


def _batch(mapped: Flags, *args: Array, branches: Branches) -> Batched:
    if mapped[0]:  # computing every branch and selecting would raise the errors of those not taken
        return row_by_row(switch_op, mapped, args, branches=branches)
    parts = zip(branches, _by_branch(args[1:], branches), _by_branch(mapped[1:], branches))
    runs = [functools.partial(run_batched, *part) for part in parts]
    each = [dry_run(lambda run=run: run()[1], ()) for run in runs]
    wanted, rows = list(map(any, zip(*each, strict=True))), count_rows(args, mapped)
    return switch(args[0], [lambda run=run: map_as(wanted, rows, *run()) for run in runs]), wanted


switch_op: Control = Control("switch", _types, _run, _vjp, _batch)
