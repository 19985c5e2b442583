"""Finds backends by name: built in, registered, installed, or written as `module:attribute`."""

import functools
import pkgutil

from refnn.backends.interface import Backend, BackendUnavailableError

BUILT_IN = {
    "reference": "refnn.backends.reference:ReferenceBackend",
    "cpu": "refnn.backends.cpu:CpuBackend",
    "cupy": "refnn.backends.cupy:CupyBackend",
}
REGISTERED: dict[str, Backend] = {}


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {entry.name: entry.value for entry in entry_points(group="refnn.backends")}


@functools.cache
def _load(target: str) -> Backend:
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BackendUnavailableError(
            f"Can't load the backend {target!r}: {error}. Write it as module:attribute, and "
            "install the module or put its folder on PYTHONPATH."
        ) from error
    return _checked(found() if isinstance(found, type) and issubclass(found, Backend) else found)


def _checked(backend: object) -> Backend:
    if isinstance(backend, Backend) and not isinstance(getattr(backend, "name", None), str):
        raise TypeError(f'{type(backend).__name__} has no name. Give it one: `name = "mine"`.')
    if not isinstance(backend, Backend):
        raise TypeError(
            f"{backend!r} is not a backend. Subclass refnn.backends.Backend, give the class a "
            "`name`, and pass an instance."
        )
    return backend


def names() -> list[str]:
    """List the names that `get` knows, whether or not this machine can run them."""
    return list({**BUILT_IN, **REGISTERED, **_installed()})


def get(name: str | Backend) -> Backend:
    """Return the backend of this name, or the one at `module:attribute`.

    An unknown name raises ValueError, and a backend that can't run here a RuntimeError.

    >>> get("reference")
    <backend 'reference'>
    """
    if not isinstance(name, str):
        return _checked(name)
    if name in REGISTERED:
        return REGISTERED[name]
    target = name if ":" in name else BUILT_IN.get(name) or _installed().get(name)
    if target is None:
        raise ValueError(
            f"There is no backend named {name!r}. Choose one of {', '.join(names())}, or name "
            "your own as module:attribute."
        )
    return _load(target)


def register(backend: Backend) -> None:
    """Make `backend` known under its `name`, in place of any registered before."""
    if _checked(backend).name in BUILT_IN:
        raise ValueError(f"{backend.name!r} is a built-in backend. Give yours another name.")
    REGISTERED[backend.name] = backend
