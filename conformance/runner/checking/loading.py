"""A command names a function as `module:function` or `file.py:function`."""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from refnn.conformance.runner.errors import UsageError, suggestion
from refnn.core.scope import Scope

_wanted: Scope[tuple[ModuleType, str] | None] = Scope("wanted function", None)


class _Defined(BaseException):
    """Ends an import. It is no Exception, so that the module's handlers let it pass."""


def name_of(function: Callable[..., object]) -> str:
    """Return a name that `load` finds the function by, or nothing if it is no module's global."""
    inner = function.func if isinstance(function, functools.partial) else function
    homes = [sys.modules.get(getattr(inner, "__module__", None) or ""), sys.modules.get("__main__")]
    for module in filter(None, homes):
        for attribute in [name for name, x in vars(module).items() if x is function]:
            file = getattr(module, "__file__", None) or ""
            if module.__name__ != "__main__" and (module.__package__ or not file.endswith(".py")):
                return f"{module.__name__}:{attribute}"
            if os.path.isfile(file):
                inside = os.path.abspath(file).startswith(os.getcwd() + os.sep)
                return f"{os.path.relpath(file) if inside else file}:{attribute}"
    return ""


def load(name: str) -> Callable[..., object]:
    """Return the function of this name, or raise a UsageError."""
    place, _, path = name.rpartition(":")
    if not place or not all(map(str.isidentifier, path.split("."))):
        raise UsageError(f"Name the function as module:function or file.py:function, not {name!r}.")
    found: object = sys.modules.get(place) or _imported(place, path.partition(".")[0])
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            names = [name for name, x in inspect.getmembers(found) if callable(x)]
            own = [name for name, _ in inspect.getmembers(found, inspect.isfunction)]
            hint = f"{suggestion(attribute, names)} It has: {', '.join(own) or 'no function'}."
            raise UsageError(f"{place} has no {path!r}.{hint}")
        found = getattr(found, attribute)
    if not callable(found):
        raise UsageError(f"{name} is no function, but of the type {type(found).__name__}.")
    return found


def end_import() -> None:
    """A script may call `check` as it is imported. If `load` has its function by then, stop it."""
    if (wanted := _wanted.get()) and hasattr(*wanted):
        raise _Defined


def _imported(place: str, attribute: str) -> ModuleType:
    spec = _spec(place)
    if spec.name in sys.modules and not place.endswith(".py"):  # its package has imported it
        return sys.modules[spec.name]
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    assert spec.loader
    with _wanted.set((module, attribute)), suppress(_Defined):
        spec.loader.exec_module(module)
    return module


def _spec(place: str) -> ModuleSpec:
    spec = None
    if place.endswith(".py") and os.path.isfile(place):
        folder, file = os.path.split(os.path.abspath(place))
        sys.path.insert(0, folder)  # as for a script, which may import its neighbours
        spec = importlib.util.spec_from_file_location(file.removesuffix(".py"), place)
    elif all(map(str.isidentifier, place.split("."))) and not place.endswith(".py"):
        with suppress(ModuleNotFoundError):
            spec = importlib.util.find_spec(place)
    if spec is None:
        raise UsageError(f"There is no module or file {place!r}.")
    return spec
