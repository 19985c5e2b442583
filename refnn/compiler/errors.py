"""An error in a compiled program names the kernel that is wrong, and the user's line.

A built-in kernel is left bare, for the sake of speed and so that its backend can fuse it. Any other
is wrapped in a check.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from refnn.backends.interface import Backend, Buffer, Executable, Kernel, as_results, check_result
from refnn.backends.program import Program, Step, call_kernel
from refnn.core.array import Array
from refnn.core.dtypes import ArrayType
from refnn.core.placement import use_backend
from refnn.core.scope import Scope
from refnn.transforms.sites import add_site, has_site
from refnn.transforms.trace import Equation

_stepping = Scope("stepping", False)


def checked_kernel(equation: Equation, types: Sequence[ArrayType], backend: Backend) -> Kernel:
    """Return the kernel for a traced step, in a program whose values have these `types`."""
    op, site = equation.op, equation.site
    kernel = _elsewhere(equation, types, backend) if equation.backend else op.kernel(backend)
    assert kernel, f"{op} should have been expanded"
    if backend.is_built_in(op.name, kernel):
        return kernel
    promised = [types[i] for i in equation.outputs]

    def checked(*buffers: Buffer, **params: object) -> Buffer:
        try:
            returned = kernel(*buffers, **params)
            for buffer, t in zip(as_results(op.name, backend, returned, len(promised)), promised):
                check_result(op.name, backend, buffer, t)
        except Exception as error:
            if not isinstance(error, IndexError):  # which a GPU may raise for an earlier step
                add_site(error, site)
            raise
        return returned

    return checked


def _elsewhere(equation: Equation, types: Sequence[ArrayType], home: Backend) -> Kernel:
    """Return a kernel of `home` that runs the step eagerly, on the backend that it asks for."""
    takes, chosen = [types[i] for i in equation.inputs], equation.backend or home

    def kernel(*buffers: Buffer, **params: object) -> Buffer:
        args = [Array(t, home, buffer) for t, buffer in zip(takes, buffers, strict=True)]
        with use_backend(chosen):
            results = [y.buffer_on(home) for y in equation.op.evaluate(args, params)]
        return results[0] if len(results) == 1 else tuple(results)

    return kernel


def run_now(
    equation: Equation, step: Step, args: list[Buffer], backend: Backend
) -> Sequence[Buffer]:
    """Run one step and wait for it, so that any error is its own and has its site."""

    def run() -> Sequence[Buffer]:
        results = call_kernel(step, args)
        for buffer in results:
            backend.synchronize(buffer)
        return results

    return equation.run(run)


def locating_errors(
    executable: Executable, program: Program, equations: Iterable[Equation], backend: Backend
) -> Executable:
    """Return `executable`, such that its IndexError has the site of the step that is to blame.

    Programs are pure, so that step can be found by running them again, one step at a time.
    """
    origin = {equation.outputs: equation for equation in equations}

    def apply(step: Step, args: list[Buffer]) -> Sequence[Buffer]:
        return run_now(origin[step.outputs], step, args, backend)

    def run(*buffers: Buffer) -> Sequence[Buffer]:
        if _stepping.get():  # this is the body of a loop or a branch
            return program.evaluate(apply, buffers)
        try:
            return executable(*buffers)
        except IndexError as error:
            if has_site(error):
                raise
            first = error
        pure = takewhile(lambda step: not _has_effects(origin[step.outputs]), program.steps)
        with _stepping.set(True):
            program.replace(steps=list(pure), outputs=()).evaluate(apply, buffers)
        raise first  # it comes after an effect, or a GPU had kept it from before this call

    return run


def _has_effects(value: object) -> bool:
    """Say whether an equation has effects, in itself or in a body among its parameters."""
    if isinstance(value, Equation):
        return value.op.has_effects or any(map(_has_effects, value.params.values()))
    parts = value.equations if isinstance(value, Program) else value
    return isinstance(parts, tuple | list) and any(map(_has_effects, parts))
