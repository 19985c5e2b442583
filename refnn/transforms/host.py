"""Calls from a program back to Python, with the data that it has when it runs.

A compiler drops what no result needs, and keeps no order but that of the data. So a call that has
an effect takes a token from a cell and puts back a new one. Traces thread cells through `jit`,
loops and branches, and the calls then run once each, in the order in which they were written.
"""

import functools
from collections.abc import Sequence

import numpy as np

from refnn import ops, tree
from refnn.core.array import Array, Mutable, as_array, from_host, read_variables
from refnn.core.cell import Cell
from refnn.core.dtypes import ArrayType, as_dtype
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.interpreter import EVALUATE, current, interpreter
from refnn.core.operation import Flags
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.transforms.batching import Batched, batch_size, batch_type, map_all, row_by_row
from refnn.transforms.callback import Callback, Flat, Types

VMAP_METHODS = (None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all")

_PURE, _EFFECT = Callback("pure_callback"), Callback("io_callback", has_effects=True)


def pure_callback(
    callback: Function,
    result_shape_dtypes: PyTree,
    *args: PyTree,
    vmap_method: str | None = None,
    **kwargs: PyTree,
) -> PyTree:
    """Return `callback(*args, **kwargs)`, which is called with data even under `jit`.

    It may use NumPy, and must have no effect, since it may be called twice or never. Its results
    must have the shapes and dtypes of the tree `result_shape_dtypes`, or ShapeError is raised. It
    has no derivative. `vmap` calls it for each row; with `vmap_method="broadcast_all"` once, with
    a batch axis on every argument; with "expand_dims" once, and that axis is 1 long where shared.

    >>> from refnn import jit
    >>> jit(lambda x: pure_callback(np.cbrt, x, x))(jnp.array([8.0]))
    Array([2.], dtype=float32)
    """
    if vmap_method not in VMAP_METHODS:
        raise ValueError(f"vmap_method must be one of {VMAP_METHODS}, not {vmap_method!r}.")
    function, arrays, types, structure = _flat(callback, result_shape_dtypes, args, kwargs)
    return structure.unflatten(_call_pure(function, arrays, types, vmap_method))


def io_callback(
    callback: Function, result_shape_dtypes: PyTree, *args: PyTree, **kwargs: PyTree
) -> PyTree:
    """Like `pure_callback`, for a function that has effects, such as writing a log.

    It is called each time the program reaches it, in order, and under `vmap` for each row. No
    gradient passes through it. If `result_shape_dtypes` is None, so is the result.

    >>> from refnn import jit
    >>> logged = jit(lambda x: io_callback(print, None, 2 * x))
    >>> logged(1), logged(4)
    2
    8
    (None, None)
    """
    function, arrays, types, structure = _flat(callback, result_shape_dtypes, args, kwargs)
    checked, arrays = _checked(function, types), list(map(stop_gradient, arrays))
    if current().bottom is EVALUATE:
        return structure.unflatten(checked(*arrays))
    token = _order().get()
    token, *results = _call_effect(
        lambda token, *xs: [token, *checked(*xs)], [token, *arrays], [token.type, *types]
    )
    _order().set(token)
    return structure.unflatten(results)


@functools.cache
def _order() -> Cell:
    # The token is empty, so that it is the same in every row of a `vmap`.
    return Cell(from_host(np.zeros(0, np.int32)), "the order of effects", home=EVALUATE)


def _flat(
    callback: Function, like: PyTree, args: PyTree, kwargs: PyTree
) -> tuple[Function, list[Array], Types, tree.Structure]:
    """Return a function of flat arrays, its arguments, and its result's types and structure."""
    leaves, given = tree.flatten((args, kwargs))
    numeric = Array | Mutable | np.ndarray | np.generic | int | float
    places = [i for i, x in enumerate(leaves) if isinstance(x, numeric)]
    others = {i: x for i, x in enumerate(leaves) if i not in places}  # such as text
    wanted, structure = tree.flatten(like)

    def function(*arrays: Array) -> list[ArrayLike]:
        known = others | dict(zip(places, arrays, strict=True))
        args, kwargs = given.unflatten(known[i] for i in sorted(known))
        result = read_variables(callback(*args, **kwargs))
        return [] if like is None else tree.leaves(result)

    types = [ArrayType(tuple(x.shape), as_dtype(x.dtype)) for x in wanted]
    return function, [as_array(leaves[i]) for i in places], types, structure


def _checked(function: Function, types: Types) -> Flat:
    """Return `function`, hidden from every interpreter, and held to results of these types."""

    def checked(*args: Array) -> list[Array]:
        with interpreter.set(EVALUATE):
            found = list(map(np.asarray, function(*args)))
        # NumPy's 64 bits narrow as usual, unless they are what was declared.
        wide = {i: t.dtype for i, (y, t) in enumerate(zip(found, types)) if y.dtype == t.dtype}
        results = [from_host(y, wide.get(i)) for i, y in enumerate(found)]
        if [y.type[:2] for y in results] != [t[:2] for t in types]:
            raise ShapeError(
                f"A callback returned [{', '.join(str(y.type) for y in results)}], but its "
                f"result_shape_dtypes are [{', '.join(map(str, types))}]."
            )
        return results

    return checked


def _call_pure(
    function: Function, args: Sequence[Array], types: Types, method: str | None
) -> Sequence[Array]:
    checked = _checked(function, types)

    def batch(mapped: Flags, *args: Array) -> Batched:
        rows, whole = batch_size(args, mapped), function
        if method == "broadcast_all":
            args = tuple(map_all(rows, args, mapped))
        elif method == "expand_dims":
            args = tuple(map_all(1, args, mapped))
        else:
            whole = row_by_row(checked, mapped, types)
        stacked = [batch_type(t, rows) for t in types]
        return _call_pure(whole, args, stacked, method), [True] * len(types)

    return _PURE.call(checked, args, types, batch)


def _call_effect(function: Flat, args: Sequence[Array], types: Types) -> Sequence[Array]:
    def batch(mapped: Flags, *args: Array) -> Batched:
        stacked = [batch_type(t, batch_size(args, mapped)) for t in types]
        token, *results = _call_effect(row_by_row(function, mapped, types), args, stacked)
        return [ops.reshape(token, shape=(0,)), *results], [False, *[True] * len(results)]

    return _EFFECT.call(function, args, types, batch)
