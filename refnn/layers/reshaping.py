"""Layers and wrappers that compute nothing: they change which axes the next function sees."""

import functools
import math
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import tree
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, Function, PyTree
from refnn.modules.module import Module


class Reshape(Module):
    """Keeps the first `preserve_dims` axes, and gives the rest `output_shape`, which may hold a -1.

    A negative `preserve_dims` counts the last axes to replace. An input with nothing beyond the
    preserved axes is returned as it is, and one that doesn't fit raises TypeError.

    >>> import refnn as hk
    >>> with hk.new_context():
    ...     hk.Reshape([-1, 2])(jnp.ones([8, 3, 4])).shape
    (8, 6, 2)
    """

    def __init__(
        self, output_shape: Sequence[int], preserve_dims: int = 1, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.output_shape, self.preserve_dims = tuple(output_shape), preserve_dims
        if preserve_dims == 0:
            raise ValueError("`preserve_dims` can't be 0. To reshape every axis, use `x.reshape`.")
        if self.output_shape.count(-1) > 1:
            raise ValueError(f"Only one size can be inferred, so {output_shape} needs fewer -1s.")

    def __call__(self, inputs: ArrayLike) -> Array:
        x = jnp.asarray(inputs)
        if x.ndim <= self.preserve_dims:
            return x
        kept, replaced = x.shape[: self.preserve_dims], x.shape[self.preserve_dims :]
        # The -1 is inferred from one example, because an empty batch would fit any size.
        known = math.prod(size for size in self.output_shape if size != -1)
        inferred = math.prod(replaced) // max(known, 1)
        shape = [inferred if size == -1 else size for size in self.output_shape]
        if math.prod(shape) != math.prod(replaced):
            raise ShapeError(
                f"The axes {replaced} of {x.type} can't take the shape {self.output_shape}. "
                f"Choose sizes whose product is {math.prod(replaced)}, or change `preserve_dims`."
            )
        return x.reshape((*kept, *shape))


class Flatten(Reshape):
    """Merges all the axes after the first `preserve_dims` into one."""

    def __init__(self, preserve_dims: int = 1, name: str | None = None) -> None:
        super().__init__((-1,), preserve_dims, name)


class BatchApply:
    """Calls `f` with the first `num_dims` axes of its arguments merged, and splits them again.

    Arguments and results may be trees. An argument with fewer axes passes as it is, and ValueError
    is raised if they all have.

    >>> BatchApply(lambda x: x.sum(axis=1))(jnp.ones([7, 8, 3])).shape
    (7, 8)
    """

    def __init__(self, f: Function, num_dims: int = 2) -> None:
        self._f, self.num_dims = f, num_dims

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        count = self.num_dims
        shapes = [jnp.shape(leaf) for leaf in tree.leaves((args, kwargs))]
        leading = next((shape[:count] for shape in shapes if len(shape) >= count), None)
        if leading is None:
            raise ValueError(
                f"BatchApply requires at least one input with {count} axes to merge, but got the "
                f"shapes {shapes}. Lower `num_dims`, or call the function directly."
            )

        def merge(x: ArrayLike) -> ArrayLike:
            shape = jnp.shape(x)
            if len(shape) < count:
                return x
            return jnp.reshape(x, (math.prod(shape[:count]), *shape[count:]))

        args, kwargs = tree.map(merge, (args, kwargs))
        outputs = self._f(*args, **kwargs)
        return tree.map(lambda y: jnp.reshape(y, leading + jnp.shape(y)[1:]), outputs)


def expand_apply(f: Function, axis: int = 0) -> Function:
    """Wrap `f`, so that its arguments gain an axis of size 1 and its results lose it again.

    It lets a function of batches take one example. `axis` must be 0 or -1, else ValueError.

    >>> expand_apply(lambda batch: batch.sum(axis=1))(jnp.ones([3])).item()
    3.0
    """
    if axis not in (0, -1):
        raise ValueError(
            f"expand_apply only supports axis=0 or axis=-1, which every array has, not {axis}."
        )

    @functools.wraps(f, updated=())
    def expanded(*args: PyTree, **kwargs: PyTree) -> PyTree:
        args, kwargs = tree.map(lambda x: jnp.expand_dims(x, axis), (args, kwargs))
        return tree.map(lambda y: jnp.squeeze(y, axis), f(*args, **kwargs))

    return expanded
