"""`jax.dtypes` and `jax.typing`."""

from importlib import import_module
from typing import Any

import numpy as np

from refnn import Array
from refnn import numpy as jnp
from refnn.backends.dtypes import FROM_ML_DTYPES
from refnn.core import dtypes, typing

ArrayLike = Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex
DTypeLike = str | type | np.dtype | type(jnp.float32)

# JAX gives an integer's gradient this dtype. refnn gives zeros, so no array has it.
float0 = np.dtype([("float0", "V0")])


def name_to_numpy() -> None:
    """Let NumPy find "bfloat16" and its kin by name, as with JAX, and import them only then."""
    import_module("numpy.ma")  # which makes a dtype of every entry, while ml_dtypes would add more
    names: dict[str, Any] = np.sctypeDict
    for name in FROM_ML_DTYPES:
        names.setdefault(name, getattr(jnp, name))


def canonicalize_dtype(dtype: typing.DTypeLike, allow_extended_dtype: bool = False) -> dtypes.DType:
    """Return the dtype that an array of `dtype` gets: at most 32 bits wide, unless under x64."""
    found = jnp.dtype(dtype)
    if found.kind == "c":
        return found if dtypes.x64.get() else np.dtype(np.complex64)
    return dtypes.narrow(found) if found.kind in "iuf" else found


def result_type(*args: Any, return_weak_type_flag: bool = False) -> Any:
    """`jax.numpy.result_type`, which can also say whether the result is weak."""
    dtype = jnp.result_type(*args)
    if not return_weak_type_flag:
        return dtype
    # Only a strong part of the result's own kind says how wide it is.
    strong = [x for x in args if not is_weak(x)]
    return dtype, scalar_type_of(dtype) not in map(scalar_type_of, strong)


def is_weak(x: object) -> bool:
    return (x if type(x) is type else type(x)) in (int, float) or getattr(x, "weak_type", False)


def scalar_type_of(x: Any) -> type:
    """Return Python's type for an element of `x`."""
    return {"b": bool, "i": int, "u": int}.get(jnp.result_type(x).kind, float)
