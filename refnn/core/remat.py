"""Rematerialization trades memory for a second run.

A tape keeps every operation's arguments and results. Made into one operation, a whole function
leaves only its own; the backward pass replays its program to get the rest again.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from refnn.core.array import Array
from refnn.core.autodiff import pull_back
from refnn.core.identities import barrier
from refnn.core.operation import Cotangents, Operation
from refnn.core.program import Program
from refnn.core.signature import Signature
from refnn.core.static import as_positions, bind_static
from refnn.core.trace import trace


def _replay_backward(
    cotangents: Cotangents,
    results: Sequence[Array],
    args: Sequence[Array],
    needed: Sequence[bool],
    body: Program,
) -> Cotangents:
    # Without the barrier `jit` would merge the second run with the first, and keep it all.
    return pull_back(body, [barrier(x) for x in args], needed, cotangents)


remat_call = Operation(
    "remat",
    lambda *types, body: body.output_types,
    _replay_backward,
    definition=lambda *args, body: body(*args),
)


def remat(
    fun: Callable[..., Any],
    *,
    prevent_cse: bool = True,
    policy: Any = None,
    static_argnums: int | Iterable[int] = (),
) -> Callable[..., Any]:
    """Return `fun`, changed so that its gradient recomputes its intermediate values.

    `fun` is traced, so it runs once in Python, and draws keys and writes state once.
    `prevent_cse` and `policy` change no result in JAX, and are ignored: all is recomputed.
    """
    positions = as_positions(static_argnums)

    @functools.wraps(fun, updated=())
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= i < len(args) for i in positions):
            raise ValueError(
                f"remat has static_argnums={positions}, but got {len(args)} arguments."
            )
        of_dynamic, dynamic, _ = bind_static(fun, args, positions)
        arrays, signature = Signature.split((dynamic, kwargs))
        closure = trace(lambda args, kwargs: of_dynamic(*args, **kwargs), signature)
        inputs = [*arrays, *closure.hidden_inputs()]
        return closure.finish(remat_call.results(*inputs, body=closure.program))

    return rematerialized
