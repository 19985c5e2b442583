"""`dot_general` is one `matmul`, of operands whose axes are merged into three."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PrecisionLike
from refnn.numpy.shapes import as_shape
from refnn.ops.precision import takes_precision

__all__ = ["batch_matmul", "dot", "dot_general"]

_Pair: TypeAlias = tuple[Sequence[int], Sequence[int]]
DotDimensionNumbers: TypeAlias = tuple[_Pair, _Pair]


@takes_precision
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Sum products, given `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`, all lists of axes.

    The result has the batch axes, then the other axes of `lhs`, then those of `rhs`. Axes that
    don't pair up raise TypeError.

    >>> dot_general(jnp.ones((5, 2, 3)), jnp.ones((3, 5, 4)), (([2], [0]), ([0], [1]))).shape
    (5, 2, 4)
    """
    x, y = jnp.asarray(lhs), jnp.asarray(rhs)
    (x_summed, y_summed), (x_batch, y_batch) = (map(as_shape, pair) for pair in dimension_numbers)
    left, (batch, rows, inner) = _merged(x, x_batch, x_summed)
    right, (other_batch, columns, other_inner) = _merged(y, y_batch, y_summed)
    if (batch, inner) != (other_batch, other_inner):
        raise ShapeError(f"The axes {dimension_numbers} of {x.type} and {y.type} differ in size.")
    product = jnp.matmul(left, right.mT, preferred_element_type=preferred_element_type)
    return product.reshape((*batch, *rows, *columns))


def _merged(x: Array, batch: Sequence[int], summed: Sequence[int]) -> tuple[Array, list[list[int]]]:
    """Return `x` as [batch, others, summed], or a matrix, and the sizes that went into each."""
    others = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    if sorted(order := [*batch, *others, *summed]) != list(range(x.ndim)):
        raise ShapeError(f"{summed} and {batch} must be distinct axes of {x.type}, from 0.")
    sizes = [[x.shape[axis] for axis in axes] for axes in (batch, others, summed)]
    return x.transpose(order).reshape([math.prod(part) for part in sizes[not batch :]]), sizes


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`dot_general`, by default the usual product of two vectors or matrices."""
    if dimension_numbers is None:
        if not {jnp.ndim(lhs), jnp.ndim(rhs)} <= {1, 2}:
            raise ShapeError("Without `dimension_numbers`, dot takes only vectors and matrices.")
        dimension_numbers = ((jnp.ndim(lhs) - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


@takes_precision
def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: PrecisionLike = None) -> Array:
    """Multiply two stacks of matrices, whose leading axes must be equal."""
    rank = jnp.ndim(lhs)
    if not 2 <= rank == jnp.ndim(rhs):
        raise ShapeError(f"{jnp.shape(lhs)} and {jnp.shape(rhs)} aren't like stacks of matrices.")
    return dot_general(lhs, rhs, (((rank - 1,), (rank - 2,)), (range(rank - 2),) * 2))
