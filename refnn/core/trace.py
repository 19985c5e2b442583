"""A trace is an interpreter that computes nothing, and writes a program down instead.

A Python function is rarely pure: it closes over arrays, and reads and writes cells. The trace
makes all that explicit, so that the program is:

    (arguments, captured arrays, cells read) -> (results, cells written)

Whoever runs the program reads the cells before and writes them after. `eval_shape`, `jit` and
`remat` differ only in what they do in between.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from refnn import tree
from refnn.core.array import Array, ShapeDtypeStruct, as_array
from refnn.core.cell import Cell
from refnn.core.dtypes import ArrayType
from refnn.core.interceptors import Function
from refnn.core.interpreter import Interpreter, Params, current, interpreter
from refnn.core.operation import Operation
from refnn.core.program import Equation, Program
from refnn.core.signature import Signature, leave_unread
from refnn.core.static import as_positions, bind_static
from refnn.core.watching import WATCHERS, Site, current_site


@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A traced function: its program, and what the program's extra inputs and outputs are."""

    program: Program
    captured: Sequence[Array]
    reads: dict[Cell, Signature]
    result: Signature
    writes: dict[Cell, Signature]
    repeatable: bool  # whether the program does all that the function did

    def read_cells(self) -> list[Array]:
        return [x for cell in self.reads for x in Signature.split(cell.get())[0]]

    def hidden_inputs(self) -> list[Array]:
        """Return what the program takes after the arguments."""
        return [*self.captured, *self.read_cells()]

    def __call__(self, *args: Array) -> Any:
        """Do what the function did, by replaying its program."""
        return self.finish(self.program(*args, *self.hidden_inputs()))

    def finish(self, outputs: Iterable[Array]) -> Any:
        """Write the cells from the program's outputs, and return the function's result."""
        outputs = iter(outputs)
        result = self.result.take(outputs)
        for cell, signature in self.writes.items():
            cell.set(signature.take(outputs))
        return result


class Trace(Interpreter):
    """Records operations on placeholders. No call reaches the interpreters outside it."""

    def __init__(self) -> None:
        self.outer = current()
        self.types: list[ArrayType] = []
        self.equations: list[Equation] = []
        self.sites: dict[tuple[int, ...], Site] = {}
        self.captured: dict[int, tuple[Array, int]] = {}  # by id: the array, and its number here
        self.reads: dict[Cell, tuple[Signature, list[Array]]] = {}
        self.writes: dict[Cell, Any] = {}
        self.repeatable = True

    def placeholders(self, types: Iterable[ArrayType]) -> list[Array]:
        start = len(self.types)
        self.types += types
        return [Array(self.types[i], self, i) for i in range(start, len(self.types))]

    def numbers(self, arrays: Iterable[Array]) -> tuple[int, ...]:
        """Return the arrays' numbers in the program. An array from outside becomes an input."""
        return tuple([x.buffer if x.home is self else self._capture(x) for x in arrays])

    def _capture(self, array: Array) -> int:
        if id(array) not in self.captured:
            self.captured[id(array)] = array, self.placeholders([array.type])[0].buffer
        return self.captured[id(array)][1]

    def apply(self, op: Operation, args: Sequence[Array], params: Params) -> Sequence[Array]:
        inputs = self.numbers(args)
        results = self.placeholders(op.result_types(args, params))
        self.equations.append(Equation(op, params, inputs, self.numbers(results)))
        if WATCHERS.get():
            self.sites[self.equations[-1].outputs] = current_site()
        return results

    def read(self, cell: Cell) -> Any:
        if cell.home is self:
            return cell.value
        if cell in self.writes:
            return self.writes[cell]
        if cell not in self.reads:
            _, signature = Signature.split(self.outer.read(cell))
            self.reads[cell] = signature, self.placeholders(signature.types)
        signature, placeholders = self.reads[cell]
        return signature.structure.unflatten(placeholders)

    def write(self, cell: Cell, value: Any) -> None:
        if cell.home is self:
            cell.value = value
        else:
            self.writes[cell] = value

    def differentiates(self, array: Array) -> bool:
        return self.outer.differentiates(array)

    def tracing(self, trace: Interpreter) -> bool:
        return trace is self or self.outer.tracing(trace)

    def run(self, function: Function, types: Iterable[ArrayType]) -> Closure:
        """Call `function` on placeholders of these types, and return what it did."""
        args = self.placeholders(types)
        with interpreter.set(self):
            results, result = Signature.split(function(*args))
        writes = {cell: Signature.split(value) for cell, value in self.writes.items()}
        outputs = self.numbers([*results, *(x for arrays, _ in writes.values() for x in arrays)])
        inputs = (
            *self.numbers(args),
            *(number for _, number in self.captured.values()),
            *self.numbers(x for _, arrays in self.reads.values() for x in arrays),
        )
        closure = Closure(
            Program(inputs, self.equations, outputs, self.types, self.sites),
            [array for array, _ in self.captured.values()],
            {cell: signature for cell, (signature, _) in self.reads.items()},
            result,
            {cell: signature for cell, (_, signature) in writes.items()},
            self.repeatable,
        )
        # Placeholders point back here, and that cycle would keep real arrays alive.
        self.captured, self.reads, self.writes, self.outer = {}, {}, {}, Interpreter()
        return closure


def trace(function: Function, signature: Signature) -> Closure:
    """Trace `function(*args)`, where the tuple `args` has this signature."""
    return Trace().run(lambda *xs: function(*signature.structure.unflatten(xs)), signature.types)


def trace_abstract(function: Function, args: Any, kwargs: Any) -> Closure:
    """Trace a call whose arguments may be ShapeDtypeStructs as well as arrays."""
    leaves, structure = leave_unread(*tree.flatten((args, kwargs)))
    types = [
        ArrayType(x.shape, x.dtype, x.weak_type)
        if type(x) is ShapeDtypeStruct
        else as_array(x).type
        for x in leaves
    ]
    return trace(lambda args, kwargs: function(*args, **kwargs), Signature(structure, tuple(types)))


def eval_shape(fun: Function, *args: Any, **kwargs: Any) -> Any:
    """Return the shapes and dtypes of `fun(*args, **kwargs)`. Nothing is computed or written.

    >>> eval_shape(lambda x: x.sum(0), ShapeDtypeStruct((10**9, 3), "float32"))
    ShapeDtypeStruct(shape=(3,), dtype=float32)
    """
    structure, types = trace_abstract(fun, args, kwargs).result
    return structure.unflatten(ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak) for t in types)


def make_program(fun: Function, static_argnums: int | Iterable[int] = ()) -> Callable[..., Program]:
    """Return a function that takes `fun`'s arguments and returns its program, for printing.

    Constants, such as the 2 here, are inputs that follow the arguments.

    >>> make_program(lambda x: (2 * x).sum())(ShapeDtypeStruct((3,), "float32"))
    program(v0: float32[3], v1: float32[]):
      v2: float32[3] = multiply(v1, v0)
      v3: float32[] = sum(v2, axes=(0,), keepdims=False)
      return v3
    """

    @functools.wraps(fun, updated=())
    def traced(*args: Any, **kwargs: Any) -> Program:
        of_dynamic, dynamic, _ = bind_static(fun, args, as_positions(static_argnums))
        return trace_abstract(of_dynamic, dynamic, kwargs).program

    return traced
