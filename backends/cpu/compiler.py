"""Compiles a listing into one straight-line Python function that writes into planned buffers.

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
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from refnn.backends.cpu.blocks import is_plain
from refnn.backends.cpu.memory import POOLED_BYTES, Planner, Pool, aligned
from refnn.backends.interface import Buffer, Executable, Kernel, Listing, Step, last_uses

# These take no `out`, but always allocate. Any other such kernel may return a view of an argument.
ALLOCATING = {"argmax", "argmin", "cast", "max", "min", "rsqrt", "scatter_add", "sigmoid", "where"}


def compile_listing(
    listing: Listing, own: Mapping[Kernel, Kernel], writing: Container[str]
) -> Executable:
    """`own` maps this backend's kernels to their bare functions; those in `writing` take `out`."""
    functions = [_function(listing, step, own) for step in listing.steps]
    writes = [step.kernel in own and step.op in writing for step in listing.steps]
    views = [step.kernel not in own or step.op not in ALLOCATING for step in listing.steps]
    planner, escaping = _plan(listing, functions, writes, views)
    code = compile(_source(listing, writes, escaping), "<refnn.jit>", "exec")
    shared: dict[str, Any] = {f"v{i}": buffer for i, buffer in listing.constants.items()}
    for n, (step, function) in enumerate(zip(listing.steps, functions, strict=True)):
        shared |= {f"kernel{n}": function, **{f"{k}_{n}": v for k, v in step.params.items()}}
    per_thread = threading.local()

    def instantiate() -> Executable:
        names, memory = dict(shared), [aligned(size) for size in planner.sizes]
        for i, block in planner.block_of.items():
            names[f"out{i}"] = np.ndarray(listing.shapes[i], listing.dtypes[i], memory[block])
        for i in escaping:
            large = _bytes(listing, i) >= POOLED_BYTES
            spec = listing.shapes[i], listing.dtypes[i]
            names[f"new{i}"] = Pool(*spec) if large else functools.partial(np.empty, *spec)
        exec(code, names)
        function: Executable = names.pop("run")  # or it and its globals would form a cycle
        return function

    def run(*inputs: Buffer) -> Any:
        if not hasattr(per_thread, "run"):
            per_thread.run = instantiate()
        return per_thread.run(*inputs)

    return run


def _function(listing: Listing, step: Step, own: Mapping[Kernel, Kernel]) -> Kernel:
    """Return the step's kernel, less the wrappers that its dtypes make needless."""
    if step.kernel not in own:
        return step.kernel
    function = own[step.kernel]
    plain = is_plain(*[listing.dtypes[i] for i in step.inputs])
    return getattr(function, "plain", function) if plain else function


def _bytes(listing: Listing, value: int) -> int:
    return math.prod(listing.shapes[value]) * listing.dtypes[value].itemsize


def _plan(
    listing: Listing, functions: list[Kernel], writes: list[bool], views: list[bool]
) -> tuple[Planner, set[int]]:
    """Find blocks for the written values that stay inside, and return the others as well."""
    owners: dict[int, set[int]] = {}  # a value, and the written values whose memory it may share
    last_use: dict[int, int] = {}
    for n, step in enumerate(listing.steps):
        used = set().union(*[owners.get(i, ()) for i in step.inputs])
        for i in step.outputs:
            owners[i] = {i} if writes[n] else used if views[n] else set()
        last_use.update(dict.fromkeys([*used, *(step.outputs if writes[n] else ())], n))
    escaping = set().union(*[owners.get(i, ()) for i in listing.outputs])
    dying: list[list[int]] = [[] for _ in listing.steps]
    for i, n in last_use.items():
        if i not in escaping:
            dying[n].append(i)

    planner = Planner()
    for n, step in enumerate(listing.steps):
        # A ufunc may write over its argument. Other kernels need theirs to the end.
        in_place = isinstance(functions[n], np.ufunc)
        early = [i for i in dying[n] if in_place and i in step.inputs and _alike(listing, i, step)]
        planner.release(early)
        for i in step.outputs:
            if writes[n] and i not in escaping:
                planner.allocate(i, _bytes(listing, i))
        planner.release(i for i in dying[n] if i not in early)
    return planner, escaping


def _alike(listing: Listing, value: int, step: Step) -> bool:
    result = step.outputs[0]
    return all(facts[value] == facts[result] for facts in (listing.shapes, listing.dtypes))


def _source(listing: Listing, writes: list[bool], escaping: set[int]) -> str:
    """Write the function. Only numbers and the names of parameters go into its text."""

    def names(values: Iterable[int]) -> str:
        return "".join(f"v{i}, " for i in values)

    lines = [f"def run({names(listing.inputs)}):"]
    for n, (step, dying) in enumerate(
        zip(listing.steps, last_uses(listing.steps, listing.outputs))
    ):
        arguments = names(step.inputs) + "".join(f"{k}={k}_{n}, " for k in step.params)
        outs = ", ".join(f"new{i}()" if i in escaping else f"out{i}" for i in step.outputs)
        target = f"v{step.outputs[0]}" if len(step.outputs) == 1 else names(step.outputs)
        lines.append(f"{target} = kernel{n}({arguments}{f'out=({outs})' if writes[n] else ''})")
        if dead := [i for i in dying if i not in listing.constants]:
            lines.append(f"del {names(dead)}")
    lines.append(f"return ({names(listing.outputs)})")
    return "\n    ".join(lines)
