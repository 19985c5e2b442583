"""The reference backend: the spec in code. Each kernel stands beside its rules, in `refnn.ops`."""

import numpy as np

from refnn.backends.interface import Backend, Kernel

KERNELS: dict[str, Kernel] = {}  # of every primitive, by name. `refnn.ops` fills it.


class ReferenceBackend(Backend):
    """The spec in code: textbook NumPy, primitives only."""

    name = "reference"

    def __init__(self) -> None:
        # Infinities and NaN are results like any other, so NumPy mustn't warn about them.
        self._kernels = {op: np.errstate(all="ignore")(kernel) for op, kernel in KERNELS.items()}

    def kernel(self, op: str) -> Kernel | None:
        return self._kernels.get(op)

    def is_built_in(self, op: str, kernel: Kernel) -> bool:
        return kernel is self._kernels.get(op)
