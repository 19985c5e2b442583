"""Finding elements, and choosing among them.

Where the values decide the shape of a result they can't be traced, unless `size` fixes it. A longer
result is then cut, and a shorter one padded with `fill_value`.
"""

from collections.abc import Callable, Sequence

from refnn import numpy as jnp
from refnn.core.array import Array
from refnn.core.errors import ShapeError
from refnn.core.identities import stop_gradient
from refnn.core.typing import ArrayLike
from refnn.numpy.indexing import as_indices
from refnn.numpy.logic import as_bool
from refnn.numpy.promotion import pair
from refnn.numpy.shapes import Axes, as_axis, axis_or_flat, refuse_out

__all__ = [
    "argpartition", "argwhere", "choose", "compress", "count_nonzero", "digitize", "extract",
    "fill_diagonal", "flatnonzero", "lexsort", "nonzero", "partition", "piecewise", "put",
    "put_along_axis", "searchsorted", "select",
]  # fmt: skip


def count_nonzero(a: ArrayLike, axis: Axes | None = None, keepdims: bool = False) -> Array:
    """Count the elements other than zero."""
    return jnp.sum(as_bool(a), axis, keepdims=keepdims)


def nonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> tuple[Array, ...]:
    """Return where the elements other than zero are: an array of indices for each axis."""
    return jnp.where(a, size=size, fill_value=fill_value)


def flatnonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """Return where the elements other than zero are in the flattened array."""
    return nonzero(jnp.ravel(a), size=size, fill_value=fill_value)[0]


def argwhere(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> Array:
    """Return a row of indices for each element other than zero."""
    found = nonzero(jnp.atleast_1d(a), size=size, fill_value=fill_value)
    return jnp.stack(found, 1)[:, : jnp.ndim(a)]


def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    out: None = None,
) -> Array:
    """Keep the slices along `axis`, or the elements, for which the vector `condition` holds."""
    refuse_out(out)
    if jnp.ndim(condition) != 1:
        raise ShapeError(f"The condition must be a vector, not of shape {jnp.shape(condition)}.")
    beyond = jnp.size(a, axis)
    kept = flatnonzero(condition, size=size, fill_value=beyond)
    return jnp.take(a, kept, axis, mode="fill", fill_value=fill_value)


def extract(
    condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0
) -> Array:
    """Keep the elements for which `condition` holds. Both are flattened."""
    return compress(jnp.ravel(condition), arr, size=size, fill_value=fill_value)


def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> Array:
    """Return where each of `v` belongs in the sorted vector `a`: "left" or "right" of its equals.

    `sorter` holds the indices that sort `a`, if it isn't. NaN is greatest. Every `method` bisects.

    >>> searchsorted([1, 2, 2, 3], [2, 9]).tolist(), searchsorted([1, 2, 2, 3], 2, "right").item()
    ([1, 4], 3)
    """
    line, values = pair(a if sorter is None else jnp.take(a, sorter), v)
    if line.ndim != 1 or side not in ("left", "right"):
        raise ShapeError(f'Expected a vector and "left" or "right", not {line.type} and {side!r}.')
    count, unordered = jnp.zeros(values.shape, jnp.int32), jnp.isnan(values)
    for bit in reversed(range(len(line).bit_length())):  # settle each binary digit of the count
        more = count + 2**bit
        last = line[jnp.minimum(more, len(line)) - 1]
        if side == "left":
            passed = (last < values) | (unordered & (last == last))
        else:
            passed = (last <= values) | unordered
        count = jnp.where(passed & (more <= len(line)), more, count)
    return count


def digitize(
    x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: str | None = None
) -> Array:
    """Return the bin of each element, given edges that ascend or descend.

    A bin includes its lower edge, or with `right` its upper one.
    """
    edges, side = jnp.asarray(bins), "left" if right else "right"
    rising = searchsorted(edges, x, side)
    falling = len(edges) - searchsorted(edges[::-1], x, side)
    return jnp.where((edges[-1:] >= edges[:1]).all(), rising, falling)


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    """For each element, take the choice of the first condition that holds, or else `default`."""
    if not 0 < len(condlist) == len(choicelist):
        raise ValueError("`select` needs at least one condition, and a choice for each.")
    result = default
    for condition, choice in list(zip(condlist, choicelist))[::-1]:
        result = jnp.where(condition, choice, result)
    return jnp.asarray(result)


def piecewise(
    x: ArrayLike,
    condlist: ArrayLike,
    funclist: Sequence[ArrayLike | Callable[..., ArrayLike]],
    *args: object,
    **kw: object,
) -> Array:
    """Apply to each element the function, or constant, of the last condition that holds.

    One more than there are conditions serves where none holds, which otherwise gives 0.
    """
    a = jnp.asarray(x)
    conditions = list(jnp.array(condlist, bool, ndmin=a.ndim + 1))
    if len(funclist) == len(conditions) + 1:
        conditions.append(~jnp.any(jnp.stack(conditions), 0))
    result = jnp.zeros_like(a)
    for condition, piece in zip(conditions, funclist, strict=True):
        # Outside its piece a function may be NaN, which must not reach the gradient.
        inside = jnp.where(condition, a, stop_gradient(a))
        value = piece(inside, *args, **kw) if callable(piece) else piece
        result = jnp.where(condition, jnp.astype(value, a.dtype), result)
    return result


def choose(
    a: ArrayLike, choices: Sequence[ArrayLike], out: None = None, mode: str = "raise"
) -> Array:
    """For each element, take the choice that `a` names.

    One out of range raises ValueError, unless `mode` is "clip" or "wrap".
    """
    refuse_out(out)
    index = jnp.ravel_multi_index([a], [len(choices)], mode)
    index, *options = jnp.broadcast_arrays(index, *choices)
    return jnp.take_along_axis(jnp.stack(options), index[None], 0)[0]


def lexsort(keys: Sequence[ArrayLike] | Array, axis: int = -1) -> Array:
    """Return the indices that sort by the last key, then by the one before it, and so on."""
    if not len(keys):
        raise TypeError("`lexsort` needs at least one key.")
    first, *others = keys
    order = jnp.argsort(first, axis)
    for key in others:
        finer = jnp.argsort(jnp.take_along_axis(key, order, axis), axis)
        order = jnp.take_along_axis(order, finer, axis)
    return order


def argpartition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """Return indices that put the `kth` least element at `kth`, with none greater before it.

    Those up to `kth` are sorted, and the others keep their order.
    """
    order = jnp.argsort(a, axis, dtype=jnp.int32)
    least, rest = jnp.split(order, [as_axis(kth, order.shape[axis]) + 1], axis)
    return jnp.concatenate([least, jnp.sort(rest, axis)], axis)


def partition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """Return the least elements up to place `kth`, ascending, and then the others, descending."""
    ordered = jnp.sort(a, axis)
    least, rest = jnp.split(ordered, [as_axis(kth, ordered.shape[axis]) + 1], axis)
    return jnp.concatenate([least, jnp.flip(rest, axis)], axis)


def refuse_in_place(inplace: bool) -> None:
    if inplace:
        raise ValueError("Arrays are immutable. Pass `inplace=False`, and use the result.")


def put(
    a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True
) -> Array:
    """Return `a` with `v`, repeated if need be, at these flat indices. `inplace` must be False."""
    refuse_in_place(inplace)
    x, index = jnp.ravel(a), as_indices(ind).ravel()
    if mode is not None:
        index = jnp.ravel_multi_index([index], x.shape, mode)
    return jnp.reshape(x.at[index].set(jnp.resize(v, index.shape)), jnp.shape(a))


def put_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None,
    inplace: bool = True,
    *,
    mode: str | None = None,
) -> Array:
    """Return `arr` with `values` where `take_along_axis` would read. `inplace` must be False."""
    refuse_in_place(inplace)
    x, axis = axis_or_flat(arr, axis)
    if jnp.ndim(indices) != x.ndim:
        raise ShapeError(f"The indices need as many axes as the array {x.type}.")
    index = list(jnp.indices(x.shape, sparse=True))
    index[axis] = as_indices(indices)
    return jnp.reshape(x.at[tuple(index)].set(values, mode=mode), jnp.shape(arr))


def fill_diagonal(
    a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True
) -> Array:
    """Return `a` with `val`, repeated if need be, on its diagonal. `inplace` must be False."""
    refuse_in_place(inplace)
    x = jnp.asarray(a)
    if wrap:
        raise NotImplementedError("`fill_diagonal` can't wrap around a tall matrix.")
    index = jnp.diag_indices(min(x.shape)) if x.ndim == 2 else jnp.diag_indices_from(x)
    return jnp.asarray(x.at[index].set(jnp.resize(val, index[0].shape)))
