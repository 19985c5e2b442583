"""Runs alike chains on small arrays as one, on the arrays laid end to end.

On a few hundred elements a NumPy call costs the same as on none. An optimizer makes a dozen such
calls for each bias of a model, and after this pass a dozen for all of them.
"""

from collections.abc import Hashable

import numpy as np

from refnn.backends.cpu.blocking import elementwise_chains
from refnn.backends.cpu.blocks import BLOCK, Results
from refnn.backends.cpu.drafts import Draft
from refnn.backends.cpu.kernels import ELEMENTWISE
from refnn.backends.fusion import Chain
from refnn.backends.interface import Buffer, Shape
from refnn.backends.program import Program

SMALL = 4096  # elements. Above it, laying the arrays end to end costs more than the calls.
_CALLS = {"adam_update": 16, "gelu": 8, "gelu_grad": 12, "sigmoid": 8}  # any other makes about one


def share_calls(program: Program) -> Program:
    draft = Draft(program)
    waiting: dict[Hashable, list[Chain]] = {}
    promised: dict[int, Hashable] = {}  # a value, and the waiting group that will make it

    def flush(form: Hashable) -> None:
        group = waiting.pop(form)
        for i in (i for chain in group for i in chain.outputs):
            del promised[i]
        if len(group) > 1:
            _join(draft, group)
        else:
            draft.steps += group[0].steps

    for chain in elementwise_chains(program):
        for i in chain.inputs:
            if i in promised:
                flush(promised[i])
        if (form := _form(draft, chain)) is None:
            draft.steps += chain.steps
            continue
        waiting.setdefault(form, []).append(chain)
        promised |= dict.fromkeys(chain.outputs, form)
        if sum(draft.size(member.outputs[0]) for member in waiting[form]) > BLOCK - SMALL:
            flush(form)
    for form in list(waiting):
        flush(form)
    return draft.finish()


def _form(draft: Draft, chain: Chain) -> Hashable | None:
    """Return what is the same for chains that can run as one, or None if this one shouldn't."""
    if chain.steps[0].op not in ELEMENTWISE:
        return None
    shape = draft.shapes[chain.outputs[0]]
    arrays = [i for i in chain.inputs if draft.shapes[i]]
    calls = sum(_CALLS.get(step.op, 1) for step in chain.steps)
    if (
        {draft.shapes[i] for i in arrays} != {shape}
        or draft.size(arrays[0]) > SMALL
        or calls <= len(arrays) + len(chain.outputs)
    ):
        return None
    # An array is known by its place in the chain. A scalar must be the very same one.
    made = [i for step in chain.steps for i in step.outputs]
    role = {i: (place, draft.dtypes[i]) for place, i in enumerate(arrays + made)}
    steps = [
        (step.op, *step.params.items(), *[role.get(i, i) for i in step.inputs])
        for step in chain.steps
    ]
    return *steps, tuple(role[i] for i in chain.outputs)


def _join(draft: Draft, group: list[Chain]) -> None:
    model = group[0]
    cuts, total = [], 0
    for chain in group:
        size = draft.size(chain.outputs[0])
        cuts.append((slice(total, total + size), draft.shapes[chain.outputs[0]]))
        total += size

    joined: dict[int, int] = {}

    def join(values: tuple[int, ...]) -> tuple[int, ...]:
        for i in values:
            if i not in joined:
                joined[i] = draft.value((total,), draft.dtypes[i]) if draft.shapes[i] else i
        return tuple(joined[i] for i in values)

    for parts in zip(*[chain.inputs for chain in group]):
        if draft.shapes[parts[0]]:
            draft.add("join", parts, join(parts[:1]), _end_to_end)
    for step in model.steps:
        draft.steps.append(step._replace(inputs=join(step.inputs), outputs=join(step.outputs)))
    for parts in zip(*[chain.outputs for chain in group]):
        draft.add("split", join(parts[:1]), parts, _split, cuts=cuts)


def _end_to_end(*parts: Buffer) -> Buffer:
    try:  # twice as fast, for contiguous arrays of NumPy's own dtypes
        return np.frombuffer(b"".join(parts), parts[0].dtype)
    except TypeError:
        return np.concatenate(parts, axis=None)


def _split(x: Buffer, *, cuts: list[tuple[slice, Shape]]) -> Results:
    return tuple([x[cut] if len(shape) == 1 else x[cut].reshape(shape) for cut, shape in cuts])
