"""A loop's gradient is a loop too: it runs backward, on the residuals that each step kept.

To find them, one step is traced under a tape, and then the tape's backward walk is traced by
itself. Whatever that captures from the first trace is a residual.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

from refnn import tree
from refnn.backends.program import Program
from refnn.core.array import Array
from refnn.core.autodiff import Tape
from refnn.core.dtypes import accumulator
from refnn.core.identities import alias
from refnn.core.operation import Derivatives, Flags
from refnn.ops.elementwise import to_dtype, zeros
from refnn.transforms.control.dataflow import reached_outputs
from refnn.transforms.flags import compact, cut, only, settle, spread
from refnn.transforms.trace import Closure, Trace

Counts: TypeAlias = tuple[int, int]  # of a body's carry and rows; its constants follow
State: TypeAlias = tuple[Derivatives, Derivatives]  # the carry's cotangents, the constants' sums


class TapedStep:
    """A body, traced under a tape that watches the `needed` inputs and the carry that they reach.

    `hidden` are the arrays that its derivative rules added to the constants.
    """

    def __init__(self, body: Program, counts: Counts, needed: Flags) -> None:
        self.body, self.counts = body, counts
        self._walks: dict[tuple[bool, ...], Closure] = {}
        carry, rest = cut(needed, counts[0])
        needed = settle(carry, lambda carry: reached_outputs(body, [*carry, *rest])) + rest

        def forward(*args: Array) -> Sequence[Array]:
            self._tape, self._sources = Tape(), args
            for x in compact(only(args, needed)):
                self._tape.watch(x)
            with self._tape.differentiating():
                self._outputs = body(*args)
            return self._outputs

        self._home = Trace()
        closure = self._home.run(forward, body.input_types)
        self._forward, self.hidden = closure.program, closure.hidden_inputs()
        self._live = list(map(self._tape.follows, self._outputs))
        varying = set(self._forward.inputs[: sum(counts)])
        for step in self._forward.steps:
            if not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
        self._varying, self.rows = varying, cut(self._forward.inputs, *counts)[1]
        self.kept: list[int] = []
        # A rule that can't run is an error only if the real cotangents reach it.
        with contextlib.suppress(Exception):
            self.kept = self.residuals(self.walk(self._live))

    def walk(self, seeded: Flags) -> Closure:
        """Trace the way from the `seeded` outputs' cotangents to those of the inputs.

        The others must be None rather than zeros, which could meet an infinite slope and be NaN.
        """
        key = tuple(a and b for a, b in zip(seeded, self._live, strict=True))
        if key not in self._walks:
            tape, types = self._tape, [y.type for y in compact(only(self._outputs, key))]
            self._walks[key] = Trace().run(
                lambda *seeds: tape.backward(
                    list(tape.entries), self._outputs, spread(seeds, key), self._sources
                ),
                types,
            )
        return self._walks[key]

    def uses(self, walk: Closure) -> list[int]:
        """List the values of the forward step that a walk reads."""
        return [x.buffer for x in walk.captured if x.home is self._home]

    def residuals(self, walk: Closure) -> list[int]:
        """List those that must be kept: the rows are at hand, and some are the same each step."""
        return [i for i in self.uses(walk) if i in self._varying and i not in self.rows]

    def keeping(self, kept: Sequence[int]) -> Program:
        """Return the body, with `hidden` as further constants and `kept` as further outputs."""
        return self._forward.replace(outputs=(*self._forward.outputs, *kept))

    def invariants(self, walk: Closure, constants: Sequence[Array]) -> dict[int, Array]:
        """Compute the values that a walk reads and that are the same in every step."""
        wanted = tuple(i for i in self.uses(walk) if i not in self._varying)
        inputs = self._forward.inputs[sum(self.counts) :]
        program = self._forward.replace(inputs=inputs, outputs=wanted).pruned()
        return dict(zip(wanted, program(*constants, *self.hidden), strict=True))

    def pull_back(
        self, walk: Closure, seeds: Derivatives, rows: Derivatives, known: dict[int, Array]
    ) -> Derivatives:
        """Replay a walk, on these rows and `known` values of the forward step."""
        values = dict(zip(self.rows, rows, strict=True)) | known
        captured = [values[x.buffer] if x.home is self._home else x for x in walk.captured]
        inputs = [*compact(only(seeds, self._live)), *compact(captured), *walk.read_cells()]
        found: Derivatives = walk.finish(walk.program(*inputs))
        return found


class BackwardStep:
    """One step of any loop's gradient, given the cotangents of the loop's results."""

    def __init__(self, step: TapedStep, cotangents: Derivatives) -> None:
        self._step, count = step, step.counts[0]
        last, outputs = cut([g is not None for g in cotangents], count)
        carried = settle(last, lambda flags: reached(step.walk([*flags, *outputs])))
        self.walk = step.walk(carried + outputs)
        self.kept = step.residuals(self.walk)
        self.active = carried + reached(self.walk)[count:]
        self._types = step.body.input_types
        carry, _, sums = self._filled([*cotangents[:count], *[None] * (len(self.active) - count)])
        self.start: State = carry, tree.map(_widened, sums)

    def _filled(self, found: Derivatives) -> list[list[Array | None]]:
        filled = [
            None if not active else zeros(t) if g is None else g
            for g, active, t in zip(found, self.active, self._types, strict=True)
        ]
        return cut(filled, *self._step.counts)

    def __call__(
        self, state: State, outputs: Derivatives, rows: Derivatives, known: dict[int, Array]
    ) -> tuple[State, Derivatives]:
        """Return the next state, and the cotangents of this step's rows."""
        found = self._step.pull_back(self.walk, [*state[0], *outputs], rows, known)
        carry, of_rows, constants = self._filled(found)
        sums = tree.map(lambda total, g: total + _widened(g), list(state[1]), constants)
        return (carry, sums), of_rows

    def finish(self, state: State, rows: Derivatives = ()) -> Derivatives:
        """Return the cotangents of the loop's arguments."""
        found = [*state[0], *rows, *state[1]]
        return [None if g is None else to_dtype(g, t.dtype) for g, t in zip(found, self._types)]


def _widened(g: Array) -> Array:
    return alias(to_dtype(g, accumulator(g.dtype)), weak=False)


def reached(walk: Closure) -> list[bool]:
    """Say which of the cotangents that a traced function returns are not None."""
    return [g is not None for g in walk.result.structure.unflatten(walk.result.types)]
