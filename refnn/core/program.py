"""A program is a straight line of operations, as data. Its values are named by number."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from refnn.backends.interface import last_uses
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import Params
from refnn.core.operation import Operation
from refnn.core.watching import Site, at


class Equation(NamedTuple):
    op: Operation
    params: Params
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A pure function from arrays to arrays."""

    inputs: tuple[int, ...]
    equations: Sequence[Equation]
    outputs: tuple[int, ...]
    types: Sequence[ArrayType]  # of each value, by number
    # Of each equation, by its outputs. They are kept only while someone is watching.
    sites: Mapping[tuple[int, ...], Site] = dataclasses.field(default_factory=dict)

    @property
    def input_types(self) -> list[ArrayType]:
        return [self.types[i] for i in self.inputs]

    @property
    def output_types(self) -> list[ArrayType]:
        return [self.types[i] for i in self.outputs]

    @functools.cached_property
    def last_uses(self) -> list[set[int]]:
        """For each equation, the values that nothing needs after it."""
        return last_uses(self.equations, self.outputs)

    def __call__(self, *args: Array) -> list[Array]:
        """Replay the operations, under whichever interpreter is in force now."""
        values = dict(zip(self.inputs, args, strict=True))
        for (op, params, inputs, outputs), dying in zip(
            self.equations, self.last_uses, strict=True
        ):
            run = at(self.sites.get(outputs), op.results)
            results = run(*[values[i] for i in inputs], **params)
            values.update(zip(outputs, results, strict=True))
            for i in dying:
                del values[i]
        return [values[i] for i in self.outputs]

    def __repr__(self) -> str:
        names: dict[int, str] = {}

        def declare(values: Iterable[int]) -> str:
            return ", ".join(
                f"{names.setdefault(i, f'v{len(names)}')}: {self.types[i]}" for i in values
            )

        lines = [f"program({declare(self.inputs)}):"]
        for op, params, inputs, outputs in self.equations:
            arguments = [names[i] for i in inputs] + [f"{k}={_show(v)}" for k, v in params.items()]
            lines.append(f"{declare(outputs)} = {op.name}({', '.join(arguments)})")
        lines.append(f"return {', '.join(names[i] for i in self.outputs)}")
        return "\n".join(lines).replace("\n", "\n  ")


def _show(param: Any) -> str:
    return str(getattr(param, "__name__", param))
