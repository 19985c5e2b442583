"""A body is traced once, and then run as often as the data calls for.

The cells that it writes become explicit values: a loop carries them, and a branch returns them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from refnn import tree
from refnn.backends.program import Program
from refnn.core.array import Array, as_array, flatten_arrays, read_variables
from refnn.core.cell import Cell
from refnn.core.dtypes import accumulator
from refnn.core.errors import ShapeError
from refnn.core.identities import alias
from refnn.core.promotion import promote
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.ops.elementwise import to_dtype
from refnn.transforms.batching import row_type
from refnn.transforms.scalars import PythonScalar, as_plain, keep_whole
from refnn.transforms.signature import Signature
from refnn.transforms.trace import Closure, trace


def check_same(
    what: str, cell: Cell | None, first: Signature, second: Signature, dtypes: bool = True
) -> None:
    """Raise unless two trees agree in structure, shapes and dtypes. `what` has two `{}`."""
    if first.structure == second.structure and all(
        a.shape == b.shape and (a.dtype == b.dtype or not dtypes)
        for a, b in zip(first.types, second.types, strict=True)
    ):
        return
    if cell is None:
        repair = "Give both the same structure, shapes and dtypes, with `astype` if need be."
        raise ShapeError(f"{what.format(first, second)}. {repair}")
    raise ShapeError(
        f"{what.format(first, second)} for {cell.name!r}, where () means that it doesn't exist. "
        "Make each parameter and state entry beforehand, and keep its shape and dtype."
    )


class Loop(NamedTuple):
    """A step function, traced to a pure program.

    `body` maps (carry, rows, constants) to (carry, outputs). The carry ends with the cells.
    """

    body: Program
    carry: list[Array]
    constants: list[Array]
    cells: list[Cell]
    structure: tree.Structure  # of (carry, cells, outputs)

    def run(
        self, op: Callable[[Program, list[Array], list[Array]], Sequence[Array]]
    ) -> tuple[PyTree, PyTree]:
        """Return the last carry and the outputs of `op(body, carry, constants)`, and set the cells.

        What the body only hands on is a constant, which no step need keep or select.
        """
        count, inputs = len(self.carry), self.body.inputs
        moving = [i for i in range(count) if self.body.outputs[i] != inputs[i]]
        fixed = sorted(set(range(count)).difference(moving))
        body = self.body.replace(
            inputs=(*[inputs[i] for i in moving], *inputs[count:], *[inputs[i] for i in fixed]),
            outputs=(*[self.body.outputs[i] for i in moving], *self.body.outputs[count:]),
        )
        carry = [self.carry[i] for i in moving]
        results = op(body, carry, [*self.constants, *[self.carry[i] for i in fixed]])
        last = dict(enumerate(self.carry)) | dict(zip(moving, results))
        carry, values, outputs = self.structure.unflatten([*last.values(), *results[len(moving) :]])
        for cell, value in zip(self.cells, values, strict=True):
            cell.set(value)
        return carry, outputs


def trace_loop(name: str, step: Function, init: PyTree, xs: PyTree = None) -> Loop:
    """Trace `step(carry, row) -> (carry, output)`, and check that the carry keeps its types."""
    inputs, structure = flatten_arrays(xs)
    row = Signature(structure, tuple(map(row_type, inputs)))
    with ExitStack() as undo:  # casting a cell is for the sake of a loop that will run
        while True:
            arrays, carry = Signature.split(init)
            closure = _trace_step(name, step, _joined(carry, row), inputs)
            cells = list(closure.writes)
            before = [init, *(cell.get() for cell in cells)]
            after = [_first(closure.result), *closure.writes.values()]
            init, *firmed = map(_firmed, before, after)
            if all(map(operator.is_, [init, *firmed], before)):
                break
            for cell, old, new in zip(cells, before[1:], firmed, strict=True):
                undo.callback(cell.set, old)
                cell.set(new)
        for owner, value, signature in zip([None, *cells], before, after, strict=True):
            check_same(_changed_carry(name), owner, Signature.split(value)[1], signature)
        undo.pop_all()

    def explicit(carry: PyTree, values: list[PyTree], row: PyTree) -> PyTree:
        for cell, value in zip(cells, values, strict=True):
            cell.set(value)
        carry, output = closure(*tree.leaves((carry, row)))
        return carry, [cell.get() for cell in cells], output

    held_arrays, held = Signature.split(before[1:])
    pure = trace(explicit, _joined(carry, held, row))
    body = pure.program.replace(outputs=pure.program.outputs[: len(pure.result.types)])
    return Loop(body, [*arrays, *held_arrays], pure.hidden_inputs(), cells, pure.result.structure)


def _trace_step(name: str, step: Function, signature: Signature, xs: list[Array]) -> Closure:
    for _ in range(2):  # the first step may make variables for the others
        if (closure := trace(step, signature, xs)).repeatable:
            return closure
    raise ValueError(
        f"The body of {name} makes a variable at every step, but it is traced, so all steps would "
        "share one. Make the variable before the loop, or carry an array."
    )


def check_carry(name: str, before: PyTree, after: PyTree) -> PyTree:
    """Check one step of a loop on its own. Return `before`, with the dtypes of the next step."""
    given, result = Signature.split(before)[1], Signature.split(after)[1]
    firmed = _firmed(before, result)
    # Until the Python scalars in the carry have their dtypes, the rest may be off too.
    check_same(_changed_carry(name), None, given, result, dtypes=firmed is before)
    return firmed


def _changed_carry(name: str) -> str:
    return f"The body of {name} takes {{}} but returns {{}}"


def _joined(*parts: Signature) -> Signature:
    """Return the signature of a tuple of trees."""
    structure = tree.treedef_tuple(part.structure for part in parts)
    return Signature(structure, tuple(t for part in parts for t in part.types))


def _first(pair: Signature) -> Signature:
    structure = pair.structure.children()[0]
    return Signature(structure, pair.types[: structure.num_leaves])


def _firmed(value: PyTree, result: Signature) -> PyTree:
    """A carry that starts as a Python scalar takes the dtype that one step gives it.

    So does a 16-bit one that the step widens, such as an average that was stored in 16 bits.
    """
    value = read_variables(value)  # a state entry that is set goes on as an array
    signature = Signature.split(value)[1]
    if signature.structure != result.structure:
        return value
    pairs = zip(signature.types, result.types, strict=True)
    wanted = [
        promote(old[1:], new[1:]) if old.weak or new.dtype == accumulator(old.dtype) else old[1:]
        for old, new in pairs
    ]
    if wanted == [t[1:] for t in signature.types]:
        return value
    cast = [  # a Python number is rounded only once
        x.to(dtype, weak) if isinstance(x, PythonScalar) else alias(to_dtype(x, dtype), weak=weak)
        for x, (dtype, weak) in zip(tree.leaves(as_operands(value)), wanted, strict=True)
    ]
    return signature.structure.unflatten(cast)


def as_arrays(values: PyTree) -> PyTree:
    return tree.map(as_array, values)


def as_operands(values: PyTree) -> PyTree:
    return tree.map(lambda x: as_array(keep_whole(x)), values)


def as_integer(what: str, value: ArrayLike) -> Array:
    array = as_plain(as_array(value))
    if array.shape or array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be one integer, not {array.type}.")
    return array
