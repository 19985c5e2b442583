"""A forward derivative, with its point fixed, is a linear program of the tangents alone.

`linearize` replays that program on other tangents. A `custom_jvp` transposes it, which is right
only if it really is linear, so that is checked.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from refnn import tree
from refnn.backends.program import Program, Step
from refnn.core.array import Array, flatten_arrays
from refnn.core.autodiff import pull_back
from refnn.core.dtypes import is_float
from refnn.core.interpreter import interpreter
from refnn.core.operation import Derivatives, Flags
from refnn.core.typing import PyTree
from refnn.ops.elementwise import zeros
from refnn.transforms.flags import cut, settle
from refnn.transforms.staging import Staging
from refnn.transforms.trace import Equation

# These are linear in all their floats together. The last two are taken on trust.
_ADDITIVE = {"add", "subtract", "negative", "cast", "where", "concatenate", "alias", "barrier"}
_ADDITIVE |= {"scatter_add", "scatter_set", "custom_vjp", "callback"}


class Linear(NamedTuple):
    """`program` takes the tangents and then `residuals`, and gives the leaves of `structure`."""

    program: Program
    residuals: Sequence[Array]
    structure: tree.Structure

    def __call__(self, *tangents: Array) -> list[Array]:
        return self.program(*tangents, *self.residuals)

    def transposed(self, cotangents: Derivatives) -> Derivatives:
        """A linear map has the same derivative everywhere, and that is its transpose."""
        origin = list(map(zeros, self.program.input_types[: self._count]))
        return pull_back(self.__call__, origin, [is_float(x.dtype) for x in origin], cotangents)

    def check(self, what: str) -> None:
        floats = [is_float(t.dtype) for t in self.program.input_types[: self._count]]
        _dependent(self.program, floats + [False] * len(self.residuals), what)

    @property
    def _count(self) -> int:
        return len(self.program.inputs) - len(self.residuals)


def stage(
    function: Callable[..., tuple[PyTree, PyTree]], primals: Sequence[Array]
) -> tuple[PyTree, Linear]:
    """Call `function(*tangents) -> (output, tangent)` once, before the tangents are known."""
    staging = Staging()
    trace, tangents = staging.trace, staging.trace.placeholders(x.type for x in primals)
    with interpreter.set(staging):
        output, tangent = function(*tangents)
    (outputs, structure), (moving, of_moving) = flatten_arrays(output), flatten_arrays(tangent)
    unknown = list(filter(staging.follows, outputs))
    of_unknown, numbers = trace.numbers(unknown), trace.numbers(moving)
    residuals, captured = [x for x, _ in trace.captured.values()], trace.captured.values()
    inputs = (*trace.numbers(tangents), *(number for _, number in captured))
    trace.captured = {}  # placeholders point back to the trace, which would keep these alive
    program = Program(inputs, {}, trace.steps, numbers, trace.types)
    if unknown:  # they came out of one loop with the tangents, but any tangents will do
        origin = [zeros(x.type) for x in primals]
        late = iter(program.replace(outputs=of_unknown).pruned()(*origin, *residuals))
        outputs = [next(late) if staging.follows(y) else y for y in outputs]
    return structure.unflatten(outputs), Linear(program.pruned(), residuals, of_moving)


def _dependent(program: Program, tangents: Flags, what: str) -> list[bool]:
    """Say which outputs depend on the flagged inputs. Raises TypeError unless that is linearly."""

    def apply(step: Step, flags: list[bool]) -> Sequence[bool]:
        equation, params = cast(Equation, step.kernel), step.params
        if not any(flags):
            return [False] * len(step.outputs)
        if step.op == "scan":
            carry, rest = cut(flags, params["counts"][0])
            carry = settle(carry, lambda carry: _dependent(params["body"], [*carry, *rest], what))
            return carry + _dependent(params["body"], carry + rest, what)[len(carry) :]
        if step.op == "switch":
            parts = cut(flags[1:], *(len(branch.inputs) for branch in params["branches"]))
            each = [_dependent(branch, own, what) for branch, own in zip(params["branches"], parts)]
            return list(map(any, zip(*each, strict=True)))
        if step.op in ("remat", "call", "custom_jvp"):
            return _dependent(params["body"], flags, what)
        multilinear = step.op == "multiply" or getattr(equation.op, "linear", False)
        if all(is_float(program.dtypes[i]) for i in step.outputs) and (
            step.op in _ADDITIVE
            or (multilinear and sum(flags) == 1)
            or (step.op in ("divide", "linalg.solve") and not flags[1])
        ):
            return [True] * len(step.outputs)
        raise TypeError(
            f"{what} passes a tangent to `{step.op}` at {equation.site}, so it isn't linear in the "
            "tangents, and reverse mode can't run it backward. Give the function a custom_vjp."
        )

    return program.evaluate(apply, tangents)
