"""`switch` traces every branch, and runs only the one that an index chooses.

The operation takes the index, then each branch's own inputs, one branch after another.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from refnn.backends.program import Program
from refnn.core.array import Array, as_array, read_variables
from refnn.core.autodiff import pull_back
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params
from refnn.core.operation import Derivatives, Flags
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.ops.elementwise import zeros
from refnn.transforms.batching import Batched, batch_size, batch_type, map_all, map_as, run_batched
from refnn.transforms.callback import Control
from refnn.transforms.control.bodies import as_integer, as_operands, check_same
from refnn.transforms.control.call import call_op
from refnn.transforms.control.dataflow import mapped_outputs, moving_outputs
from refnn.transforms.control.masking import may_raise, run_masked, select
from refnn.transforms.control.residuals import reached
from refnn.transforms.flags import cut, filled
from refnn.transforms.jvp import push_forward
from refnn.transforms.trace import Closure, Trace

T = TypeVar("T")
Branches: TypeAlias = tuple[Program, ...]


def cond(pred: ArrayLike, true_fun: Function, false_fun: Function, *operands: PyTree) -> PyTree:
    """Return `true_fun(*operands)` if the scalar `pred` is nonzero, else `false_fun(*operands)`."""
    if pred is None or isinstance(pred, list | tuple) or (pred := as_array(pred)).shape:
        raise TypeError(
            f"The predicate of cond must be one boolean or number, not "
            f"{getattr(pred, 'type', pred)}. Reduce it with `.any()` or `.all()`, or choose "
            "element by element with `where`."
        )
    # The first branch runs if the index is zero.
    false = ~pred if pred.dtype == bool else pred == 0
    return _switch("cond", false, [true_fun, false_fun], operands)


def switch(index: ArrayLike, branches: Sequence[Function], *operands: PyTree) -> PyTree:
    """Return `branches[index](*operands)`, for an integer scalar that is clamped to their range."""
    if not (branches := list(branches)):
        raise ValueError("switch needs at least one branch, but got none.")
    return _switch("switch", as_integer("The index of switch", index), branches, operands)


def _switch(
    name: str, index: Array, functions: Sequence[Function], operands: PyTree = ()
) -> PyTree:
    if not all(map(callable, functions)):
        raise TypeError(f"The branches of {name} must be functions, but they are {functions}.")
    operands = as_operands(operands)
    traced = [Trace().run(lambda f=f: read_variables(f(*operands)), ()) for f in functions]
    cells = list({cell: None for closure in traced for cell in closure.writes})

    def writing_all(closure: Closure) -> PyTree:
        for cell in cells:  # so that every branch has the same outputs, in the same order
            cell.set(cell.get())
        result = closure()
        for cell in cells:  # a state entry that any branch sets goes on as an array
            cell.set(read_variables(cell.get()))
        return result

    if cells:
        traced = [Trace().run(functools.partial(writing_all, closure), ()) for closure in traced]
    first, what = traced[0], f"One branch of {name} gives {{}} and another {{}}"
    for other in traced[1:]:
        check_same(what, None, first.result, other.result)
        for cell in cells:
            check_same(what, cell, first.writes[cell], other.writes[cell])
    inputs = [x for closure in traced for x in closure.hidden_inputs()]
    branches = tuple(closure.program for closure in traced)
    return first.finish(switch_op.results(index, *inputs, branches=branches))


def by_branch(values: Sequence[T], branches: Branches) -> list[list[T]]:
    return cut(values, *(len(branch.inputs) for branch in branches[:-1]))


def clamped(index: int, branches: Branches) -> int:
    return min(max(index, 0), len(branches) - 1)


def _types(*_: ArrayType, branches: Branches) -> list[ArrayType]:
    columns = zip(*(branch.output_types for branch in branches), strict=True)
    return [types[0]._replace(weak=all(t.weak for t in types)) for types in columns]


def _definition(index: Array, *inputs: Array, branches: Branches) -> list[Array]:
    chosen = clamped(int(index), branches)
    return branches[chosen](*by_branch(inputs, branches)[chosen])


def _any(each: Sequence[Flags]) -> list[bool]:
    return list(map(any, zip(*each, strict=True)))


class _Switch(Control):
    def push_forward(
        self, args: Sequence[Array], tangents: Derivatives, params: Params
    ) -> tuple[Sequence[Array], Derivatives]:
        branches: Branches = params["branches"]
        parts = list(
            zip(branches, by_branch(args[1:], branches), by_branch(tangents[1:], branches))
        )
        wanted = _any([moving_outputs(b, [t is not None for t in ts]) for b, _, ts in parts])

        def forward(branch: Program, inputs: Sequence[Array], tangents: Derivatives) -> PyTree:
            results, found = push_forward(branch, inputs, tangents)
            return results, filled(found, results, wanted)

        results, found = _switch("switch", args[0], [functools.partial(forward, *p) for p in parts])
        return results, found


def _vjp(
    cotangents: Derivatives,
    results: Sequence[Array],
    args: Sequence[Array],
    needed: Flags,
    branches: Branches,
) -> Derivatives:
    index, *inputs = args

    def backward(chosen: int) -> Derivatives:
        def run(*inputs: Array) -> list[Array]:
            return branches[chosen](*by_branch(inputs, branches)[chosen])

        return pull_back(run, inputs, needed[1:], cotangents)

    # An input that no cotangent reaches must get None: zeros could meet an infinite slope.
    walks = [Trace().run(functools.partial(backward, i), ()) for i in range(len(branches))]
    wanted = _any(list(map(reached, walks)))
    functions = [lambda walk=walk: filled(walk(), inputs, wanted) for walk in walks]
    return [None, *_switch("switch", index, functions)]


def _batch(mapped: Flags, *args: Array, branches: Branches) -> Batched:
    index, rows = args[0], batch_size(args, mapped)
    parts = list(zip(branches, by_branch(args[1:], branches), by_branch(mapped[1:], branches)))
    if not mapped[0]:
        runs = [functools.partial(run_batched, *part) for part in parts]
        wanted = _any([mapped_outputs(branch, rows, flags) for branch, _, flags in parts])
        functions = [lambda run=run: map_as(wanted, rows, *run()) for run in runs]
        return _switch("switch", index, functions), wanted

    types = [batch_type(t, rows) for t in _types(branches=branches)]

    def skip() -> list[Array]:
        return list(map(zeros, types))

    def selected(masked: bool) -> list[Array]:
        results = skip()
        for i, (branch, inputs, flags) in enumerate(parts if rows else ()):
            taken = _taken(index, i, len(branches))
            if masked:
                run = functools.partial(run_masked, branch, taken, inputs, flags)
                found = _switch("switch", taken.any(), [skip, run])
            else:
                found = map_all(rows, *run_batched(branch, inputs, flags))
            results = [select(taken, *pair) for pair in zip(found, results)] if i else found
        return results

    if any(map(may_raise, branches)):
        return selected(masked=True), [True] * len(types)
    # Then only derivatives need the masks.
    both = Trace().run(lambda: [selected(masked=True), selected(masked=False)], ())
    body, shortcut = (
        both.program.replace(outputs=tuple(outputs)).pruned()
        for outputs in cut(both.program.outputs, len(types))
    )
    return call_op.results(*both.captured, body=body, shortcut=shortcut), [True] * len(types)


def _taken(index: Array, i: int, count: int) -> Array:
    """Say which rows take branch `i`. The index may be a boolean."""
    if index.dtype == bool:
        return index if i else ~index
    return ((index <= i) | (i == count - 1)) & ((index >= i) | (i == 0))


switch_op = _Switch("switch", _types, _vjp, batch=_batch, definition=_definition)
