"""The primitives that move elements, most of them by changing a view, and threefry."""

import numpy as np

from refnn.backends.cupy.codegen import Planner, assign, computed, copy, reshape, zeros
from refnn.backends.cupy.plan import Plan
from refnn.backends.cupy.tensors import Shape, Tensor


def unslice(plan: Plan, x: Tensor, *, shape: Shape, ranges: tuple[range, ...]) -> Tensor:
    y = zeros(plan, shape, x.dtype)
    copy(plan, x, y.slice(ranges))
    return y


def concatenate(plan: Plan, *parts: Tensor, axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    y, start = plan.empty(tuple(shape), parts[0].dtype), 0
    for x in parts:
        copy(plan, x, y.strided(x.shape, y.strides, start * y.strides[axis]))
        start += x.shape[axis]
    return y


def threefry(plan: Plan, key: Tensor, counter: Tensor) -> Tensor:
    both = computed("threefry", np.dtype(np.uint64), key.pick(0, -1), key.pick(1, -1), counter)
    words = [computed("word", key.dtype, both, code=code) for code in ("{}", "{} >> 32")]
    y = plan.empty((*both.shape, 2), key.dtype)
    assign(plan, [(y.pick(i, -1), word) for i, word in enumerate(words)])
    return y


PRIMITIVES: dict[str, Planner] = {
    "broadcast": lambda plan, x, shape: x.broadcast(shape),
    "slice": lambda plan, x, ranges: x.slice(ranges),
    "transpose": lambda plan, x, axes: x.transpose(axes),
    "concatenate": concatenate,
    "reshape": reshape,
    "threefry": threefry,
    "unslice": unslice,
}
