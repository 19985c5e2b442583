"""A static argument is fixed before tracing: the function sees its value, not a placeholder."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np

from refnn.core.typing import Function


def as_positions(argnums: int | Iterable[int] | None) -> tuple[int, ...]:
    return (argnums,) if isinstance(argnums, int) else tuple(argnums or ())


def bind_static(
    function: Function, args: tuple[Any, ...], positions: Iterable[int]
) -> tuple[Function, tuple[Any, ...], dict[int, Any]]:
    """Fix some arguments: (a function of the others, the others, the fixed ones by position)."""
    static = {i % len(args): args[i] for i in positions if -len(args) <= i < len(args)}
    count = len(args)

    def of_dynamic(*dynamic: Any, **kwargs: Any) -> Any:
        rest = iter(dynamic)
        return function(*[static[i] if i in static else next(rest) for i in range(count)], **kwargs)

    return of_dynamic, tuple([x for i, x in enumerate(args) if i not in static]), static


def static_key(static: dict[Any, Any]) -> frozenset[Any]:
    """Return what a cache tells these values by. ValueError if one is unhashable."""
    try:
        return frozenset([(place, _typed(value)) for place, value in static.items()])
    except TypeError as error:
        raise ValueError(
            f"Static arguments must be hashable, but jit got an {error}. Pass a tuple for a list, "
            "and leave arrays out of static_argnums."
        ) from None


def _typed(value: Any) -> Any:
    """Python holds 1, 1.0 and True equal, and 0.0 and -0.0, though they trace differently."""
    if isinstance(value, float | np.floating):
        return type(value), float(value).hex()
    return type(value), tuple(map(_typed, value)) if isinstance(value, tuple) else value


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
