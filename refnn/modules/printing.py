"""A module prints as the call that built it, less the arguments that were left at their default."""

import inspect
import pprint
from collections.abc import Iterator

_WIDTH = 80


def format_call(cls: type, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    """Write `cls(*args, **kwargs)` on one line if it fits, else with a line for each argument.

    >>> class Point:
    ...     def __init__(self, x, y=0, z=0): ...
    >>> format_call(Point, (1, 0), {"z": "up"})
    "Point(x=1, z='up')"
    """
    parts = [(label, pprint.pformat(value)) for label, value in _arguments(cls, args, kwargs)]
    line = f"{cls.__name__}({', '.join(label + text for label, text in parts)})"
    if len(line) <= _WIDTH:
        return line
    rows = ""
    for label, text in parts:
        head = f"    {label}"
        rows += head + text.replace("\n", "\n" + " " * len(head)) + ",\n"
    return f"{cls.__name__}(\n{rows})"


def _arguments(
    cls: type, args: tuple[object, ...], kwargs: dict[str, object]
) -> Iterator[tuple[str, object]]:
    signature = inspect.signature(cls)
    for name, value in signature.bind_partial(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield from (("", item) for item in value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield from ((f"{key}=", item) for key, item in value.items())
        elif repr(value) != repr(parameter.default):  # Arrays don't answer `!=` with a bool.
            yield f"{name}=", value
