"""What the array API standard asks for beyond NumPy's older functions, and the ways in and out.

`x.__array_namespace__()` is `refnn.numpy`, so a library that is written to that standard computes
with refnn's arrays, and can be differentiated and compiled.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn import backends
from refnn import numpy as jnp
from refnn.backends import dlpack
from refnn.backends.dtypes import DTYPES, FROM_ML_DTYPES
from refnn.core.array import Array
from refnn.core.dtypes import DType, as_dtype, narrow
from refnn.core.errors import ShapeError
from refnn.core.placement import current_backend
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.conversion import from_gpu, is_on_gpu
from refnn.numpy.devices import API_VERSIONS, Device
from refnn.numpy.signatures import arguments_of

__all__ = [
    "__array_api_version__", "__array_namespace_info__", "array_equiv", "copy", "cumulative_prod",
    "cumulative_sum", "from_dlpack", "frombuffer", "get_printoptions", "load", "positive",
    "printoptions", "save", "savez", "set_printoptions",
]  # fmt: skip

__array_api_version__ = API_VERSIONS[-1]
"""The latest version of the standard that this namespace follows."""


class __array_namespace_info__:
    """Says what this namespace can do, on which devices, and with which dtypes."""

    def capabilities(self) -> dict[str, bool | int]:
        """Values may decide a shape, though not while they are traced."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> backends.Backend:
        """The backend in force."""
        return current_backend()

    def devices(self) -> tuple[backends.Backend, ...]:
        """The backends that this machine can run."""
        found = []
        for name in backends.names():
            with contextlib.suppress(backends.BackendUnavailableError):
                found.append(backends.get(name))
        return tuple(found)

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        """The dtypes that an array has unless another is asked for. None is complex."""
        whole = as_dtype(int)
        return {"real floating": as_dtype(float), "integral": whole, "indexing": whole}

    def dtypes(
        self, *, device: Device = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes of a `kind`. Those of 64 bits count only under `enable_x64`."""
        named = [np.dtype(name) for name in DTYPES if name not in (*FROM_ML_DTYPES, "float16")]
        usual = [dtype for dtype in named if narrow(dtype) == dtype]
        return {dtype.name: dtype for dtype in usual if kind is None or jnp.isdtype(dtype, kind)}


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Array:
    """Return another library's array as an Array, by way of DLPack.

    On a GPU the two share memory unless `copy`, and that library must not write to it afterwards.
    On the host it is copied. 64 bits narrow as in `asarray`, which is a copy too. Where there must
    be one, `copy=False` raises BufferError.

    >>> from_dlpack(np.arange(3))
    Array([0, 1, 2], dtype=int32)
    """
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{type(x).__name__} has no `__dlpack__`. Convert it with `asarray`.")
    if not isinstance(x, Array) and not is_on_gpu(x):
        if copy is False:
            raise BufferError("An Array is immutable, so it can't share memory. Allow a `copy`.")
        return jnp.asarray(dlpack.host_view(x), device=device)
    array = x if isinstance(x, Array) else from_gpu(x, copy=copy)
    if copy is False and device is not None and backends.get(device) is not array.home:
        raise BufferError(f"To move this array to {device} is to copy it. Allow a `copy`.")
    return jnp.asarray(array, device=device)


def positive(x: ArrayLike, /) -> Array:
    """Return `+x`, which is `x`."""
    return jnp.asarray(x)


def copy(a: ArrayLike, order: str | None = None) -> Array:
    """The same as `array`."""
    return jnp.array(a)


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Return whether the arrays broadcast together, and all their elements are then equal."""
    try:
        return jnp.equal(a1, a2).all()
    except ShapeError:
        return jnp.asarray(False)


def _cumulative(
    function: Callable[..., Array],
    initial: int | None,
    x: ArrayLike,
    axis: int | None,
    dtype: DTypeLike | None,
) -> Array:
    if axis is None and jnp.ndim(x) != 1:
        raise ShapeError(f"The shape {jnp.shape(x)} isn't a vector's, so name an `axis`.")
    result = function(x, axis, dtype)
    return result if initial is None else jnp.insert(result, 0, initial, axis)


def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """Like `cumsum`, but it flattens nothing, and with `include_initial` starts from 0."""
    return _cumulative(jnp.cumsum, 0 if include_initial else None, x, axis, dtype)


@arguments_of(cumulative_sum)
def cumulative_prod(include_initial: bool, **given: Any) -> Array:
    """Like `cumprod`, but it flattens nothing, and with `include_initial` starts from 1."""
    return _cumulative(jnp.cumprod, 1 if include_initial else None, **given)


def frombuffer(buffer: bytes, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Array:
    """Read `count` numbers, or all, from bytes. `float` is 64 bits wide there, as in NumPy."""
    return jnp.asarray(np.frombuffer(buffer, jnp.dtype(dtype), count, offset))


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """`numpy.load`, but a lone array comes back as an Array. As there, pickles are refused."""
    found = np.load(file, *args, **kwargs)
    if not isinstance(found, np.ndarray):
        return found
    return jnp.asarray(found.view(as_dtype("bfloat16")) if found.dtype == "V2" else found)


save = np.save
"""NumPy's own, which takes Arrays."""
savez = np.savez
"""NumPy's own, which takes Arrays."""
get_printoptions = np.get_printoptions
"""NumPy's own, whose options Arrays are printed with."""
set_printoptions = np.set_printoptions
"""NumPy's own, whose options Arrays are printed with."""
printoptions = np.printoptions
"""NumPy's own, whose options Arrays are printed with."""
