"""To standardize along any axes, lay the array out as a table and let a composite do the rest.

`ops.batch_norm` standardizes each column of a table and `ops.layer_norm` each row, and both then
scale and offset each column. So the two differ only in which axes become the rows, and
`ops.rms_norm` is the second with no mean and no offset. These are plain functions of arrays,
which layers of any kind can call.
"""

import math
from collections.abc import Sequence

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.operation import Operation
from refnn.core.typing import ArrayLike
from refnn.numpy.shapes import as_axes
from refnn.ops.elementwise import widened


def batch_normalize(
    x: Array, axes: Sequence[int], scale: ArrayLike, offset: ArrayLike, eps: float
) -> tuple[Array, Array, Array]:
    """Return `standardized x * scale + offset`, and the mean and variance over `axes`.

    It is one operation if `scale` and `offset` are constant along `axes`.
    """
    rows = sorted(as_axes(axes, x.ndim))
    y, mean, variance = _as_table(ops.batch_norm, x, rows, eps, scale, offset)
    shape = collapsed(x.shape, rows)
    return y, mean.reshape(shape), variance.reshape(shape)


def layer_normalize(
    x: Array,
    axes: Sequence[int],
    scale: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
    eps: float = 1e-5,
) -> Array:
    """Return `standardized x * scale + offset`, by the mean and variance over `axes`.

    One operation does all three if `scale` and `offset` vary along `axes` only.

    >>> layer_normalize(jnp.array([[1.0, 3.0], [0.0, 8.0]]), [-1], scale=2.0, eps=0).tolist()
    [[-2.0, 2.0], [-2.0, 2.0]]
    """
    return _along_rows(ops.layer_norm, x, axes, eps, scale, offset)


def rms_normalize(x: Array, axes: Sequence[int], scale: ArrayLike, eps: float) -> Array:
    """Return `x * scale`, divided by the root mean square of `x` over `axes`."""
    return _along_rows(ops.rms_norm, x, axes, eps, scale)


def collapsed(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """Return `shape` with 1 along `axes`."""
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def _along_rows(
    op: Operation, x: Array, axes: Sequence[int], eps: float, *affine: ArrayLike
) -> Array:
    columns = as_axes(axes, x.ndim)
    rows = [axis for axis in range(x.ndim) if axis not in columns]
    return _as_table(op, x, rows, eps, *affine)[0]


def _as_table(
    op: Operation, x: Array, rows: Sequence[int], eps: float, *affine: ArrayLike
) -> Sequence[Array]:
    """Run `op` with the axes `rows` merged into rows, and the others into columns.

    `affine` is the scale, and then the offset if `op` takes one.
    """
    scale, *offset = given = [jnp.asarray(v) for v in affine]
    one_row = tuple(collapsed(x.shape, rows))
    dtype = jnp.result_type(x, *given, 1.0)  # standardized integers are floats
    if jnp.broadcast_shapes(one_row, *(v.shape for v in given)) != one_row:  # they vary by row
        y, *statistics = _as_table(op, widened(x), rows, eps, 1.0, *[0.0] * len(offset))
        return sum(offset, y * scale).astype(dtype), *statistics

    leading = range(len(rows))
    x = jnp.moveaxis(x.astype(dtype), rows, leading)  # nothing moves if the channels are last
    table = x.reshape(math.prod(x.shape[: len(rows)]), math.prod(one_row))
    # A norm ignores the size of its input, but for an `eps` that a shrunk row still dwarfs.
    if op is not ops.batch_norm and table.shape[1] and dtype != "float16":  # whose squares fit
        table = ops.shrink_rows(table)
    vectors = [_for_each_column(v.astype(dtype), one_row) for v in given]
    y, *statistics = op.results(table, *vectors, eps=float(eps))
    return jnp.moveaxis(y.reshape(x.shape), leading, rows), *statistics


def _for_each_column(value: Array, one_row: Sequence[int]) -> Array:
    if value.size != math.prod(one_row):
        value = jnp.broadcast_to(value, one_row)
    return value.ravel()
