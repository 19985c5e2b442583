"""Settings for contexts and modules, for a `with` block or for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from refnn.core.scope import KEYED, Scope

__all__ = ["context", "set"]


class Settings(NamedTuple):
    """The settings, with their defaults."""

    check_jax_usage: bool = False
    module_auto_repr: bool = True
    restore_flatmap: bool = False
    rng_reserve_size: int = 1


# `set` writes to the box. All threads share the default one, and each `context` has its own.
_BOX = Scope("config", SimpleNamespace(settings=Settings()))


def current() -> Settings:
    """The settings in force."""
    settings: Settings = _BOX.get().settings
    return settings


# So `jit` must tell settings apart, rather than boxes.
KEYED.append(current)


def set(
    *,
    check_jax_usage: bool | None = None,
    module_auto_repr: bool | None = None,
    restore_flatmap: bool | None = None,
    rng_reserve_size: int | None = None,
) -> None:
    """Change settings for the whole process or, inside a `context`, until that ends.

    `module_auto_repr` makes modules print as the call that built them. `restore_flatmap` makes
    copies of an immutable dict immutable too. `rng_reserve_size` is how many keys a sequence splits
    off when it runs out; less than 1 raises ValueError. `check_jax_usage` changes nothing, since
    every transformation is safe in a context. None leaves a setting as it is.
    """
    if rng_reserve_size is not None and rng_reserve_size < 1:
        raise ValueError(f"rng_reserve_size must be at least 1, but it is {rng_reserve_size}.")
    values = check_jax_usage, module_auto_repr, restore_flatmap, rng_reserve_size
    changes: dict[str, Any] = {
        name: value for name, value in zip(Settings._fields, values) if value is not None
    }
    _BOX.get().settings = current()._replace(**changes)


@contextmanager
def context(
    *,
    check_jax_usage: bool | None = None,
    module_auto_repr: bool | None = None,
    restore_flatmap: bool | None = None,
    rng_reserve_size: int | None = None,
) -> Iterator[None]:
    """Change settings, as `set` does, for a `with` block in this thread or task.

    >>> with context(rng_reserve_size=8):
    ...     current().rng_reserve_size
    8
    """
    with _BOX.set(SimpleNamespace(settings=current())):
        set(
            check_jax_usage=check_jax_usage,
            module_auto_repr=module_auto_repr,
            restore_flatmap=restore_flatmap,
            rng_reserve_size=rng_reserve_size,
        )
        yield
