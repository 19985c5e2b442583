"""A compiled call runs a traced one again, with as little Python around the program as possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice, repeat

import numpy as np

from refnn.backends.interface import Executable
from refnn.backends.keys import exact
from refnn.compiler.lowering import lower
from refnn.compiler.trees import Unrolled
from refnn.core.array import Array, as_array
from refnn.core.interpreter import EVALUATE, current
from refnn.core.placement import current_backend
from refnn.core.threads import OPEN, after_computing, entered
from refnn.core.typing import PyTree
from refnn.transforms.signature import Signature
from refnn.transforms.trace import Closure
from refnn.transforms.transactions import transact

Key = tuple[Hashable, tuple[object, ...]]  # a snapshot of what is static, and the scopes' values

STALE = object()
_HOST_LEAVES = frozenset([np.ndarray, np.bool, np.int32, np.int64, np.float32, np.float64])


def structure_key(signature: Signature) -> Hashable:
    """Return what tells apart equal structures, such as those of `{1: x}` and `{1.0: x}`."""
    return exact(signature.structure.static_data())


class _Pattern:
    """A signature, made quick to check trees against and to build them from."""

    def __init__(self, signature: Signature) -> None:
        self._types, self._signature = list(signature.types), signature
        self._key = structure_key(signature)
        self.unrolled = Unrolled(signature.structure)

    def quick_match(self, values: PyTree) -> list[Array] | None:
        """Return the arrays of a tree that has this signature and no unusual leaves."""
        leaves = self.unrolled.split(values)
        if leaves is None:
            return None
        types = [x.type for x in leaves if type(x) is Array]
        if len(types) < len(leaves):
            leaves = [as_array(x) if type(x) in _HOST_LEAVES else x for x in leaves]
            types = [x.type for x in leaves if type(x) is Array]
        return leaves if types == self._types else None

    def match(self, values: PyTree) -> list[Array] | None:
        """Return the arrays of any tree that has this signature."""
        if (arrays := self.quick_match(values)) is not None:
            return arrays
        arrays, signature = Signature.split(values)
        same = structure_key(signature) == self._key and signature == self._signature
        return arrays if same else None

    def take(self, arrays: Iterator[Array]) -> PyTree:
        return self.unrolled.join(islice(arrays, len(self._types)))


class CompiledCall:
    """One traced call, compiled when it is first run with nobody watching."""

    def __init__(self, closure: Closure, signature: Signature, key: Key) -> None:
        self.closure, self.key = closure, key
        self.arguments, self.result = _Pattern(signature), _Pattern(closure.result)
        self.reads = [(cell, _Pattern(held)) for cell, held in closure.reads.items()]
        self.written, self.writes = list(closure.writes), [*map(_Pattern, closure.writes.values())]
        self.output_types = closure.program.output_types
        self.executable: Executable | None = None

    def reusable(self) -> bool:
        # Captured arrays are frozen, which would be wrong for one that a transformation follows.
        followed = any(x.traced or current().differentiates(x) for x in self.closure.captured)
        return self.closure.repeatable and not followed

    def first(self, args: list[Array]) -> PyTree:
        """Return the result of the call that was traced, which may well be the only one."""
        closure = self.closure
        return self._call(args, closure.read_cells, [closure.result, *closure.writes.values()])

    def again(self, args: list[Array]) -> PyTree:
        """Return a later call's result, or STALE if a cell now holds another kind of value."""
        if self.reads or self.written:
            return self._call(args, self._read_cells, [self.result, *self.writes])
        return self.result.unrolled.join(self._run(len(args), args))

    def _read_cells(self) -> list[Array] | None:
        held = []
        for cell, pattern in self.reads:
            if (arrays := pattern.match(cell.get())) is None:
                return None
            held += arrays
        return held

    def _call(
        self,
        args: list[Array],
        read_cells: Callable[[], list[Array] | None],
        trees: Sequence[Signature | _Pattern],  # of the result, and then of what is written
    ) -> PyTree:
        def compute() -> tuple[PyTree, Sequence[PyTree]]:
            if (held := read_cells()) is None:
                return STALE, ()
            outputs = iter(self._run(len(args), args + held))
            result, *written = [each.take(outputs) for each in trees]
            return result, written

        return transact(self.written, compute) if self.written else compute()[0]

    def _run(self, count: int, inputs: list[Array]) -> list[Array]:
        if current() is not EVALUATE:
            return self._interpret(count, *inputs)
        backend = current_backend()
        if self.executable is None:
            function = functools.partial(self._interpret, count)
            self.executable = lower(function, [x.type for x in inputs], backend)
        buffers = [x.buffer if x.home is backend else x.buffer_on(backend) for x in inputs]
        outputs = list(map(Array, self.output_types, repeat(backend), self.executable(*buffers)))
        if entered() != OPEN:  # as the plain interpreter does for each operation
            after_computing([*inputs, *self.closure.captured], outputs)
        return outputs

    def _interpret(self, count: int, *inputs: Array) -> list[Array]:
        return self.closure.program(*inputs[:count], *self.closure.captured, *inputs[count:])
