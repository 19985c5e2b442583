"""`jit` traces a function once for each kind of call, and afterwards only replays the program."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from refnn.compiler.call import STALE, Replay
from refnn.core import scope
from refnn.core.array import Array
from refnn.core.typing import Function
from refnn.transforms.signature import Signature
from refnn.transforms.static import bind_static, static_key, static_parameters
from refnn.transforms.trace import trace

MAX_PROGRAMS = 64  # for each jitted function; the one unused for longest makes way
MAX_VARIANTS = 4  # of each of those, for cells and static attributes that change and change back


def jit(
    fun: Function | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: Any = None,
    donate_argnames: Any = None,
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

    @functools.lru_cache(maxsize=MAX_PROGRAMS)
    def cache(signature: Signature, key: Any) -> list[Replay]:
        return []

    latest: list[Replay] = []  # the likeliest to fit the next call

    @functools.wraps(fun, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        function, static = fun, None
        if positions or names:
            function, args, by_position = bind_static(fun, args, positions)
            by_name = {name: kwargs.pop(name) for name in names if name in kwargs}
            function, static = (
                functools.partial(function, **by_name),
                static_key({**by_position, **by_name}),
            )
        for inlining in scope.INLINING:
            if inlining() is not None:
                arrays, signature = _split_arguments(args, kwargs)
                args, kwargs = signature.structure.unflatten(arrays)
                return function(*args, **kwargs)
        key = static, *[value() for value in scope.KEYED]
        for replay in latest:
            if replay.key == key:
                matched = replay.arguments.quick_match((args, kwargs))
                if matched is not None and (result := replay.again(matched)) is not STALE:
                    return result
        return look_up(function, key, *_split_arguments(args, kwargs))

    def look_up(function: Function, key: Any, arrays: list[Array], signature: Signature) -> Any:
        try:
            cached = cache(signature, key)
        except TypeError:  # an interceptor or a node's static data is unhashable
            cached = []
        latest[:] = cached
        for replay in cached:
            if (result := replay.again(arrays)) is not STALE:
                return result
        closure = trace(lambda args, kwargs: function(*args, **kwargs), signature)
        replay = Replay(closure, signature, key)
        if replay.reusable():
            cached[:] = [replay, *cached[: MAX_VARIANTS - 1]]
            latest[:] = cached
        return replay.first(arrays)

    return jitted


def _split_arguments(args: Any, kwargs: Any) -> tuple[list[Array], Signature]:
    try:
        return Signature.split((args, kwargs))
    except TypeError as error:
        raise TypeError(
            f"{error} A jitted function takes trees of arrays; name any other argument in "
            "static_argnums or static_argnames."
        ) from None
