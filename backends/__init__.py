"""Backends hold buffers and run kernels. They know nothing of arrays, gradients or modules."""

from refnn.backends.interface import Backend, BackendUnavailableError
from refnn.backends.registry import get, names, register

__all__ = ["Backend", "BackendUnavailableError", "get", "names", "register"]
