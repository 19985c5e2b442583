"""The default backend: the reference, with faster kernels where it matters, and a compiler.

`kernels` lists the kernels, and `compiler` the passes.
"""

import contextvars
import functools

import numpy as np

from refnn.backends.cpu.compiler import compile_program
from refnn.backends.cpu.kernels import BARE
from refnn.backends.interface import Backend, Buffer, Executable, Kernel
from refnn.backends.program import Program

# NumPy keeps its error state in a context variable. Setting that directly silences its warnings
# for a fraction of the cost of `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
((_ERROR_STATE, _IGNORE),) = _QUIET.items()

# glibc gives large freed blocks back to the system, and then each new array costs more in page
# faults than in arithmetic. Its limits follow the largest block that it has freed, up to 32 MiB:
# see "dynamic mmap threshold" in mallopt(3). This one is never touched.
np.empty(31 << 20, np.uint8)

_FLOAT32 = np.dtype(np.float32)


def _quietly(function: Kernel) -> Kernel:
    @functools.wraps(function, updated=())
    def kernel(*buffers: Buffer, **params: object) -> Buffer:
        token = _ERROR_STATE.set(_IGNORE)
        try:
            if plain is None:
                return function(*buffers, **params)
            for x in buffers:
                if x.dtype is not _FLOAT32:
                    return function(*buffers, **params)
            return plain(*buffers, out=None, **params)
        finally:
            _ERROR_STATE.reset(token)

    plain = getattr(function, "plain", None)  # without the wrapper that widens 16-bit floats
    return kernel


_VIEWS = ("broadcast", "reshape", "slice", "transpose")  # which have nothing to warn of
_KERNELS = {op: bare if op in _VIEWS else _quietly(bare) for op, bare in BARE.items()}


class CpuBackend(Backend):
    """Tuned NumPy: fused composites, and under jit planned buffers."""

    name = "cpu"

    def kernel(self, op: str) -> Kernel | None:
        return _KERNELS.get(op)

    def is_built_in(self, op: str, kernel: Kernel) -> bool:
        return kernel is _KERNELS.get(op)

    def compile(self, program: Program) -> Executable:
        return _quietly(compile_program(program, self.is_built_in))
