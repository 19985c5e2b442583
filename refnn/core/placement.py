"""The backend in force: where new arrays are put, and whose kernels run."""

import functools
import os
from contextlib import AbstractContextManager
from typing import Any

from refnn import backends
from refnn.backends import Backend
from refnn.core.scope import Scope

_chosen: Scope[Backend | None] = Scope("backend", None, under_jit="key")


def use_backend(backend: str | Backend) -> AbstractContextManager[Any]:
    """Compute on `backend` within a `with` block. Arrays move there when they are first used.

    Outside any such block the backend is the one named by REFNN_BACKEND, or else `cpu`.
    An unknown name raises ValueError.
    """
    return _chosen.set(backends.get(backend))


def current_backend() -> Backend:
    return _chosen.get() or _default()


@functools.cache
def _default() -> Backend:
    try:
        return backends.get(os.environ.get("REFNN_BACKEND", "").strip() or "cpu")
    except ValueError as error:
        raise ValueError(f"{error} The name comes from REFNN_BACKEND.") from None
