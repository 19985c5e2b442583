"""Turns a program into one straight-line Python function that writes into planned buffers.

For `(x @ w + b).sum()` the function is, in effect:

    def run(v0, v1, v2):
        v3 = matmul(v0, v1, out=block0)
        v4 = add(v3, v2, out=block0)
        v5 = sum(v4, axes=(0, 1), keepdims=False, out=empty((), float32))
        return (v5,)

Each thread gets its own copy of the function, over its own memory.
"""

import functools
import math
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from refnn.backends.cpu.kernels import ALLOCATING, WRITING
from refnn.backends.cpu.memory import POOLED_BYTES, Planner, Pool, own_blocks, scratch_blocks
from refnn.backends.interface import Buffer, Executable
from refnn.backends.program import Program, Step

Owners = dict[int, set[int]]  # a value, and the written values whose memory it may share


def assemble(program: Program, for_chain: bool = False) -> Executable:
    """A chain's function takes, after its inputs, the arrays to write its outputs into."""
    given, allocate = (program.outputs, scratch_blocks) if for_chain else ((), own_blocks)
    planner, escaping = _plan(program)
    escaping -= set(given)
    code = compile(_source(program, given, escaping), "<refnn.jit>", "exec")
    shared: dict[str, Any] = {f"v{i}": buffer for i, buffer in program.constants.items()}
    for n, step in enumerate(program.steps):
        shared |= {f"kernel{n}": step.kernel, **{f"{k}_{n}": v for k, v in step.params.items()}}
    per_thread = threading.local()

    def instantiate() -> Executable:
        names, memory = dict(shared), allocate(planner.sizes)
        for i, block in planner.block_of.items():
            names[f"out{i}"] = np.ndarray(program.shapes[i], program.dtypes[i], memory[block])
        for i in escaping:
            large = _bytes(program, i) >= POOLED_BYTES
            spec = program.shapes[i], program.dtypes[i]
            names[f"new{i}"] = Pool(*spec) if large else functools.partial(np.empty, *spec)
        exec(code, names)
        function: Executable = names.pop("run")  # or it and its globals would form a cycle
        return function

    def run(*buffers: Buffer) -> Any:
        if not hasattr(per_thread, "run"):
            per_thread.run = instantiate()
        return per_thread.run(*buffers)

    return run


def _bytes(program: Program, value: int) -> int:
    return math.prod(program.shapes[value]) * program.dtypes[value].itemsize


def _plan(program: Program) -> tuple[Planner, set[int]]:
    """Find blocks for the written values that stay inside, and return the others as well."""
    owners: Owners = {}
    last_use: dict[int, int] = {}
    for n, step in enumerate(program.steps):
        used, writes = set().union(*[owners.get(i, ()) for i in step.inputs]), step.op in WRITING
        for i in step.outputs:
            owners[i] = {i} if writes else set() if step.op in ALLOCATING else used
        last_use.update(dict.fromkeys([*used, *(step.outputs if writes else ())], n))
    escaping = set().union(*[owners.get(i, ()) for i in program.outputs])
    dying: list[list[int]] = [[] for _ in program.steps]
    for i, n in last_use.items():
        if i not in escaping:
            dying[n].append(i)

    planner = Planner()
    for step, dead in zip(program.steps, dying):
        early = [i for i in dead if _may_overwrite(program, step, i, owners)]
        planner.release(early)
        for i in step.outputs:
            if step.op in WRITING and i not in escaping:
                planner.allocate(i, _bytes(program, i))
        planner.release(i for i in dead if i not in early)
    return planner, escaping


def _may_overwrite(program: Program, step: Step, value: int, owners: Owners) -> bool:
    """A ufunc may write over an argument, element for element. Most kernels need theirs longer."""
    ufunc = isinstance(step.kernel, np.ufunc)
    return (
        value in (step.inputs if ufunc else getattr(step.kernel, "overwrites", ()))
        and all(i == value or value not in owners.get(i, ()) for i in step.inputs)
        and all(program.shapes[i] == program.shapes[value] for i in step.outputs)
        and all(program.dtypes[i] == program.dtypes[value] for i in step.outputs)
    )


def _source(program: Program, given: tuple[int, ...], escaping: set[int]) -> str:
    """Write the function. Only numbers and the names of parameters go into its text."""

    def names(values: Iterable[int], prefix: str = "v") -> str:
        return "".join(f"{prefix}{i}, " for i in values)

    lines = [f"def run({names(program.inputs)}{names(given, 'out')}):"]
    dying = program.last_uses
    for n, step in enumerate(program.steps):
        arguments = names(step.inputs) + "".join(f"{k}={k}_{n}, " for k in step.params)
        if step.op in WRITING:
            outs = ", ".join(f"new{i}()" if i in escaping else f"out{i}" for i in step.outputs)
            arguments += f"out=({outs})"
        target = f"v{step.outputs[0]}" if len(step.outputs) == 1 else names(step.outputs)
        lines.append(f"{target} = kernel{n}({arguments})")
        if dead := [i for i in dying[n] if i not in program.constants]:
            lines.append(f"del {names(dead)}")
    lines.append(f"return ({names(program.outputs)})")
    return "\n    ".join(lines)
