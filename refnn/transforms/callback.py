"""Some operations need data to run, such as a loop that decides when to stop.

Such an operation is written down whole when it is traced, and its definition runs only when the
program does. The simplest is a callback, whose definition is any Python function of arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from refnn.backends.interface import Backend, Buffer, Kernel
from refnn.core.array import Array
from refnn.core.autodiff import or_zeros, pull_back
from refnn.core.dtypes import ArrayType
from refnn.core.interpreter import EVALUATE, Params, interpreter
from refnn.core.operation import Derivative, Derivatives, Flags, Operation, Rule
from refnn.core.placement import use_backend
from refnn.transforms.flags import compact, only, spread
from refnn.transforms.jvp import push_forward

Flat: TypeAlias = Callable[..., Sequence[Array]]  # from arrays to arrays
Types: TypeAlias = Sequence[ArrayType]


class Control(Operation):
    """An operation whose definition needs data, and so can't be expanded in a program.

    A compiler may set `run(backend, *buffers, **params)`, a faster way to the same results.
    """

    run: Callable[..., Sequence[Buffer]] | None = None

    def kernel(self, backend: Backend) -> Kernel | None:
        if (run := self.run) is None:
            return None

        def kernel(*buffers: Buffer, **params: Any) -> Any:
            results = run(backend, *buffers, **params)
            return results[0] if len(results) == 1 else tuple(results)

        return kernel


class Callback(Control):
    """An operation that has a Python function of arrays among its parameters, and calls that."""

    def __init__(self, name: str, vjp: Derivative | None = None, has_effects: bool = False) -> None:
        super().__init__(
            name,
            lambda *_, function, types, batch: types[1],
            vjp,
            definition=lambda *args, function, types, batch: function(*args),
            differentiable=not has_effects,
        )
        self.run, self.has_effects = _run, has_effects

    def call(
        self, function: Flat, args: Sequence[Array], types: Types, batch: Rule | None = None
    ) -> Sequence[Array]:
        """Return `function(*args)`, which has these types, and is called only once there are data.

        `batch(mapped, *args)` may say how to do it for many rows at once.
        """
        takes = tuple(x.type for x in args)
        return self.results(*args, function=function, types=(takes, tuple(types)), batch=batch)


class _Differentiable(Callback):
    """Its function is pure and made of operations, so each derivative is one more callback."""

    def push_forward(
        self, args: Sequence[Array], tangents: Derivatives, params: Params
    ) -> tuple[Sequence[Array], Derivatives]:
        count, types = len(args), params["types"][1]
        present = [t is not None for t in tangents]

        def forward(*values: Array) -> list[Array]:
            ys, ts = push_forward(
                params["function"], values[:count], spread(values[count:], present)
            )
            return [*ys, *or_zeros(ts, ys)]

        found = callback(forward, [*args, *compact(tangents)], 2 * types)
        return found[: len(types)], found[len(types) :]


def _vjp(
    cotangents: Derivatives,
    results: Sequence[Array],
    args: Sequence[Array],
    needed: Flags,
    function: Flat,
    **_: object,
) -> Derivatives:
    count, present = len(args), [g is not None for g in cotangents]

    def backward(*values: Array) -> list[Array]:
        found = pull_back(function, values[:count], needed, spread(values[count:], present))
        return compact(only(or_zeros(found, values[:count]), needed))

    types = [x.type for x in compact(only(args, needed))]
    return spread(callback(backward, [*args, *compact(cotangents)], types), needed)


def _run(
    backend: Backend, *buffers: Buffer, function: Flat, types: tuple[Types, Types], batch: object
) -> list[Buffer]:
    with interpreter.set(EVALUATE), use_backend(backend):
        args = [Array(t, backend, x) for t, x in zip(types[0], buffers, strict=True)]
        return [y.buffer_on(backend) for y in function(*args)]


callback = _Differentiable("callback", _vjp).call
