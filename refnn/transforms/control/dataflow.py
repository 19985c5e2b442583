"""Which of a body's outputs have a tangent, or a batch axis, if certain inputs do.

A rule must know before it traces the body, so it tries the body first. The answers are kept with
the body: otherwise each level of nesting would double the trials.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import cast

from refnn.backends.program import Program, Step
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType, is_float
from refnn.core.operation import Derivatives, Flags
from refnn.transforms.batching import batch_type, run_batched
from refnn.transforms.flags import cut, only, settle
from refnn.transforms.jvp import push_forward
from refnn.transforms.trace import Equation, Trace

_answers: weakref.WeakKeyDictionary[Program, dict[Hashable, list[bool]]]
_answers = weakref.WeakKeyDictionary()


def _tried(
    body: Program, key: Hashable, trial: Callable[..., Flags], types: Sequence[ArrayType]
) -> list[bool]:
    """Call `trial` on placeholders, for the sake of the flags that it returns."""
    known = _answers.setdefault(body, {})
    if key not in known:
        Trace().run(lambda *args: known.update({key: list(trial(*args))}), types)
    return known[key]


def moving_outputs(body: Program, moving: Flags) -> list[bool]:
    def trial(*args: Array) -> Flags:
        return [t is not None for t in push_forward(body, args, only(args, moving))[1]]

    return _tried(body, ("moving", *moving), trial, body.input_types)


def mapped_outputs(body: Program, rows: int, mapped: Flags) -> list[bool]:
    pairs = zip(body.input_types, mapped, strict=True)
    types = [batch_type(t, rows) if flag else t for t, flag in pairs]
    return _tried(body, ("mapped", *mapped), lambda *xs: run_batched(body, xs, mapped)[1], types)


def settle_moving(body: Program, count: int, tangents: Derivatives) -> list[bool]:
    """Say which of a loop's carry comes to have a tangent."""
    carry, others = cut([t is not None for t in tangents], count)
    return settle(carry, lambda flags: moving_outputs(body, [*flags, *others]))


def settle_mapped(body: Program, rows: int, carry: Flags, others: Flags) -> list[bool]:
    """Say which of a loop's carry comes to depend on the rows."""
    return settle(carry, lambda flags: mapped_outputs(body, rows, [*flags, *others]))


def reached_outputs(body: Program, watched: Flags) -> list[bool]:
    """Say which outputs a tape might follow. It runs no rule, and so errs towards yes."""

    def apply(step: Step, flags: list[bool]) -> Flags:
        passes = any(flags) and cast(Equation, step.kernel).op.differentiable
        return [passes and is_float(body.dtypes[i]) for i in step.outputs]

    return body.evaluate(apply, watched)
