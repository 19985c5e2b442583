"""The table of this backend's kernels, and what the compiler may assume about them.

Each file holds a family of kernels. They share `blocks`, `sums`, `threads` and `widening`.
"""

from refnn.backends.cpu.kernels import (
    attention,
    bits,
    convolution,
    erf,
    gelu,
    matmul,
    norms,
    pointwise,
    pooling,
    primitives,
    rounding,
    softmax,
    sums,
)
from refnn.backends.interface import Kernel
from refnn.backends.reference import KERNELS as REFERENCE

TUNED: dict[str, Kernel] = {
    **primitives.KERNELS,
    **sums.KERNELS,
    **matmul.KERNELS,
    **convolution.KERNELS,
    **pooling.KERNELS,
    **pointwise.KERNELS,
    **erf.KERNELS,
    **gelu.KERNELS,
    **norms.KERNELS,
    **softmax.KERNELS,
    **attention.KERNELS,
    **bits.KERNELS,
    **rounding.KERNELS,
}

# Every kernel, without the wrapper that silences NumPy: a compiled program is wrapped as a whole.
BARE: dict[str, Kernel] = REFERENCE | TUNED | norms.PASSING | {"broadcast": primitives.broadcast}
BARE |= {op: primitives.detached(BARE[op]) for op in ("slice", "gather")}

# These take `out`. All but the tuned kernels are steps that the compiler makes.
WRITING = {*TUNED, "fusion", "copy", "center", "conv_grads", "start"}

# These take no `out`, but always allocate. Any other such kernel may return a view of an argument.
ALLOCATING = {"argmax", "argmin", "join", "wait"}

# Each element of their results depends on that element of their arguments alone.
ELEMENTWISE = {*primitives.ELEMENTWISE, *pointwise.KERNELS, *erf.KERNELS, *gelu.KERNELS}
ELEMENTWISE -= {"dropout", "dropout_grad"}  # a draw depends on its place
