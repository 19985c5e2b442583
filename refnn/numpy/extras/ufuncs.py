"""The methods of NumPy's binary functions, as in `add.reduce(x)` and `maximum.accumulate(x)`.

Each takes the function first. Those that regroup are for the associative functions only.
"""

from collections.abc import Callable

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.typing import ArrayLike, DTypeLike
from refnn.numpy.cumulative import by_doubling
from refnn.numpy.extras.searching import refuse_in_place
from refnn.numpy.shapes import Axes, axes_or_all, refuse_out

Binary = Callable[[ArrayLike, ArrayLike], Array]

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}
_NEUTRAL = {"logaddexp": -jnp.inf, "bitwise_and": -1, "bitwise_or": 0, "bitwise_xor": 0}
_UPDATES = {"maximum": "max", "minimum": "min"}


def outer(function: Binary, A: ArrayLike, B: ArrayLike, /) -> Array:
    """Apply the function to each element of `A` with each of `B`."""
    return function(jnp.expand_dims(A, range(-jnp.ndim(B), 0)), B)


def accumulate(
    function: Binary, a: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None, out: None = None
) -> Array:
    """Return the result of combining the elements up to each place along `axis`."""
    refuse_out(out)
    if function in (jnp.add, jnp.multiply):
        return (jnp.cumsum if function is jnp.add else jnp.cumprod)(a, axis, dtype)
    x = jnp.asarray(a, dtype)
    none = x.ravel()[:0]
    return by_doubling(function, x.astype(function(none, none).dtype), axis)


def reduce(
    function: Binary,
    a: ArrayLike,
    axis: Axes | None = 0,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Combine `initial` and the elements along `axis` that are in `where`."""
    refuse_out(out)
    x, name = jnp.asarray(a, dtype), function.__name__
    if name in _REDUCTIONS:
        start = {"initial": initial} if name in _UPDATES else {}
        result = getattr(x, _REDUCTIONS[name])(axis, keepdims=keepdims, where=where, **start)
    else:
        x = x.astype(function(x, x).dtype)
        neutral = jnp.array([_NEUTRAL[name]]).astype(x.dtype)[0]  # -1 wraps around to all ones
        axes = axes_or_all(axis, x.ndim)
        result = x if where is None else jnp.where(where, x, neutral)
        for i in axes:
            result = accumulate(function, jnp.insert(result, 0, neutral, i), i)
            result = jnp.take(result, [-1], i)
        result = result if keepdims else result.squeeze(axes)
    return jnp.asarray(result if initial is None else function(initial, result), dtype)


def at(
    function: Binary, a: ArrayLike, indices: ArrayLike, b: ArrayLike, /, *, inplace: bool = True
) -> Array:
    """Return `a.at[indices].add(b)`, or the like. `inplace` must be False."""
    refuse_in_place(inplace)
    name = function.__name__
    result: Array = getattr(jnp.asarray(a).at[indices], _UPDATES.get(name, name))(b)
    return result
