"""The kernels: for each family of operations, its CUDA and the planners that launch it.

A planner is `planner(plan, *tensors, **params)`. It adds launches to the plan, and returns a tensor
or an expression, or a tuple of those.
"""

import functools

from refnn.backends.cupy.codegen import Planner
from refnn.backends.cupy.kernels import (
    attention,
    convolution,
    elementwise,
    indexing,
    linalg,
    norms,
    products,
    reductions,
    rotary,
    shapes,
    softmax,
    special,
    windows,
)

PRIMITIVES: dict[str, Planner] = {
    op: planner
    for family in (convolution, elementwise, indexing, shapes, products, reductions, windows)
    for op, planner in family.PRIMITIVES.items()
}
PRIMITIVES |= linalg.PRIMITIVES | special.PRIMITIVES  # which are outside the catalog
COMPOSITES: dict[str, Planner] = {
    op: planner
    for family in (attention, elementwise, norms, rotary, softmax)
    for op, planner in family.COMPOSITES.items()
}

# The same operations, where `precision` asks for TF32.
for _table, _ops in [
    (PRIMITIVES, ["matmul", *convolution.PRIMITIVES]),
    (COMPOSITES, ["flash_attention", "flash_attention_grad"]),
]:
    _table |= {f"{op}_tf32": functools.partial(_table[op], tf32=True) for op in _ops}

# These take expressions as well as tensors, and launch nothing, so they can be fused.
FUSIBLE = {*elementwise.PRIMITIVES, *elementwise.COMPOSITES, *special.PRIMITIVES}

# A gradient is given all its operation's arguments and results. These are the ones that it ignores.
UNREAD = {
    "relu_grad": (1,),
    "gelu_grad": (2,),
    "exact_gelu_grad": (1, 2),
    "swiglu_grad": (3,),
    "rms_norm_grad": (3,),
    "shrink_rows_grad": (1, 2),
    "dropout_grad": (1, 2, 3),
    "layer_norm_grad": (4,),
    "batch_norm_grad": (4,),
    "attention_grad": (5, 6),
}
# These are told `skip_last=True` if nothing reads their last result, which may be very large.
SKIPS_LAST = {"attention", "flash_attention_grad", "flash_attention_grad_tf32"}
