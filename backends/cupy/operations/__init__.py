"""The plan of each operation.

A planner is `planner(plan, *tensors, **params)`. It adds launches to the plan, and returns a tensor
or a formula, or a tuple of those.
"""

from collections.abc import Callable
from typing import Any

from refnn.backends.cupy.operations import (
    elementwise,
    indexing,
    moves,
    norms,
    products,
    reductions,
    softmax,
    windows,
)

Planner = Callable[..., Any]

PRIMITIVES: dict[str, Planner] = {
    op: planner
    for family in (elementwise, indexing, moves, products, reductions, windows)
    for op, planner in family.PRIMITIVES.items()
}
COMPOSITES: dict[str, Planner] = elementwise.COMPOSITES | norms.COMPOSITES | softmax.COMPOSITES

# These take formulas as well as tensors, and launch nothing, so they can be chained.
FORMULAS = {*elementwise.PRIMITIVES, *elementwise.COMPOSITES}

# A gradient is given all its operation's arguments and results. These are the ones that it ignores.
UNREAD = {
    "relu_grad": (1,),
    "gelu_grad": (2,),
    "dropout_grad": (1, 2, 3),
    "layer_norm_grad": (4,),
    "batch_norm_grad": (4,),
    "attention_grad": (5,),
}
