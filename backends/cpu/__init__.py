"""The default backend: the reference, with faster kernels where it matters, and a compiler."""

import contextvars
import functools
from typing import Any

import numpy as np

from refnn.backends.cpu import bits, norms, pointwise, primitives, softmax, windows
from refnn.backends.cpu.compiler import compile_listing
from refnn.backends.interface import Backend, Executable, Kernel, Listing
from refnn.backends.reference.kernels import Kernels, table

# NumPy keeps its error state in a context variable. Running in a copy of this context silences
# its warnings for a tenth of the cost of `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def _quietly(function: Kernel) -> Kernel:
    @functools.wraps(function, updated=())
    def kernel(*buffers: Any, **params: Any) -> Any:
        return _QUIET.copy().run(function, *buffers, **params)

    return kernel


class CpuBackend(Backend):
    """Tuned NumPy: fused composites, and under jit planned buffers."""

    name = "cpu"

    def __init__(self) -> None:
        self._writing = {
            op: kernel
            for family in (primitives, windows, pointwise, norms, softmax, bits)
            for op, kernel in family.KERNELS.items()
        }
        self._bare = {**table(Kernels(np, "scipy.special")), **self._writing}
        for op in ("slice", "gather"):
            self._bare[op] = primitives.detached(self._bare[op])
        self._kernels = {op: _quietly(function) for op, function in self._bare.items()}

    def kernel(self, op: str) -> Kernel | None:
        return self._kernels.get(op)

    def compile(self, listing: Listing) -> Executable:
        # A subclass may have replaced a kernel, and then nothing is known about it.
        own = {kernel: self._bare[op] for op, kernel in self._kernels.items()}
        return np.errstate(all="ignore")(compile_listing(listing, own, self._writing))
