"""Values as short text, and text that shows well in a terminal and in a notebook."""

import functools
import html
from collections.abc import Iterable, Mapping

import numpy as np

from refnn.core.array import Array, Mutable
from refnn.stack.shapes import ShapeDtype
from refnn.transforms.abstract import ShapeDtypeStruct

MAX_ITEMS = 6  # of a container
MAX_LENGTH = 60  # of any other value


class Text(str):
    """A string that needs no `print` at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        return f"<pre>{html.escape(self)}</pre>"


def array_type(shape: Iterable[int], dtype: object) -> str:
    """Such as `float32[2,3]`. The dtype may be anything that names one."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)
    return f"{name}[{','.join(map(str, shape))}]"


def describe(value: object, depth: int = 3) -> str:
    """Give an array by its type, and a container by its first items."""
    if isinstance(value, Mutable):
        return f"variable {getattr(value, 'name', '')}"
    if not isinstance(value, Mapping | tuple | list):
        if isinstance(value, Array | np.ndarray | np.generic | ShapeDtypeStruct | ShapeDtype):
            return array_type(value.shape, value.dtype)
        plain = value is None or isinstance(value, str | int | float)
        text = repr(value) if plain else name_of(value)
        return text if len(text) <= MAX_LENGTH else f"{text[: MAX_LENGTH - 3]}..."
    if not depth:
        return "..."
    if isinstance(value, Mapping):
        items = [f"{key}: {describe(x, depth - 1)}" for key, x in list(value.items())[:MAX_ITEMS]]
    else:
        items = [describe(x, depth - 1) for x in value[:MAX_ITEMS]]
    inside = ", ".join(items + ["..."] * (len(value) > MAX_ITEMS))
    if isinstance(value, tuple):
        return f"{type(value).__name__ if hasattr(value, '_fields') else ''}({inside})"
    return f"[{inside}]" if isinstance(value, list) else f"{{{inside}}}"


def arguments(args: Iterable[object], kwargs: Mapping[str, object]) -> list[str]:
    return [*map(describe, args), *(f"{key}={describe(x)}" for key, x in kwargs.items())]


def name_of(thing: object) -> str:
    """The name of a function, or else that of an object's class."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return str(getattr(thing, "__name__", type(thing).__name__)).lstrip("_")
