"""Code generation writes a program as one straight-line Python function over planned buffers.

For `(x @ w + b).sum()` the function is, in effect:

    def run(v0, v1, v2):
        v3 = matmul(v0, v1, out=block0)
        v4 = add(v3, v2, out=block0)
        v5 = sum(v4, axes=(0, 1), keepdims=False, out=empty((), float32))
        return (v5,)

Calls that overlap, in two threads or one inside another, each get a copy with memory of its own.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import NamedTuple, cast

import numpy as np

from refnn.backends.cpu.compiler.memory import POOLED_BYTES, FreeList, Pool, aligned
from refnn.backends.cpu.compiler.planning import Slot, plan_buffers, size_of
from refnn.backends.cpu.kernels import WRITING
from refnn.backends.interface import Buffer, Executable
from refnn.backends.program import Program


class TileFunction(NamedTuple):
    """`run` takes the inputs, arrays to write the outputs into, and one for each of `slots`."""

    run: Executable
    sizes: list[int]  # of the blocks that the slots lie in
    slots: list[Slot]


def generate(program: Program) -> Executable:
    """Return a function from the program's input buffers to its output buffers."""
    sizes, slots, escaping = plan_buffers(program)
    names = _slot_names(slots)
    outs = {i: names[slot] for i, slot in slots.items()} | {i: f"new{i}()" for i in escaping}
    code, shared = _compile(program, outs, ())

    def instantiate() -> Executable:
        own: dict[str, object] = {}
        memory = list(map(aligned, sizes))
        for (block, shape, dtype), name in names.items():
            own[name] = np.ndarray(shape, dtype, memory[block])
        for i in escaping:
            large = size_of(program, i) >= POOLED_BYTES
            spec = program.shapes[i], program.dtypes[i]
            own[f"new{i}"] = Pool(*spec) if large else functools.partial(np.empty, *spec)
        return _define(code, shared | own)

    copies = FreeList(instantiate)

    def run(*buffers: Buffer) -> Sequence[Buffer]:
        function = copies.take()
        results = function(*buffers)
        copies.give_back(function)
        return results

    return run


def generate_for_tile(program: Program) -> TileFunction:
    """Return a function that owns no memory, for a program whose steps all take `out`."""
    sizes, slots, _ = plan_buffers(program)
    names = _slot_names(slots)
    given = {i: f"out{i}" for i in program.outputs}
    outs = {i: names[slot] for i, slot in slots.items()} | given
    run = _define(*_compile(program, outs, [*given.values(), *names.values()]))
    return TileFunction(run, sizes, list(names))


def _slot_names(slots: Mapping[int, Slot]) -> dict[Slot, str]:
    return {slot: f"slot{n}" for n, slot in enumerate(dict.fromkeys(slots.values()))}


def _define(code: CodeType, names: dict[str, object]) -> Executable:
    exec(code, names)
    return cast(Executable, names.pop("run"))  # or it and its globals would form a cycle


def _compile(
    program: Program, outs: Mapping[int, str], extra: Iterable[str]
) -> tuple[CodeType, dict[str, object]]:
    """Write the function, and list its globals. Only numbers and names go into its text."""

    def names(values: Iterable[int]) -> str:
        return "".join(f"v{i}, " for i in values)

    shared: dict[str, object] = {f"v{i}": buffer for i, buffer in program.constants.items()}
    lines = [f"def run({names(program.inputs)}{', '.join(extra)}):"]
    for n, (step, dying) in enumerate(zip(program.steps, program.last_uses, strict=True)):
        shared[f"kernel{n}"] = step.kernel
        shared |= {f"param{n}_{k}": value for k, value in step.params.items()}
        arguments = names(step.inputs) + "".join(f"{k}=param{n}_{k}, " for k in step.params)
        if step.op in WRITING:
            arguments += f"out=({', '.join(outs[i] for i in step.outputs)})"
        target = f"v{step.outputs[0]}" if len(step.outputs) == 1 else names(step.outputs)
        lines.append(f"{target} = kernel{n}({arguments})")
        if dead := [i for i in dying if i not in program.constants]:
            lines.append(f"del {names(dead)}")
    lines.append(f"return ({names(program.outputs)})")
    # The text has no shapes or kernels in it, so short programs often have the same.
    compiled = _compiled if len(lines) <= 64 else _compiled.__wrapped__
    return compiled("\n    ".join(lines)), shared


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    return compile(source, "<refnn.jit>", "exec")
