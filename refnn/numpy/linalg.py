"""Norms of vectors and matrices."""

import math

from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike
from refnn.numpy.arithmetic import abs, sqrt, square
from refnn.numpy.conversion import convert
from refnn.numpy.logic import where
from refnn.numpy.promotion import as_float
from refnn.numpy.reductions import scale_of
from refnn.numpy.shapes import Axes, as_axes, squeeze
from refnn.ops.elementwise import widened

__all__ = ["norm"]

Order = float | str | None


def norm(
    x: ArrayLike, ord: Order = None, axis: Axes | None = None, keepdims: bool = False
) -> Array:
    """Return the size of the vectors along one `axis`, or of the matrices along two, as floats.

    By default it is the root of the sum of squares, over any axes. Otherwise:

    - for vectors, `sum(abs(x) ** ord) ** (1 / ord)`. 0 counts the elements other than zero, and
      `inf` and `-inf` give the greatest and the least magnitude.
    - for matrices, "fro" is the default. 1 gives the greatest sum of magnitudes down a column,
      `inf` along a row, and -1 and `-inf` the least. The orders that need singular values, which
      are 2, -2 and "nuc", raise NotImplementedError.

    >>> norm([3, -4]).item(), norm([[1, -2], [3, 4]], ord=1).item()
    (5.0, 6.0)
    """
    a = as_float(x)
    wide = widened(a)
    axes = tuple(range(a.ndim)) if axis is None else as_axes(axis, a.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ShapeError(f"A norm is over one axis or two, not the axes {axes} of {a.type}.")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        scale = scale_of(wide, axes)
        result = scale * sqrt(square(wide / scale).sum(axes, keepdims=True))
    elif len(axes) == 1:
        result = _vector_norm(abs(wide), ord, *axes)
    else:
        result = _matrix_norm(abs(wide), ord, *axes)
    return convert(result if keepdims else squeeze(result, axes), a.dtype)


def _vector_norm(magnitudes: Array, ord: float | str, axis: int) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"The order of a vector norm is a number, such as jnp.inf, not {ord!r}.")
    if ord == math.inf:
        return magnitudes.max(axis, keepdims=True, initial=0)
    if ord == -math.inf:
        return magnitudes.min(axis, keepdims=True)
    if ord == 0:
        return (magnitudes != 0).sum(axis, keepdims=True)
    if ord == 1:
        return magnitudes.sum(axis, keepdims=True)
    # Relative to the element that counts most, no power overflows.
    unit = _vector_norm(stop_gradient(magnitudes), ord * math.inf, axis)
    unit = where((unit > 0) & (unit < math.inf), unit, 1)
    return unit * ((magnitudes / unit) ** float(ord)).sum(axis, keepdims=True) ** (1 / float(ord))


def _matrix_norm(magnitudes: Array, ord: float | str, rows: int, columns: int) -> Array:
    if ord in (2, -2, "nuc"):
        raise NotImplementedError(
            f"The matrix norm of order {ord!r} needs singular values, which refnn doesn't compute. "
            'Use "fro", 1 or inf, or call `numpy.linalg.norm` on the host.'
        )
    if isinstance(ord, str) or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(f'The order of a matrix norm is "fro", 1, -1, inf or -inf, not {ord!r}.')
    summed, compared = (rows, columns) if ord in (1, -1) else (columns, rows)
    return _vector_norm(magnitudes.sum(summed, keepdims=True), ord * math.inf, compared)
