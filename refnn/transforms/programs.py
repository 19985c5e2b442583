"""`make_program` shows what a trace writes down."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from refnn import tree
from refnn.backends.program import Program
from refnn.core.typing import Function, PyTree
from refnn.transforms.abstract import type_of
from refnn.transforms.signature import Signature, leave_unread
from refnn.transforms.static import as_positions, bind_static
from refnn.transforms.trace import Closure, trace


def trace_abstract(
    function: Function, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> Closure:
    """Trace a call whose arguments may be ShapeDtypeStructs as well as arrays."""
    leaves, structure = leave_unread(*tree.flatten((args, kwargs)))
    signature = Signature(structure, tuple(map(type_of, leaves)))
    return trace(lambda args, kwargs: function(*args, **kwargs), signature)


def make_program(fun: Function, static_argnums: int | Iterable[int] = ()) -> Callable[..., Program]:
    """Return a function that takes `fun`'s arguments and returns its program, for printing.

    Constants, such as the 2 here, are inputs that follow the arguments.

    >>> make_program(lambda x: (2 * x).sum())(refnn.ShapeDtypeStruct((3,), "float32"))
    program(v0: float32[3], v1: float32[]):
      v2: float32[3] = multiply(v1, v0)
      v3: float32[] = sum(v2, axes=(0,), keepdims=False)
      return v3
    """

    @functools.wraps(fun, updated=())
    def traced(*args: PyTree, **kwargs: PyTree) -> Program:
        of_dynamic, dynamic, _ = bind_static(fun, args, as_positions(static_argnums))
        return trace_abstract(of_dynamic, dynamic, kwargs).program

    return traced
