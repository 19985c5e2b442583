"""A static argument is fixed before tracing: the function sees its value, not a placeholder."""

import inspect
from collections.abc import Iterable

from refnn.core.typing import Function, PyTree


def as_positions(argnums: int | Iterable[int] | None) -> tuple[int, ...]:
    if argnums is None:
        return ()
    return tuple(argnums) if isinstance(argnums, Iterable) else (argnums,)


def bind_static(
    function: Function, args: tuple[PyTree, ...], positions: Iterable[int]
) -> tuple[Function, tuple[PyTree, ...], dict[int, object]]:
    """Fix some arguments: (a function of the others, the others, the fixed ones by position)."""
    static = {i % len(args): args[i] for i in positions if -len(args) <= i < len(args)}
    count = len(args)

    def of_dynamic(*dynamic: PyTree, **kwargs: PyTree) -> PyTree:
        rest = iter(dynamic)
        return function(*[static[i] if i in static else next(rest) for i in range(count)], **kwargs)

    return of_dynamic, tuple([x for i, x in enumerate(args) if i not in static]), static


def check_hashable(values: Iterable[object]) -> None:
    try:
        hash(tuple(values))
    except TypeError as error:
        raise ValueError(
            f"Static arguments must be hashable, but jit got an {error}. Pass a tuple for a list, "
            "and leave arrays out of static_argnums."
        ) from None


def in_order(function: Function, keywords: Iterable[str]) -> Function:
    """Return `function`, given its keyword arguments in this order although a tree sorts them."""
    names = tuple(keywords)
    return lambda *args, **kwargs: function(*args, **{name: kwargs[name] for name in names})


def sees_keyword_order(function: Function) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it has no signature
        return True
    return any(p.kind is p.VAR_KEYWORD for p in parameters)


def static_parameters(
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
    unknown: list[int | str] = []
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
