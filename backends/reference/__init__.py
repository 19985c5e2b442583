"""The reference backend: the spec in code."""

import numpy as np

from refnn.backends.interface import Backend, Kernel
from refnn.backends.reference.kernels import Kernels, table


class ReferenceBackend(Backend):
    """The spec in code: textbook NumPy, primitives only."""

    name = "reference"

    def __init__(self) -> None:
        # Infinities and NaN are results like any other, so NumPy mustn't warn about them.
        quietly = np.errstate(all="ignore")
        kernels = table(Kernels(np, "scipy.special"))
        self._kernels = {op: quietly(kernel) for op, kernel in kernels.items()}

    def kernel(self, op: str) -> Kernel | None:
        return self._kernels.get(op)
