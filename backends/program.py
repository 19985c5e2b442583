"""A program is a straight line of steps, as data. Its values are named by number.

A trace writes one whose kernels are operations, on Arrays. Lowering puts a backend's kernels in
their place, on buffers. Either is run by calling it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from refnn.backends.dtypes import ArrayType, DType, Shape

Buffer: TypeAlias = Any  # whatever a backend keeps an array's data in
Kernel: TypeAlias = Callable[..., Any]
Params: TypeAlias = Mapping[str, Any]

T = TypeVar("T")


class Step(NamedTuple):
    """One call of a kernel, which returns its one result, or a tuple of them."""

    op: str
    kernel: Kernel
    params: Params
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A pure function from arrays to arrays."""

    inputs: tuple[int, ...]
    constants: Mapping[int, Buffer]
    steps: Sequence[Step]
    outputs: tuple[int, ...]
    types: Sequence[ArrayType]  # of each value, by number, as are `shapes` and `dtypes`

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        return [t.shape for t in self.types]

    @functools.cached_property
    def dtypes(self) -> list[DType]:
        return [t.dtype for t in self.types]

    @functools.cached_property
    def input_types(self) -> list[ArrayType]:
        return [self.types[i] for i in self.inputs]

    @functools.cached_property
    def output_types(self) -> list[ArrayType]:
        return [self.types[i] for i in self.outputs]

    @property
    def equations(self) -> list[Any]:
        """The kernels of a traced program, each of which knows its operation and source line."""
        return [step.kernel for step in self.steps]

    @functools.cached_property
    def last_uses(self) -> list[set[int]]:
        """For each step, the values that nothing needs after it."""
        return last_uses(self.steps, self.outputs)

    def replace(self, **fields: Any) -> Program:
        return dataclasses.replace(self, **fields)

    def pruned(self) -> Program:
        """Drop the steps and constants that no output depends on."""
        wanted, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if not wanted.isdisjoint(step.outputs):
                wanted.update(step.inputs)
                steps.append(step)
        constants = {i: buffer for i, buffer in self.constants.items() if i in wanted}
        return self.replace(constants=constants, steps=steps[::-1])

    def evaluate(self, apply: Callable[[Step, list[T]], Iterable[T]], args: Sequence[T]) -> list[T]:
        """Run the program on values of any kind, with `apply` giving each step's results."""
        values = {**self.constants, **dict(zip(self.inputs, args, strict=True))}
        for step, dying in zip(self.steps, self.last_uses, strict=True):
            results = apply(step, [values[i] for i in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
            for i in dying:
                del values[i]
        return [values[i] for i in self.outputs]

    def __call__(self, *args: T) -> list[T]:
        return self.evaluate(call_kernel, args)

    def __repr__(self) -> str:
        names: dict[int, str] = {}

        def declare(values: Iterable[int]) -> str:
            return ", ".join(
                f"{names.setdefault(i, f'v{len(names)}')}: {self.types[i]}" for i in values
            )

        lines = [f"program({declare(self.inputs)}):"]
        lines += [f"{declare([i])} = constant" for i in self.constants]
        for op, _, params, inputs, outputs in self.steps:
            arguments = [names[i] for i in inputs]
            arguments += [f"{k}={getattr(v, '__name__', v)}" for k, v in params.items()]
            lines.append(f"{declare(outputs)} = {op}({', '.join(arguments)})")
        lines.append(f"return {', '.join(names[i] for i in self.outputs)}")
        return "\n".join(lines).replace("\n", "\n  ")


def call_kernel(step: Step, args: Sequence[T]) -> Sequence[T]:
    result = step.kernel(*args, **step.params)
    return (result,) if len(step.outputs) == 1 else result


class Reading(Protocol):
    @property
    def inputs(self) -> Sequence[int]: ...
    @property
    def outputs(self) -> Sequence[int]: ...


def last_uses(steps: Sequence[Reading], outputs: Iterable[int]) -> list[set[int]]:
    """List, for each step, those of its `inputs` and `outputs` that nothing needs after it."""
    wanted, dying = set(outputs), []
    for step in reversed(steps):
        dying.append({*step.inputs, *step.outputs} - wanted)
        wanted.update(step.inputs)
    return dying[::-1]
