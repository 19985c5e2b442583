"""Arrays of indices, and more ways to make an array from a description."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.typing import ArrayLike, DTypeLike, ShapeLike
from refnn.numpy.devices import Device
from refnn.numpy.indexing import as_indices
from refnn.numpy.promotion import float_pair
from refnn.numpy.shapes import as_shape
from refnn.ops.checks import check

__all__ = [
    "bartlett", "blackman", "c_", "diag_indices", "diag_indices_from", "diagflat", "empty",
    "empty_like", "geomspace", "hamming", "hanning", "identity", "index_exp", "indices", "ix_",
    "logspace", "mgrid", "ogrid", "r_", "ravel_multi_index", "s_", "tri", "tril_indices",
    "tril_indices_from", "triu_indices", "triu_indices_from", "unravel_index",
]  # fmt: skip


def empty(shape: ShapeLike, dtype: DTypeLike | None = None, *, device: Device = None) -> Array:
    """The same as `zeros`, since an immutable array can't be filled in later."""
    return jnp.zeros(shape, dtype, device=device)


def empty_like(
    prototype: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    *,
    device: Device = None,
) -> Array:
    """The same as `zeros_like`."""
    return jnp.zeros_like(prototype, dtype, shape, device=device)


def identity(n: int, dtype: DTypeLike | None = None) -> Array:
    """Return the `n` by `n` identity matrix."""
    return jnp.eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Array:
    """Return an N by M matrix, by default float32, of ones up to diagonal `k` and zeros above."""
    return jnp.tril(jnp.ones((N, N if M is None else M), "float32" if dtype is None else dtype), k)


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """Return the square matrix that has the flattened `v` as diagonal `k`."""
    return jnp.diag(jnp.ravel(v), k)


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Array:
    """Return `base` to the powers that `linspace` gives."""
    return jnp.asarray(jnp.power(base, jnp.linspace(start, stop, num, endpoint, axis=axis)), dtype)


def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Array:
    """Return `num` values from `start` to `stop`, each a fixed multiple of the one before."""
    first, last = float_pair(start, stop)
    sign = jnp.sign(first)
    share = jnp.linspace(0, jnp.ones_like(first + last), num, endpoint)
    values = sign * (sign * first) ** (1 - share) * (sign * last) ** share
    return jnp.asarray(jnp.moveaxis(values, 0, axis), dtype)


def indices(dimensions: Sequence[int], dtype: DTypeLike | None = None, sparse: bool = False) -> Any:
    """Return each element's index along each axis: stacked, or a `sparse` tuple that broadcasts.

    >>> indices((2, 2)).tolist()
    [[[0, 0], [1, 1]], [[0, 1], [0, 1]]]
    """
    lines = [jnp.arange(operator.index(size), dtype=dtype) for size in dimensions]
    grids = jnp.meshgrid(*lines, indexing="ij", sparse=sparse)
    return tuple(grids) if sparse else jnp.stack(grids) if grids else jnp.arange(0, dtype=dtype)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Turn vectors of indices into an index that selects every combination of them."""
    return tuple(jnp.meshgrid(*map(as_indices, args), indexing="ij", sparse=True))


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """Return the index of the main diagonal of an array with `ndim` axes of size `n`."""
    return (jnp.arange(n),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """`diag_indices` for an array whose axes, at least two, have one size."""
    shape = jnp.shape(arr)
    if len(shape) < 2 or len(set(shape)) > 1:
        raise ShapeError(f"The shape {shape} has no main diagonal: its sizes must be equal.")
    return diag_indices(shape[0], len(shape))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """Return the rows and columns of what `tril` keeps of an `n` by `m` matrix."""
    return tuple(map(jnp.asarray, np.tril_indices(n, k, m)))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """Return the rows and columns of what `triu` keeps of an `n` by `m` matrix."""
    return tuple(map(jnp.asarray, np.triu_indices(n, k, m)))


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for the shape of a matrix."""
    rows, columns = jnp.shape(arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for the shape of a matrix."""
    rows, columns = jnp.shape(arr)
    return triu_indices(rows, k, columns)


def unravel_index(indices: ArrayLike, shape: ShapeLike) -> tuple[Array, ...]:
    """Turn indices into a flattened array into one for each axis. Those out of range are clipped.

    >>> [int(i) for i in unravel_index(5, (2, 3))]
    [1, 2]
    """
    sizes = as_shape(shape)
    total = math.prod(sizes)
    flat = jnp.clip(as_indices(indices), -total, total - 1)
    places = [flat // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
    own = jnp.asarray(indices).dtype
    fits = own.kind in "iu" and max(sizes, default=0) <= np.iinfo(own).max + 1
    return tuple(place.astype(own) if fits and own != flat.dtype else place for place in places)


def ravel_multi_index(
    multi_index: Sequence[ArrayLike],
    dims: Sequence[int],
    mode: str = "raise",
    order: str = "C",
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """Undo `unravel_index`. Out of range is a ValueError, unless `mode` is "clip" or "wrap"."""
    if mode not in ("raise", "clip", "wrap") or order not in ("C", "F"):
        raise ValueError(f'Expected "raise", "clip" or "wrap", and "C" or "F": {mode}, {order}.')
    flat = jnp.zeros((), "int32" if dtype is None else dtype)
    axes = list(zip(map(as_indices, multi_index), as_shape(dims), strict=True))
    for index, size in axes if order == "C" else axes[::-1]:
        if mode == "raise":
            message = f'The index {{}} is not below {size}, or is negative. Try mode="clip".'
            index = check(index, (index >= 0) & (index < size), error=ValueError, message=message)
        flat = flat * size + (index % size if mode == "wrap" else jnp.clip(index, 0, size - 1))
    return jnp.asarray(flat, dtype)


def _range(part: slice) -> Array:
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):  # NumPy's way to give a count, and include the stop
        return jnp.asarray(jnp.linspace(start, part.stop, int(abs(part.step))))
    return jnp.arange(start, part.stop, part.step)


class _Indexed:
    """A function that is called with square brackets, so that its arguments may be slices."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, str) for part in parts):
            raise NotImplementedError("A string as a directive isn't supported. Use `concatenate`.")
        return self._function([_range(x) if isinstance(x, slice) else x for x in parts])


def _grid(lines: list[Array], sparse: bool) -> Array | list[Array]:
    dtype = jnp.result_type(*lines)
    grids = jnp.meshgrid(*[x.astype(dtype) for x in lines], indexing="ij", sparse=sparse)
    return grids[0] if len(grids) == 1 else grids if sparse else jnp.stack(grids)


mgrid = _Indexed(lambda lines: _grid(lines, sparse=False))
"""`mgrid[0:2, 0:1:5j]` stacks the grids of these ranges. An imaginary step is a count."""
ogrid = _Indexed(lambda lines: _grid(lines, sparse=True))
"""Like `mgrid`, but gives a list of arrays that broadcast to the grids."""
r_ = _Indexed(lambda parts: jnp.concatenate([jnp.atleast_1d(x) for x in parts]))
"""`r_[x, 0, 1:4]` joins arrays, numbers and ranges along the first axis."""
c_ = _Indexed(lambda parts: jnp.concatenate([jnp.column_stack([x]) for x in parts], -1))
"""`c_[x, y]` joins arrays along the last axis. A vector counts as a column."""
s_ = np.s_
"""`s_[1:3]` is that index, as an object."""
index_exp = np.index_exp
"""Like `s_`, but always a tuple."""


def hanning(M: int) -> Array:
    """Return Hann's window of `M` points: a raised cosine."""
    return jnp.asarray(np.hanning(M))


def hamming(M: int) -> Array:
    """Return Hamming's window of `M` points: a raised cosine that ends at 0.08."""
    return jnp.asarray(np.hamming(M))


def blackman(M: int) -> Array:
    """Return Blackman's window of `M` points: a sum of three cosines."""
    return jnp.asarray(np.blackman(M))


def bartlett(M: int) -> Array:
    """Return Bartlett's window of `M` points: a triangle."""
    return jnp.asarray(np.bartlett(M))
