"""More sums of products: of vectors, of blocks, and of one vector slid along another."""

from typing import Any

from refnn import numpy as jnp
from refnn import ops
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, PrecisionLike
from refnn.numpy.contractions import factors
from refnn.numpy.conversion import convert
from refnn.numpy.promotion import float_pair, pair
from refnn.numpy.signatures import arguments_of
from refnn.ops.elementwise import to_dtype, widened
from refnn.ops.precision import takes_precision
from refnn.ops.products import product

__all__ = ["convolve", "correlate", "cross", "inner", "kron", "matvec", "vdot", "vecdot", "vecmat"]


@arguments_of(jnp.dot)
def vdot(a: ArrayLike, b: ArrayLike, **options: Any) -> Array:
    """Return the dot product of the two arrays, flattened."""
    return jnp.dot(jnp.ravel(a), jnp.ravel(b), **options)


@arguments_of(jnp.dot)
def inner(a: ArrayLike, b: ArrayLike, **options: Any) -> Array:
    """Sum the products along the last axis of each. The other axes of both remain."""
    return jnp.tensordot(a, b, (-1, -1) if jnp.ndim(a) and jnp.ndim(b) else 0, **options)


@takes_precision
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Return the dot products of the vectors along `axis`. The other axes broadcast."""
    rows, columns = jnp.moveaxis(x1, axis, -1)[..., None, :], jnp.moveaxis(x2, axis, -1)[..., None]
    return jnp.matmul(rows, columns, preferred_element_type=preferred_element_type)[..., 0, 0]


def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Multiply matrices [..., M, N] by vectors [..., N]."""
    return jnp.matmul(x1, jnp.expand_dims(x2, -1))[..., 0]


def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Multiply vectors [..., M] by matrices [..., M, N]."""
    return jnp.matmul(jnp.expand_dims(x1, -2), x2)[..., 0, :]


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the Kronecker product: a block for each element of `a`, which is `b` times it.

    >>> kron([1, 10], [1, 2, 3]).tolist()
    [1, 2, 3, 10, 20, 30]
    """
    rank = max(jnp.ndim(a), jnp.ndim(b))
    x, y = (jnp.array(factor, ndmin=rank) for factor in pair(a, b))
    blocks = jnp.expand_dims(x, range(1, 2 * rank, 2)) * jnp.expand_dims(y, range(0, 2 * rank, 2))
    return blocks.reshape([m * n for m, n in zip(x.shape, y.shape)])


def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """Return the cross products of the vectors along `axisa` and `axisb`, along `axisc`.

    `axis` stands for all three. A vector of two has a third element of 0, and two such give only
    the third of their product.
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = pair(jnp.moveaxis(a, axisa, -1), jnp.moveaxis(b, axisb, -1))
    if not {x.shape[-1], y.shape[-1]} <= {2, 3}:
        raise ShapeError(f"A cross product takes vectors of 2 or 3, not {x.type} and {y.type}.")
    zero = jnp.asarray(0)
    (x0, x1, x2, *_), (y0, y1, y2, *_) = ([*jnp.unstack(widened(v), axis=-1), zero] for v in (x, y))
    result = x0 * y1 - x1 * y0
    if 3 in (x.shape[-1], y.shape[-1]):
        result = jnp.stack([x1 * y2 - x2 * y1, x2 * y0 - x0 * y2, result], axisc)
    return convert(result, x.dtype)


@takes_precision
def convolve(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "full",
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Return the convolution of two vectors, as floats.

    "full" gives every overlap, "valid" the complete ones, and "same" as many as the longer has.

    >>> convolve([1, 2, 3], [1, 1]).tolist()
    [1.0, 3.0, 5.0, 3.0]
    """
    (x, y), dtype = factors(float_pair(a, v), preferred_element_type)
    if x.ndim != 1 or y.ndim != 1 or not x.size or not y.size:
        raise ShapeError(f"Expected two vectors that aren't empty, not {x.type} and {y.type}.")
    x, y = (y, x) if len(x) < len(y) else (x, y)
    reach = len(y) - 1
    widths = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in widths:
        raise ValueError(f'The mode must be "full", "same" or "valid", not {mode!r}.')
    signal, window = jnp.pad(x, widths[mode])[None, :, None], y[::-1, None, None]
    result = product(ops.conv, signal, window, strides=(1,), dilation=(1,), groups=1)
    return to_dtype(result.ravel(), dtype)


@takes_precision
def correlate(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "valid",
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Return the cross-correlation of two vectors: their convolution with `v` reversed."""
    if jnp.size(a) < jnp.size(v):  # NumPy then centres "same" from the other end
        return correlate(v, a, mode, preferred_element_type=preferred_element_type)[::-1]
    return convolve(a, jnp.flip(v), mode, preferred_element_type=preferred_element_type)
