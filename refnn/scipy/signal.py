"""Convolution of two arrays with the same number of axes, as floats. Every `method` adds it up.

"full" gives every overlap, "valid" the complete ones, and "same" the middle, of `in1`'s shape.
"""

from typing import Any

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, PrecisionLike
from refnn.numpy.promotion import float_pair
from refnn.numpy.signatures import arguments_of
from refnn.ops.precision import takes_precision
from refnn.ops.products import product

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d"]


@takes_precision
def convolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """Return the sum of `in1[i] * in2[k - i]` over `i`, for each `k`."""
    x, w = float_pair(in1, in2)
    if x.ndim != w.ndim or not x.size or not w.size:
        raise ShapeError(f"Expected arrays of one rank, not empty, but got {x.type} and {w.type}.")
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'The mode must be "full", "same" or "valid", not {mode!r}.')
    if mode != "same" and x.size < w.size:
        x, w = w, x
    if mode != "valid":
        x = jnp.pad(
            x, [(n - 1, n - 1) if mode == "full" else (n // 2, (n - 1) // 2) for n in w.shape]
        )
    if any(m < n for m, n in zip(x.shape, w.shape)):
        raise ShapeError(f"Neither of {x.type} and {w.type} fits in the other along every axis.")
    ones, window = (1,) * x.ndim, jnp.flip(w)[..., None, None]
    result = product(ops.conv, x[None, ..., None], window, strides=ones, dilation=ones, groups=1)
    return result[0, ..., 0]


@arguments_of(convolve)
def correlate(in2: ArrayLike, **given: Any) -> Array:
    """Return the convolution with `in2` reversed."""
    return convolve(in2=jnp.flip(in2), **given)


@takes_precision
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: PrecisionLike = None,
) -> Array:
    """`convolve` for matrices. The boundary is filled with zeros: for another, `pad` first."""
    if boundary != "fill" or fillvalue != 0:
        raise NotImplementedError('The boundary is zeros. For another, `pad` and use mode="valid".')
    if jnp.ndim(in1) != 2:
        raise ShapeError(f"Expected matrices, but the first has the shape {jnp.shape(in1)}.")
    return convolve(in1, in2, mode)


@arguments_of(convolve2d)
def correlate2d(in1: ArrayLike, **given: Any) -> Array:
    """`correlate` for matrices, except that "same" takes the later of two middles."""
    return jnp.flip(convolve2d(jnp.flip(in1), **given))
