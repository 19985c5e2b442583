"""`jit` traces a function once for each kind of call, and afterwards only runs the program."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Iterable

from refnn.backends.keys import exact
from refnn.compiler.call import STALE, CompiledCall, Key, structure_key
from refnn.compiler.lowering import collector_paused
from refnn.core import scope
from refnn.core.array import Array
from refnn.core.typing import Function, PyTree
from refnn.transforms.scalars import pack_scalars
from refnn.transforms.signature import Signature
from refnn.transforms.static import (
    bind_static,
    check_hashable,
    in_order,
    sees_keyword_order,
    static_parameters,
)
from refnn.transforms.trace import trace

MAX_PROGRAMS = 64  # for each jitted function; the one unused for longest makes way
MAX_VARIANTS = 4  # of each of those, for cells and static attributes that change and change back


def jit(
    fun: Function | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
) -> Function:
    """Return a function that computes what `fun` does, from a compiled program.

    `fun` runs in Python once for each combination of argument shapes and dtypes, static
    arguments (which must be hashable) and scopes in force. Arrays that it closes over are frozen
    at that run. Inside a context `jit` simply calls `fun`. Donation is accepted and ignored.

    >>> @jit
    ... def double(x):
    ...     print("tracing", x)
    ...     return 2 * x
    >>> float(double(1.0)), float(double(4.0))
    tracing Traced<float32[]>
    (2.0, 8.0)
    """
    if fun is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    if not callable(fun):
        raise TypeError(f"jit takes a function, as in jit(f)(x), but got {fun!r}.")
    positions, names = static_parameters(fun, static_argnums, static_argnames)

    sees_order = functools.cache(lambda: sees_keyword_order(fun))

    @functools.lru_cache(maxsize=MAX_PROGRAMS)
    def cache(*key: Hashable) -> list[CompiledCall]:
        return []

    def entry(signature: Signature, key: Key) -> list[CompiledCall]:
        try:
            return cache(structure_key(signature), signature, key)
        except TypeError:  # an interceptor or a node's static data is unhashable
            return []

    latest: list[CompiledCall] = []  # the likeliest to fit the next call

    @functools.wraps(fun, updated=())
    def jitted(*args: PyTree, **kwargs: PyTree) -> PyTree:
        function = fun
        static: list[object] = []
        if len(kwargs) > 1 and sees_order():
            function = in_order(fun, kwargs)
            static.append(tuple(kwargs))
        if positions or names:
            function, args, by_position = bind_static(function, args, positions)
            by_name = {name: kwargs.pop(name) for name in names if name in kwargs}
            function = functools.partial(function, **by_name)
            values = [*by_position.values(), *by_name.values()]
            check_hashable(values)
            static += [*by_position, *by_name, *values]
        for inlining in scope.INLINING:
            if inlining() is not None:
                arrays, signature = _split_arguments(args, kwargs)
                args, kwargs = signature.structure.unflatten(arrays)
                return function(*args, **kwargs)
        scopes = tuple(map(operator.call, scope.KEYED))
        for call in latest:
            snapshot, traced_under = call.key
            if scopes == traced_under and (
                not (static or snapshot) or snapshot == _snapshot(static, scopes)
            ):
                matched = call.arguments.quick_match((args, kwargs))
                if matched is not None and (result := call.again(matched)) is not STALE:
                    return result
        arrays, signature = _split_arguments(args, kwargs)
        latest[:] = cached = entry(signature, (_snapshot(static, scopes), scopes))
        for call in cached:
            if (result := call.again(arrays)) is not STALE:
                return result
        with collector_paused():
            closure = trace(lambda args, kwargs: function(*args, **kwargs), signature)
            key = _snapshot(static, scopes), scopes  # anew: the function may have changed them
            call = CompiledCall(closure, signature, key)
        if call.reusable():
            cached = entry(signature, key)
            latest[:] = cached[:] = [call, *cached[: MAX_VARIANTS - 1]]
        return call.first(arrays)

    return jitted


def _snapshot(static: list[object], scopes: tuple[object, ...]) -> Hashable:
    """Return the exact state of the user's objects: static arguments and interceptors, if any."""
    stacks = [value for value in scopes if type(value) is tuple and any(map(callable, value))]
    return exact(static + stacks) if static or stacks else None


def _split_arguments(args: PyTree, kwargs: PyTree) -> tuple[list[Array], Signature]:
    try:
        return Signature.split(pack_scalars((args, kwargs)))
    except TypeError as error:
        raise TypeError(
            f"{error} A jitted function takes trees of arrays; name any other argument in "
            "static_argnums or static_argnames."
        ) from None
