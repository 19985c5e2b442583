"""Backends hold buffers and run kernels. They know nothing of arrays, gradients or modules.

interface  what a backend is; `registry` finds one by name
dtypes     the one table of dtypes
program    a straight line of steps, which a backend may compile
fusion     groups elementwise steps, for any backend's compiler
keys       cache keys that tell apart whatever computes differently

The built-in backends are `reference`, `cpu` and `cupy`.
"""

from refnn.backends.interface import Backend, BackendUnavailableError
from refnn.backends.registry import get, names, register

__all__ = ["Backend", "BackendUnavailableError", "get", "names", "register"]
