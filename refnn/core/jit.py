"""`jit` traces a function once for each kind of call, and afterwards only replays the program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from refnn.core import scope
from refnn.core.array import Array
from refnn.core.replay import STALE, Replay
from refnn.core.trace import Signature, as_positions, bind_static, trace

Function = Callable[..., Any]

MAX_PROGRAMS = 64  # for each jitted function; the one unused for longest makes way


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
    positions, names = _static_parameters(fun, static_argnums, static_argnames)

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
                _key({**by_position, **by_name}),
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
        if cached and (result := cached[0].again(arrays)) is not STALE:
            return result
        closure = trace(lambda args, kwargs: function(*args, **kwargs), signature)
        replay = Replay(closure, signature, key)
        if replay.reusable():
            cached[:] = [replay]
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


def _key(static: dict[Any, Any]) -> frozenset[Any]:
    try:
        return frozenset([(place, _typed(value)) for place, value in static.items()])
    except TypeError as error:
        raise ValueError(
            f"Static arguments must be hashable, but jit got an {error}. Pass a tuple for a list, "
            "and leave arrays out of static_argnums."
        ) from None


def _typed(value: Any) -> Any:
    """Tell apart 1, 1.0 and True, which Python holds equal, though they trace differently."""
    return type(value), tuple(map(_typed, value)) if isinstance(value, tuple) else value


def _static_parameters(
    fun: Function, argnums: int | Iterable[int] | None, argnames: str | Iterable[str] | None
) -> tuple[list[int], list[str]]:
    """Return the static positions and names, so that it doesn't matter how one is passed."""
    positions = set(as_positions(argnums))
    names = {argnames} if isinstance(argnames, str) else set(argnames or ())
    if not positions and not names:
        return [], []
    parameters = list(inspect.signature(fun).parameters.values())
    kinds = {p.kind for p in parameters}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    unknown: list[Any] = []
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        unknown += [i for i in positions if not -len(positional) <= i < len(positional)]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown += names - {p.name for p in parameters}
    if unknown:
        raise ValueError(f"jit can't make {unknown} static: the function takes {positional}.")
    for i, name in enumerate(positional):
        if i in positions or name in names:
            positions.add(i)
            names.add(name)
    return sorted(positions), sorted(names)
