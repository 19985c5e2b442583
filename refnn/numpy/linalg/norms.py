"""Norms of vectors and matrices."""

import math

from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike
from refnn.numpy.arithmetic import abs, sqrt, square
from refnn.numpy.conversion import convert
from refnn.numpy.linalg.factorizations import svdvals
from refnn.numpy.logic import where
from refnn.numpy.promotion import as_float
from refnn.numpy.reductions import scale_of
from refnn.numpy.shapes import Axes, axes_or_all, expand_dims, moveaxis, squeeze
from refnn.ops.elementwise import widened

__all__ = ["matrix_norm", "norm", "vector_norm"]

Order = float | str | None


def norm(
    x: ArrayLike, ord: Order = None, axis: Axes | None = None, keepdims: bool = False
) -> Array:
    """Return the size of the vectors along one `axis`, or of the matrices along two, as floats.

    By default it is the root of the sum of squares, over any axes. Otherwise:

    - for vectors, `sum(abs(x) ** ord) ** (1 / ord)`. 0 counts the elements other than zero, and
      `inf` and `-inf` give the greatest and the least magnitude.
    - for matrices, "fro" is the default. 1 gives the greatest sum of magnitudes down a column,
      `inf` along a row, and -1 and `-inf` the least. 2 and -2 give the greatest and the least
      singular value, and "nuc" their sum.

    >>> norm([3, -4]).item(), norm([[1, -2], [3, 4]], ord=1).item()
    (5.0, 6.0)
    """
    a = as_float(x)
    wide = widened(a)
    axes = axes_or_all(axis, a.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ShapeError(f"A norm is over one axis or two, not the axes {axes} of {a.type}.")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        scale = scale_of(wide, axes)
        result = scale * sqrt(square(wide / scale).sum(axes, keepdims=True))
    elif len(axes) == 1:
        result = _vector_norm(abs(wide), ord, *axes)
    elif ord in (2, -2, "nuc"):
        values = svdvals(moveaxis(wide, axes, (-2, -1)))
        result = _vector_norm(values, 1 if isinstance(ord, str) else ord * math.inf, -1)
        result = expand_dims(result[..., 0], axes)
    else:
        result = _matrix_norm(abs(wide), ord, *axes)
    return convert(result if keepdims else squeeze(result, axes), a.dtype)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Order = "fro") -> Array:
    """Return the `norm` of the matrices in the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


def vector_norm(
    x: ArrayLike, /, *, axis: Axes | None = None, keepdims: bool = False, ord: Order = 2
) -> Array:
    """Return the `norm` of the elements along any axes, by default all, taken as one vector."""
    a = as_float(x)
    axes = axes_or_all(axis, a.ndim)
    moved, rest = moveaxis(a, axes, range(-len(axes), 0)), a.ndim - len(axes)
    result = norm(moved.reshape(*moved.shape[:rest], math.prod(moved.shape[rest:])), ord, -1)
    return expand_dims(result, axes) if keepdims else result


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
    if isinstance(ord, str) or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(
            f'The order of a matrix norm is "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}.'
        )
    summed, compared = (rows, columns) if ord in (1, -1) else (columns, rows)
    return _vector_norm(magnitudes.sum(summed, keepdims=True), ord * math.inf, compared)
