"""A cache key must tell apart whatever computes differently, and `==` doesn't.

Python holds 1, 1.0 and True equal, and 0.0 and -0.0; no NaN equals itself; and an object still
equals itself after it has been changed.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_PLAIN = frozenset([int, str, bytes, type(None), type, FunctionType])  # `==` is right for these


def exact(value: object, seen: set[int] | None = None) -> Hashable:
    """Return a snapshot of `value` that equals only those of values with the same types and bits.

    >>> len({exact(x) for x in [(1,), (1.0,), (True,), 0.0, -0.0, float("nan"), float("nan")]})
    6
    """
    cls: type = type(value)
    if cls in _PLAIN:
        return value
    if isinstance(value, float):
        return cls, float.hex(value)
    seen = set() if seen is None else seen  # the objects on the way, which may form a cycle
    if isinstance(value, tuple | list):
        plain = _PLAIN.issuperset(map(type, value))
        return cls, tuple(value if plain else [exact(x, seen) for x in value])
    if isinstance(value, np.dtype | bool):
        return cls, value
    if isinstance(value, Mapping):
        return cls, tuple([(exact(k, seen), exact(x, seen)) for k, x in value.items()])
    if isinstance(value, set | frozenset):
        return cls, frozenset([exact(x, seen) for x in value])
    if isinstance(value, np.generic | np.ndarray | complex):
        array = np.asarray(value)
        return cls, array.dtype, array.shape, array.tobytes()
    if isinstance(value, range):
        return cls, value.start, value.stop, value.step
    if isinstance(value, MethodType):
        return cls, value.__func__, exact(value.__self__, seen)
    return _of_object(value, seen)


def _of_object(value: object, seen: set[int]) -> Hashable:
    cls: type = type(value)
    if id(value) in seen:
        return id(value)
    seen.add(id(value))
    if dataclasses.is_dataclass(cls) and cls.__eq__ is not object.__eq__:
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(cls)]
        key = cls, exact(fields, seen)
        seen.remove(id(value))  # it may well be met twice, which is no cycle
        return key
    state = exact(_attributes(value), seen)
    try:
        return cls, hash(value), value, state  # hashes first: `==` may compare elements
    except TypeError:
        return cls, ByIdentity(value), state


def _attributes(value: object) -> dict[str, object] | None:
    """Leave out lists, dicts and arrays: mostly logs and weights, which change all the time."""
    cls: type = type(value)
    if (slots := _slots(cls)) is None:
        return None
    held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return {name: x for name, x in held.items() if isinstance(x, Hashable)}


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[str] | None:
    """None says not to look inside. refnn's own objects keep whatever changes in cells."""
    if issubclass(cls, type | ModuleType) or re.match(r"refnn\.(?!conformance)", cls.__module__):
        return None
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


class ByIdentity:
    """Compares and hashes an object by its id, and keeps it alive so that the id stays its own."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def exact_cache(maxsize: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Like `functools.lru_cache`, but tell keyword arguments apart by `exact`."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.lru_cache(maxsize)
        def cached(key: Hashable, /, *args: Hashable, **params: Hashable) -> T:
            return function(*args, **params)

        def call(*args: Hashable, **params: Hashable) -> T:
            return cached(exact([*params.values()]) if params else None, *args, **params)

        return call

    return decorate
