"""The table of this backend's kernels, and what the compiler may assume about them."""

import numpy as np

from refnn.backends.cpu import bits, convolution, norms, pointwise, pooling, primitives, softmax
from refnn.backends.interface import Kernel
from refnn.backends.reference.kernels import Kernels, table

TUNED: dict[str, Kernel] = {
    op: kernel
    for family in (primitives, convolution, pooling, pointwise, norms, softmax, bits)
    for op, kernel in family.KERNELS.items()
}

BARE: dict[str, Kernel] = {**table(Kernels(np, "scipy.special")), **TUNED}
BARE |= {op: primitives.detached(BARE[op]) for op in ("slice", "gather")}

# These take `out`. The last two are steps that the compiler makes.
WRITING = {*TUNED, "chain", "copy"}

# These take no `out`, but always allocate. Any other such kernel may return a view of an argument.
ALLOCATING = {"argmax", "argmin", "max", "min"}

# Each element of their results depends on that element of their arguments alone.
ELEMENTWISE = {*primitives.ELEMENTWISE, *pointwise.KERNELS} - {"dropout", "dropout_grad"}
