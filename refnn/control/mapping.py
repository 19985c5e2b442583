"""`vmap` traces a function on one row, and replays it on all of them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from refnn import numpy as jnp
from refnn import tree
from refnn.control.batching import map_as, row_type, run_batched
from refnn.core.array import Array, as_array, read_variables
from refnn.core.errors import ShapeError
from refnn.core.interceptors import Function
from refnn.core.trace import Trace


class Rows:
    """The arguments of a call to a mapped function, with each mapped axis moved to the front."""

    def __init__(self, args: Any, kwargs: Any, in_axes: Any, axis_size: int | None) -> None:
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._leaves, self._structure = tree.flatten((args, kwargs))
        axes = _axis_of_each_leaf("in_axes", in_axes, args) + [0] * len(tree.leaves(kwargs))
        self.arrays: dict[int, Array] = {}  # by position among the leaves
        for i, axis in enumerate(axes):
            if axis is not None:
                x = as_array(self._leaves[i])
                if not -x.ndim <= axis < x.ndim:
                    raise ShapeError(
                        f"vmap can't map axis {axis} of {x.type}. Give an argument that all rows "
                        "share None in in_axes."
                    )
                self.arrays[i] = jnp.moveaxis(x, axis, 0)
        sizes = [len(x) for x in self.arrays.values()]
        if axis_size is not None:
            sizes.append(operator.index(axis_size))
        if len(set(sizes)) != 1 or sizes[0] < 0:
            raise ShapeError(
                f"vmap needs one number of rows, from axis_size or the axes in in_axes, but got "
                f"{sizes} for the shapes {[jnp.shape(self._leaves[i]) for i in self.arrays]}."
            )
        self.size = sizes[0]

    def call(self, function: Function, row: Sequence[Array]) -> Any:
        """Call `function` with `row` in place of the mapped arguments."""
        replaced = dict(zip(self.arrays, row, strict=True))
        leaves = [replaced.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        args, kwargs = self._structure.unflatten(leaves)
        return read_variables(function(*args, **kwargs))


def map_rows(function: Function, arrays: Sequence[Array], size: int, out_axes: Any) -> Any:
    """Return what `function(*row)` gives for each of `size` rows, stacked along `out_axes`."""
    closure = Trace().run(function, list(map(row_type, arrays)))
    hidden = closure.hidden_inputs()
    given = [True] * len(arrays) + [False] * len(hidden)
    results, mapped = run_batched(closure.program, [*arrays, *hidden], given)

    outputs, (structure, types) = list(results), closure.result
    flags = iter(mapped[len(types) :])
    for cell, signature in closure.writes.items():
        if any(list(itertools.islice(flags, len(signature.types)))):
            raise ValueError(
                f"Under vmap, {cell.name!r} is given a value that differs from row to row, but it "
                "can hold only one. Return the value, and reduce and store it outside vmap. "
                "For rows that draw keys of their own, pass split_rng=not running_init()."
            )
    axes = _axis_of_each_leaf("out_axes", out_axes, structure.unflatten(outputs[: len(types)]))
    for i, axis in enumerate(axes):
        if axis is not None:
            if not -len(types[i].shape) - 1 <= axis <= len(types[i].shape):
                raise ShapeError(f"vmap can't stack rows of {types[i]} along out_axes={axis}.")
            (stacked,) = map_as([True], size, [outputs[i]], [mapped[i]])
            outputs[i] = jnp.moveaxis(stacked, 0, axis)
        elif mapped[i]:
            raise ValueError(
                f"vmap's out_axes is None for the result {types[i]}, which differs from row to "
                "row. Name the axis to stack it along."
            )
    return closure.finish(outputs)


def _axis_of_each_leaf(name: str, axes: Any, values: Any) -> list[int | None]:
    """Spread `axes`, which has the top of the structure of `values`, over all the leaves."""
    given, structure = tree.flatten(axes, is_leaf=lambda axis: axis is None)
    if not all(axis is None or type(axis) is int for axis in given):
        raise TypeError(f"vmap's {name} must be made of integers and None, not {axes!r}.")
    try:
        subtrees = structure.flatten_up_to(values)
    except ValueError as error:
        raise ValueError(f"vmap's {name}={axes!r} doesn't fit its values. {error}") from None
    return [axis for axis, sub in zip(given, subtrees, strict=True) for _ in tree.leaves(sub)]
