"""A replay runs a traced call again, with as little Python around the program as possible."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np

from refnn.backends.interface import Executable
from refnn.compiler.lowering import lower
from refnn.compiler.trees import Unrolled
from refnn.core.array import Array, as_array
from refnn.core.cell import UPDATING
from refnn.core.interpreter import EVALUATE, current
from refnn.core.placement import current_backend
from refnn.core.threads import OPEN, follower
from refnn.transforms.signature import Signature
from refnn.transforms.trace import Closure

STALE = object()
_HOST_LEAVES = frozenset([np.ndarray, float, int, bool])


class _Pattern:
    """A signature, made quick to check trees against and to build them from."""

    def __init__(self, signature: Signature) -> None:
        unrolled = Unrolled(signature.structure)
        self._split, self._join = unrolled.split, unrolled.join
        self._types, self._signature = list(signature.types), signature

    def quick_match(self, values: Any) -> list[Array] | None:
        """Return the arrays of a tree that has this signature and no leaves but arrays."""
        leaves = self._split(values)
        if leaves is None:
            return None
        types = [x.type for x in leaves if type(x) is Array]
        if len(types) < len(leaves):
            leaves = [as_array(x) if type(x) in _HOST_LEAVES else x for x in leaves]
            types = [x.type for x in leaves if type(x) is Array]
        return leaves if types == self._types else None

    def match(self, values: Any) -> list[Array] | None:
        """Return the arrays of any tree that has this signature."""
        if (arrays := self.quick_match(values)) is not None:
            return arrays
        arrays, signature = Signature.split(values)
        return arrays if signature == self._signature else None

    def take(self, arrays: Iterator[Array]) -> Any:
        return self._join(islice(arrays, len(self._types)))


class Replay:
    """One traced call, compiled when it is first run with nobody watching."""

    def __init__(self, closure: Closure, signature: Signature, key: Any) -> None:
        self.closure, self.key = closure, key
        self.arguments, self.result = _Pattern(signature), _Pattern(closure.result)
        self.reads = [(cell, _Pattern(held)) for cell, held in closure.reads.items()]
        self.writes = [(cell, _Pattern(new)) for cell, new in closure.writes.items()]
        self.lock = UPDATING if closure.writes else contextlib.nullcontext()
        self.output_types = closure.program.output_types
        self.executable: Executable | None = None

    def reusable(self) -> bool:
        # Captured arrays are frozen, which would be wrong for one that a transformation follows.
        followed = any(x.traced or current().differentiates(x) for x in self.closure.captured)
        return self.closure.repeatable and not followed

    def first(self, args: list[Array]) -> Any:
        """Return the result of the call that was traced."""
        with self.lock:
            return self._finish(self._run(len(args), args + self.closure.read_cells()))

    def again(self, args: list[Array]) -> Any:
        """Return a later call's result, or STALE if a cell now holds another kind of value."""
        with self.lock:
            inputs = args.copy()
            for cell, pattern in self.reads:
                if (arrays := pattern.match(cell.get())) is None:
                    return STALE
                inputs += arrays
            return self._finish(self._run(len(args), inputs))

    def _finish(self, outputs: Iterator[Array]) -> Any:
        result = self.result.take(outputs)
        for cell, pattern in self.writes:
            cell.set(pattern.take(outputs))
        return result

    def _run(self, count: int, inputs: list[Array]) -> Iterator[Array]:
        if current() is not EVALUATE or (OPEN and follower(inputs)):
            return iter(self._interpret(count, *inputs))
        backend = current_backend()
        if self.executable is None:
            function = functools.partial(self._interpret, count)
            self.executable = lower(function, [x.type for x in inputs], backend)
        buffers = [x.buffer if x.home is backend else x.buffer_on(backend) for x in inputs]
        return map(Array, self.output_types, repeat(backend), self.executable(*buffers))

    def _interpret(self, count: int, *inputs: Array) -> list[Array]:
        return self.closure.program(*inputs[:count], *self.closure.captured, *inputs[count:])
